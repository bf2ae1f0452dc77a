"""Loads checkpoints in their authors' formats, without running remote code or unpickling arbitrary objects."""

from typing import Any

from .checkpoint import Checkpoint
from .dflash import read_dflash
from .eagle3 import read_eagle3
from .flexdraft import read_flexdraft
from .hspec import read_hspec
from .specblock import read_specblock

__all__ = ["Checkpoint", "read_published"]
# The later readers would take the earlier ones' configs for their own.
_READERS = (read_flexdraft, read_specblock, read_hspec, read_dflash, read_eagle3)


def read_published(checkpoint: Checkpoint, model: Any) -> Any:
    """The drafting network in the checkpoint, or None if it holds something else, such as a language model."""
    for read in _READERS:
        if (network := read(checkpoint, model)) is not None:
            return network
    if kind := checkpoint.config.get("speculators_model_type"):
        raise checkpoint.unsupported(f"the method {kind!r}")
    return None
