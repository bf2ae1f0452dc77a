"""Moves many small arrays between the host and a device in one copy."""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from ..core.device_drafts import Arrays

ALIGNMENT = 64  # bytes


class Transfer:
    """Named arrays in one pinned buffer on the host, and the same in one buffer on the device."""

    def __init__(self, like: Mapping[str, Tensor], device: torch.device) -> None:
        *starts, size = accumulate((-(-one.nbytes // ALIGNMENT) * ALIGNMENT for one in like.values()), initial=0)
        self._host = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self._device = torch.zeros(size, dtype=torch.uint8, device=device)

        def views(buffer: Tensor) -> dict[str, Tensor]:
            return {
                name: buffer[start : start + one.nbytes].view(one.dtype).view(one.shape)
                for (name, one), start in zip(like.items(), starts, strict=True)
            }

        self.tensors, self._uploaded = views(self._device), dict[str, object]()
        self.arrays: Arrays = {name: view.numpy() for name, view in views(self._host).items()}

    def upload(self, arrays: Arrays) -> None:
        """An array that was given the last time is taken to be unchanged."""
        before, self._uploaded = self._uploaded, {}  # in case of an interruption
        for name, array in arrays.items():
            if array is not before.get(name):
                self.arrays[name][...] = array
        self._uploaded = dict(arrays)
        self._device.copy_(self._host, non_blocking=True)

    def download(self) -> None:
        """`arrays` hold the result only after a wait for the device."""
        self._host.copy_(self._device, non_blocking=True)
