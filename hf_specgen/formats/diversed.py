"""The head files that DIVERSED's authors publish."""

from ..models.assembly import assemble
from ..models.ensemble_head import EnsembleHead, EnsembleHeadConfig
from ..saving.folder import parsed_config
from .checkpoint import Checkpoint, load_file, tensors_in

HEAD, CONFIG = "ensemble_head.bin", "ensemble_config.json"


def read_ensemble_head(checkpoint: Checkpoint) -> EnsembleHead | None:
    if (weights := checkpoint.find(HEAD)) is None:
        return None
    if (path := checkpoint.find(CONFIG)) is None:
        raise FileNotFoundError(f"{checkpoint.name!r} has no {CONFIG} beside its {HEAD}: download both.")
    settings = parsed_config(path.read_bytes())
    widths = (checkpoint.setting(settings, f"{side}_hidden_size", int) for side in ("draft", "target"))
    tensors = tensors_in(load_file(weights), checkpoint.name)
    return assemble(EnsembleHead, EnsembleHeadConfig(*widths), tensors, checkpoint.name)
