"""On first use, each kernel is compared with what it would replace, for its results and for its time."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core.operators import Rotation
from ...utils.cuda_graphs import outside_inference_mode
from ..samples import Heads, Sample
from ..timing import time_in_turns
from . import pointwise
from .pointwise import NormForm

logger = logging.getLogger(__name__)
# Contexts, nodes and window: few queries and many, each with the context split and whole.
CHECKED = (((700, 37), 40, 300), ((700,), 1, None), ((9,), 40, None), ((9,), 1, None))
TIMED_CONTEXTS, TOKENS = (1024, 8192), 16
Run = Callable[[], Any]


class Objection(Exception):
    """Why a kernel is not used."""


def _passes(name: str, check: Callable[[], Any]) -> Any:
    """The result of `check`, or None if it objects or fails."""
    try:
        with outside_inference_mode():
            return check()
    except Exception as error:  # no C compiler for the launcher, too little shared memory, an old driver, ...
        reason = str(error) if isinstance(error, Objection) else f"it failed ({error})"
    logger.warning("The model's own %s runs instead of our Triton kernel, since %s.", name, reason)
    return None


def _check_time(pairs: Sequence[tuple[Run, Run]], device: torch.device, replayed: bool) -> None:
    timings = [time_in_turns({"ours": ours, "stock": stock}, device, replayed=replayed) for ours, stock in pairs]
    if (ratio := sum(seconds["ours"] for seconds in timings) / sum(seconds["stock"] for seconds in timings)) > 1:
        raise Objection(f"it takes {ratio:.2f} times as long")


def _normal(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device).to(dtype)


def _rounds_alike(found: Tensor, expected: Tensor) -> bool:
    """In 16 bits this asks for equality. Adding up in another order can change the rounding of a few values."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    near = torch.isclose(found, expected, rtol=1e-5, atol=1e-6).float().mean() > 0.98
    return bool(near) and torch.allclose(found, expected, rtol=0.05, atol=0.05)


@cache
def attention_passes(kind: Heads, replayed: bool) -> bool:
    def check() -> bool:
        for case in CHECKED:
            sample = Sample.of(kind, *case)
            exact = replace(sample, query=sample.query.float(), key=sample.key.float(), value=sample.value.float())
            error = (sample.triton() - exact.stock()).abs().max().item()
            if not error <= max(8 * torch.finfo(kind.dtype).eps, 1e-3):
                raise Objection(f"its results differ by up to {error:.2g}")
        samples = [Sample.of(kind, [context], TOKENS) for context in TIMED_CONTEXTS]
        _check_time([(sample.triton, sample.stock) for sample in samples], kind.device, replayed)
        return True

    return bool(_passes("attention", check))


@cache
def norm_form(
    forward: Any, kind: type, settings: tuple[tuple[str, Any], ...], epsilon: float, like: Heads, replayed: bool
) -> NormForm | None:
    """Every model has its own class of RMS norm. This finds the form of our kernel that reproduces it, if any."""

    def check() -> NormForm | None:
        normal = _normal(like.device, like.dtype)
        module: Any = object.__new__(kind)
        weight, inputs = normal(like.size), normal(1, TOKENS, like.size) + 1
        inputs[0, 0] *= epsilon**0.5  # so that a wrong epsilon shows
        vars(module).update(vars(nn.Module()), **dict(settings), weight=weight)
        stock = partial(forward, module, inputs)
        for form in pointwise.NORM_FORMS:
            if _rounds_alike((ours := partial(pointwise.rms_norm, inputs, weight, epsilon, form))(), stock()):
                _check_time([(ours, stock)], like.device, replayed)
                return form
        return None

    return _passes("norm", check)


@cache
def is_gelu(activation: type[nn.Module], like: Heads, replayed: bool) -> bool | None:
    """False if it is SiLU, and None if our kernel cannot take its place."""

    def check() -> bool | None:
        (gate, up), function = 2 * _normal(like.device, like.dtype)(2, TOKENS, 1024), activation()
        for gelu in (False, True):
            if _rounds_alike((ours := partial(pointwise.gated, gate, up, gelu))(), function(gate) * up):
                _check_time([(ours, lambda: function(gate) * up)], like.device, replayed)
                return gelu
        return None

    return _passes("activation", check)


@cache
def rotation_passes(rotate: Callable[..., Any], like: Heads, rotary: int, replayed: bool) -> bool:
    """Many models pair their channels in another way. They keep their own function, and nothing is logged."""

    def check() -> bool:
        normal, slots = _normal(like.device, like.dtype), torch.arange(2 * TOKENS, 0, -2, device=like.device)
        query, key, value = (
            normal(1, TOKENS, count, like.size).transpose(1, 2) for count in (like.heads, *[like.key_heads] * 2)
        )
        rotation, new_query = Rotation(query, key, *normal(2, 1, TOKENS, rotary)), query.new_empty(query.shape)
        found, expected = key.new_zeros((2, 2, 1, like.key_heads, 3 * TOKENS, like.size))
        ours = partial(pointwise.rotate_and_store, rotation, value, new_query, (found[0], found[1]), slots)

        def stock() -> Tensor:
            rotated_query, rotated_key = rotate(*rotation)
            expected[0].index_copy_(2, slots, rotated_key)
            expected[1].index_copy_(2, slots, value)
            return rotated_query

        ours()
        if not (_rounds_alike(new_query, stock()) and _rounds_alike(found, expected)):
            return False
        _check_time([(ours, stock)], like.device, replayed)
        return True

    return bool(_passes("rotary embedding", check))
