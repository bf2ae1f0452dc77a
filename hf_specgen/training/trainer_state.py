"""The trainer's part of a checkpoint: the trained weights, the optimizer's state, and how far training has come."""

import io
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..utils.files import write_atomically, writing

logger = logging.getLogger(__name__)


def save_state(path: Path, trained: dict[str, nn.Parameter], optimizer: Any, step: int, progress: float) -> None:
    weights = {name: weight.detach() for name, weight in trained.items()}
    state = {"weights": weights, "optimizer": optimizer.state_dict(), "step": step, "progress": progress}
    with writing(path):
        torch.save(state, buffer := io.BytesIO())
    write_atomically(path, buffer.getvalue())


def load_state(path: Path, trained: dict[str, nn.Parameter], optimizer: Any) -> tuple[int, float]:
    """Restores the weights and the optimizer, and returns the step and the progress. Both are 0 for a damaged file."""
    try:
        content = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise OSError(f"Cannot read {str(path)!r} ({error.strerror}): make it readable, or delete it.") from error
    if (state := _parsed(content, trained)) is None:
        logger.warning("%s is damaged, so training starts again from its first step.", path)
        return 0, 0.0
    optimizer.load_state_dict(state["optimizer"])
    for name, weight in trained.items():
        weight.detach().copy_(state["weights"][name])
    return state["step"], state["progress"]


def _parsed(content: io.BytesIO, trained: dict[str, nn.Parameter]) -> dict[str, Any] | None:
    try:
        if zipfile.ZipFile(content).testzip() is not None:  # `torch.load` does not verify the archive's checksums
            return None
        content.seek(0)
        state = torch.load(content, map_location="cpu", weights_only=True)
        fits = all(state["weights"][name].shape == weight.shape for name, weight in trained.items())
        return state if fits and state.keys() >= {"optimizer", "step", "progress"} else None
    except MemoryError:
        raise
    except Exception:  # depending on where the damage is, unpickling can raise almost any type
        return None
