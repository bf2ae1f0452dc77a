"""The head files that DIVERSED's authors publish."""

from ...networks.assembly import assemble
from ...networks.ensemble_head import EnsembleHead, EnsembleHeadConfig
from ...utils.configs import read_config
from .checkpoint import Checkpoint, load_file, tensors_in

HEAD, CONFIG = "ensemble_head.bin", "ensemble_config.json"


def read_ensemble_head(checkpoint: Checkpoint) -> EnsembleHead | None:
    if (weights := checkpoint.find(HEAD)) is None:
        return None
    tensors = tensors_in(load_file(weights), checkpoint.name)
    if (path := checkpoint.find(CONFIG)) is not None:
        settings = read_config(path)
        widths = [checkpoint.setting(settings, f"{side}_hidden_size", int) for side in ("draft", "target")]
    else:  # the authors' own sample has no config, so only the sum of the two widths is known
        rows = tensors.get("summary.weight")
        widths = [0, rows.shape[-1] if rows is not None and rows.ndim else 1]
    return assemble(EnsembleHead, EnsembleHeadConfig(*widths), tensors, checkpoint.name)
