"""The state of a model and its machine for which probes and timings hold."""

import hashlib
from typing import Any, NamedTuple

import torch

from ..hf.config import attention_backend
from ..hf.placement import input_device, is_compiled
from ..hf.ranks import Ranks
from ..hf.view import can_be_viewed
from ..utils.cuda_graphs import has_graphs
from ..utils.machine import device_name


class Setup(NamedTuple):
    """All about a model that its measurements depend on. When any of it changes, the model gets another runner."""

    classes: str
    dtype: str
    device: str
    autocast: str | None
    attention: str
    device_map: str
    threads: int
    viewable: bool
    compiled: bool
    kernels: bool
    prepack: bool
    graphs: bool

    @classmethod
    def of(cls, model: Any, kernels: bool, prepack: bool, graphs: bool) -> "Setup":
        device, viewable, compiled = input_device(model), can_be_viewed(model), is_compiled(model)
        autocast = str(torch.get_autocast_dtype(device.type)) if torch.is_autocast_enabled(device.type) else None
        # Each rank would choose kernels by its own timings, and their rounding could then give it other tokens.
        kernels, graphs = (one and not Ranks.of(model).are_several for one in (kernels, graphs))
        classes = " ".join(f"{type(module).__module__}.{type(module).__name__}" for module in model.modules())
        return cls(
            hashlib.sha256(classes.encode()).hexdigest(),
            str(model.dtype),
            f"{device} {device_name(device)}",
            autocast,
            attention_backend(model),
            str(getattr(model, "hf_device_map", None)),
            torch.get_num_threads(),
            viewable,
            compiled,
            kernels and viewable and not (compiled or autocast),
            prepack,
            graphs and has_graphs(device),
        )
