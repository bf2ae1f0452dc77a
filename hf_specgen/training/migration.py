"""Reads what a training checkpoint of version 1 holds in another form than today's."""

import io
import zipfile
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .checkpoint import TrainingCheckpoint
from .shards import Shard, joined, read_shard

_TEXTS_IN_A_SHARD = 8


def states_of_version_1(checkpoint: TrainingCheckpoint) -> tuple[Shard, int]:
    """The target's states that it stored, and the number of texts that they come from, which is 0 if there are none.

    Its trained weights fit only the statistics of those states, which it did not save.
    """
    if not (checkpoint.is_version_1 and checkpoint.has_trained):
        return {}, 0
    paths = (checkpoint.folder / "training" / f"{index:06}.safetensors" for index in count())
    parts: list[Any] = list(takewhile(lambda shard: shard and "last" in shard, map(read_shard, paths)))
    return (joined(parts) if parts else {}), len(parts) * _TEXTS_IN_A_SHARD


def load_version_1(path: Path, trained: dict[str, nn.Parameter], optimizer: Any) -> tuple[int, float] | None:
    """Restores the weights and the optimizer, and returns the step and the progress. None for a damaged file."""
    try:
        content = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise OSError(f"Cannot read {str(path)!r} ({error.strerror}): make it readable, or delete it.") from error
    if (state := _parsed(content, trained)) is None:
        return None
    moments = state["optimizer"]["state"]
    # Wide networks have changed their optimizer since then, and start it afresh.
    if all(("mean" in one) == (optimizer.defaults.get("fused") is None) for one in moments.values()):
        optimizer.load_state_dict({"state": moments, "param_groups": optimizer.state_dict()["param_groups"]})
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
