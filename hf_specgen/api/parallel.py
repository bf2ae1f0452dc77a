"""`load_drafter(..., parallel=...)`: a draft model in a Ray actor."""

from functools import partial
from typing import Any

import torch

from ..drafters.base import Drafter, Settings
from ..drafters.minedraft import MineDraftDrafter
from ..drafters.remote import RemoteDrafter
from ..drafters.remote.actors import Link, OwnActor, SharedActor
from ..drafters.spectre import SpectreDrafter
from ..drafters.ssd import SsdDrafter
from ..hf.placement import input_device
from ..hf.pretrained import load_model
from .sources import Source

KINDS: dict[str, type[RemoteDrafter]] = {"ssd": SsdDrafter, "minedraft": MineDraftDrafter, "spectre": SpectreDrafter}
_COMMON, _OF_SSD = ("mode", "timeout", "context"), ("fan_out", "saguaro")
PARALLEL_OPTIONS = ("parallel", "address", *_COMMON, *_OF_SSD)


def remote_drafter(
    model: Any, settings: Settings, source: Source, parallel: Any = None, address: Any = None, **options: Any
) -> Drafter[Any]:
    if parallel is None:
        raise ValueError(f"`{next(iter(options), 'address')}` is for a drafter in an actor: pass `parallel` too.")
    if not isinstance(parallel, str) or parallel not in KINDS:
        raise ValueError(f"`parallel` must be 'ssd', 'minedraft' or 'spectre', not {parallel!r}.")
    if address is not None and not (isinstance(address, str) and address):
        raise ValueError(f"`address` must be that of a Ray cluster, such as 'auto' or 'host:6379', not {address!r}.")
    is_shared = parallel == "spectre" and address is not None
    loading = () if is_shared else ("device_map", *(() if source.network else ("dtype", "quantization_config")))
    own = {name: options.pop(name) for name in (*_COMMON, *_OF_SSD * (parallel == "ssd")) if name in options}
    if unfit := [name for name in options if name not in loading]:
        raise ValueError(f"`{unfit[0]}` does not go with `parallel={parallel!r}` here: leave it out.")
    link: Link
    if is_shared:
        link = SharedActor(str(address), source.name or source.network.name_or_path)
    else:
        place = options.pop("device_map", None) or _usual_device(model, address)
        if address and str(place).startswith("cuda:") and str(place) != "cuda:0":
            raise ValueError("On a cluster, Ray picks the drafter's GPU: leave `device_map` out.")
        if source.network is None:
            load = partial(
                load_model, source.name, **{"dtype": model.dtype, "device_map": place, **source.hub, **options}
            )
        else:
            load = partial(torch.nn.Module.to, source.network, torch.device(place))
        link = OwnActor(address, load, settings.kernels, str(place) != "cpu", holds_model=source.network is not None)
    return KINDS[parallel](model, settings, link, **own)


def _usual_device(model: Any, address: str | None) -> str:
    """The last GPU, which the target is least likely to use. On a cluster, the actor sees only its own."""
    if (device := input_device(model)).type != "cuda":
        return str(device)
    return f"cuda:{0 if address else torch.cuda.device_count() - 1}"
