"""Loads checkpoints in their authors' formats, without running remote code or unpickling arbitrary objects."""

from typing import Any

from ...networks.dflash import DFlash
from ...networks.eagle3 import Eagle3
from .checkpoint import Checkpoint
from .dflash import read_dflash
from .eagle3 import read_eagle3

__all__ = ["Checkpoint", "read_published"]


def read_published(checkpoint: Checkpoint, model: Any) -> DFlash | Eagle3 | None:
    """The drafting network in the checkpoint, or None if it holds something else, such as a language model."""
    network = read_dflash(checkpoint, model) or read_eagle3(checkpoint, model)
    if network is None and (kind := checkpoint.config.get("speculators_model_type")):
        raise checkpoint.unsupported(f"the method {kind!r}")
    return network
