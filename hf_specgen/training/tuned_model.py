"""Saving the whole model that LayerSkip training makes."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from ..checkpoints import check_destination
from ..checkpoints.card import CARD, layerskip_card, read_card
from ..checkpoints.destination import CONFIG
from ..drafters.echo import LAYERSKIP_MARK
from ..utils.files import writing
from ..utils.staging import staged
from .checkpoint import RUN_MARK
from .job import Job

# Transformers would load these with the new model, if an earlier one left them behind.
_EARLIER_FILES = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors")


def check_can_save(job: Job, dtype: torch.dtype) -> None:
    """Tries to save all but the weights, and checks that there is room for those."""
    output = job.output
    with writing(output), tempfile.TemporaryDirectory(dir=job.checkpoint.folder, suffix=".tmp") as trial:
        for part in (job.model.config, job.model.generation_config, job.tokenizer):
            part.save_pretrained(trial)
        files = [output / file.relative_to(trial) for file in Path(trial).rglob("*") if file.is_file()]
    holds_earlier_model = (output / CONFIG).exists()  # `check_destination` has refused any other config
    for file in files:
        if file.is_dir() or (file.exists() and not holds_earlier_model):
            raise FileExistsError(f"Saving would replace {str(file)!r}: move it away, or choose another place.")
    needed, disk = job.model.num_parameters() * dtype.itemsize, shutil.disk_usage(output)
    if disk.total and disk.free < needed:  # some network disks report no size
        raise OSError(
            f"The tuned model needs {needed / 1e6:,.0f} MB in {str(output)!r}, and {disk.free / 1e6:,.0f} MB are free: "
            "free some space on that disk, or choose another place."
        )


def save_tuned_model(job: Job, model: Any, base: str, training: dict[str, Any], overwrite: bool) -> None:
    output = job.output
    check_destination(output, overwrite, LAYERSKIP_MARK)
    earlier = {file.name for name in _EARLIER_FILES for file in output.glob(name) if (output / CONFIG).exists()}
    setattr(model.config, RUN_MARK, training[RUN_MARK])
    card = layerskip_card(base, training, read_card(output))
    with staged(output) as stage:
        model.save_pretrained(stage)
        job.tokenizer.save_pretrained(stage)
        (stage / CARD).write_bytes(card)
        earlier -= {file.name for file in stage.iterdir()}
    with writing(output):
        for name in earlier:
            (output / name).unlink()
