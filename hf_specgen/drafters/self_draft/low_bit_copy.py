"""The low-bit copy of one model. All the drafters of that model share it."""

import logging
import threading
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from huggingface_hub.utils import tqdm
from torch import Tensor

from ...hf.placement import input_device
from ...kernels import low_bit_backend
from ...kernels.low_bit import Channels, LowBitLinear
from ...utils.machine import free_memory
from .head import RescoredHead
from .skeleton import linear_layers, skeleton, weight_of

logger = logging.getLogger(__name__)
SAMPLED_WEIGHTS = 61
QUIET_BYTES = 1 << 24  # a smaller copy is made too quickly for a progress bar
_copies: WeakKeyDictionary[Any, WeakValueDictionary[Any, "LowBitCopy"]] = WeakKeyDictionary()


class NoRoomError(ValueError):
    pass


class LowBitCopy:
    def __init__(self, bits: int, kernels: bool) -> None:
        """Private: use `of`."""
        self._bits, self._kernels = bits, kernels
        self.lock = threading.RLock()
        self.channels: dict[str, Channels] | None = None  # by `name_of`, once they have been measured
        self.fuses: dict[str, bool] = {}  # whether the fused layers are right, by the digest of the model's code
        self._layers: dict[str, tuple[Any, LowBitLinear]] = {}  # by `name_of`, each with its weight's stamp
        self._resident: dict[str, dict[str, Tensor]] = {}  # the other tensors of an offloaded model

    @classmethod
    def of(cls, model: Any, bits: int, kernels: bool) -> "LowBitCopy":
        return _copies.setdefault(model, WeakValueDictionary()).setdefault((bits, kernels), cls(bits, kernels))

    @property
    def nbytes(self) -> int:
        resident = {id(one): one.nbytes for own in self._resident.values() for one in own.values()}
        return sum(layer.nbytes for _, layer in self._layers.values()) + sum(resident.values())

    def release(self) -> None:
        with self.lock:
            self._layers, self._resident = {}, {}

    def check_room(self, model: Any) -> None:
        needed: dict[torch.device, float] = {}
        layers = linear_layers(model)
        for path, module in model.named_modules():
            if path in layers and name_of(path) not in self._layers:
                size = module.weight.numel() * (self._bits + 0.6) / 8
            elif path not in layers and path not in self._resident and has_offloaded_params(module):
                size = sum(one.nbytes for one in module.parameters(recurse=False))
            else:
                continue
            device = _device_of(module, model)
            needed[device] = needed.get(device, 0) + size
        for device, size in needed.items():
            if size > (free := free_memory(device)):
                smaller = "`bits=4`, or " if self._bits == 8 else ""
                raise NoRoomError(
                    f"The {self._bits}-bit copy of this model needs {size / 1e9:.2f} GB on {device}, and only "
                    f"{free / 1e9:.2f} GB are free: use {smaller}the source 'retrieval', which needs no copy."
                )

    def follow(self, model: Any) -> dict[str, Any]:
        """Quantise the layers whose weights are new or have changed. Returns a `forward` for each layer's path."""
        modules = linear_layers(model)
        stamps = {path: _stamp(module) for path, module in modules.items()}
        stale = [path for path in modules if self._layers.get(name_of(path), (None,))[0] != stamps[path]]
        for name in self._layers.keys() - {name_of(path) for path in modules.keys() - stale}:
            del self._layers[name]  # first, to make room
        if stale:
            self.check_room(model)
            self._quantise(model, {path: modules[path] for path in stale}, stamps)
        head, layers = model.get_output_embeddings(), {path: self._layers[name_of(path)][1] for path in modules}
        return {
            path: RescoredHead(layer, head) if modules[path] is head and not head.weight.is_meta else layer
            for path, layer in layers.items()
        }

    def model_for_drafts(self, model: Any, forwards: dict[str, Any]) -> Any:
        return skeleton(model, forwards, self._resident)

    @torch.no_grad()
    def _quantise(self, model: Any, modules: dict[str, Any], stamps: dict[str, Any]) -> None:
        sizes = {path: module.weight.nbytes for path, module in modules.items()}
        total, label = sum(sizes.values()), f"Quantising to {self._bits} bits"
        quiet = True if total < QUIET_BYTES else None
        with tqdm(total=total, desc=label, unit="B", unit_scale=True, leave=False, disable=quiet) as progress:
            for path, module in modules.items():
                with align_module_device(module):
                    weight, channels = weight_of(module), (self.channels or {}).get(name_of(path))
                    if channels is None or len(channels.means) != weight.shape[1]:
                        channels = Channels.unknown(weight.shape[1])
                    backend = low_bit_backend(weight.device, weight.dtype, self._bits, self._kernels)
                    self._layers[name_of(path)] = stamps[path], backend(weight, module.bias, channels, self._bits)
                progress.update(sizes[path])
        layers, self._resident = linear_layers(model), {}
        for path, module in model.named_modules():
            if path not in layers and has_offloaded_params(module):
                with align_module_device(module):
                    tensors = {**module._parameters, **module._buffers}
                    self._resident[path] = {name: one for name, one in tensors.items() if one is not None}
        logger.info("The %d-bit copy of the model takes %.2f GB.", self._bits, self.nbytes / 1e9)


def name_of(path: str) -> str:
    """The same before and after PEFT has wrapped the layer."""
    return path.replace(".base_layer", "")


def _device_of(module: Any, model: Any) -> torch.device:
    device = next(module.parameters(recurse=False)).device if module._parameters else input_device(model)
    return input_device(model) if device.type == "meta" else device


def _stamp(module: Any) -> Any:
    """Writes through `.data`, as when an adapter is merged, show only in the values. An offloaded weight has none."""
    weight = module.weight
    if weight.is_meta:
        return weight.shape, weight.dtype
    sample = weight.detach().flatten()[:: weight.numel() // SAMPLED_WEIGHTS | 1].nan_to_num().tolist()
    versions = [0 if one.is_inference() else one._version for one in module.parameters()]
    return weight.shape, weight.dtype, weight.device, versions, sample
