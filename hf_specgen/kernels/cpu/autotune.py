"""The implementations of a linear layer, and the autotuning that finds the fastest for each number of rows."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from . import host
from .linear import PREFETCHES, linear

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
TUNED_ROWS = (1, 4, 16, 64, 256)
OURS = {"kernel", "paired"}
MARGIN = 1.1  # another implementation must beat our kernels by more than timing noise
TOO_SLOW = 3.0
WIDENED_NUMBERS = 1 << 21  # per block of weights: 8 MiB of float32


def widened(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A float32 product, for long inputs on processors without 16-bit arithmetic."""
    wide = inputs.float()
    result = inputs.new_empty((*inputs.shape[:-1], len(weight)))
    block = max(1, WIDENED_NUMBERS // weight.shape[1])
    for first in range(0, len(weight), block):
        part = slice(first, first + block)
        result[..., part] = functional.linear(wide, weight[part].float(), None if bias is None else bias[part].float())
    return result


class Prepacked:
    """oneDNN on a second copy of the weights, laid out for it."""

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()  # weight -> (stamp, packed copy)

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight not in self._copies:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)
            self._copies[weight] = (self._stamp(weight), packed)
        return torch.ops.mkldnn._linear_pointwise(inputs, self._copies[weight][1], bias, "none", [], "")

    def release(self) -> None:
        self._copies.clear()

    def drop_stale(self) -> None:
        for weight, (stamp, _) in list(self._copies.items()):
            if stamp != self._stamp(weight):
                del self._copies[weight]

    @staticmethod
    def _stamp(weight: Tensor) -> tuple[int, int, list[float]]:
        """Writes through `.data`, as when an adapter is merged, show only in the values."""
        sample = weight.detach().flatten()[:: weight.numel() // 251 | 1].tolist()
        return weight.data_ptr(), 0 if weight.is_inference() else weight._version, sample


def implementations(dtype: torch.dtype, lanes: int, prepack: bool, prefetch: str = "panel") -> dict[str, Linear]:
    candidates: dict[str, Linear] = {
        "kernel": partial(linear, lanes=lanes, prefetch=prefetch),
        "stock": functional.linear,
    }
    if dtype != torch.float32:
        candidates["widened"] = widened
    if dtype == torch.bfloat16 and lanes == 16 and host.has_bfloat16_dot():
        candidates["paired"] = partial(linear, lanes=lanes, paired=True, prefetch=prefetch)
    if prepack:
        try:
            Prepacked()(torch.zeros(2, 32, dtype=dtype), torch.zeros(32, 32, dtype=dtype), None)
        except (RuntimeError, AttributeError):  # private operators, absent for 16 bits on AVX2
            return candidates
        candidates["prepacked"] = Prepacked()
    return candidates


def best_prefetch(all_weights: Sequence[Tensor], lanes: int) -> str:
    """The mode "bypass" wins near-ties, because it leaves Python's data and the activations in the CPU's caches.

    That helps a whole pass, but does not show when linear layers are timed alone.
    """
    ways: dict[str, Linear] = {name: partial(linear, lanes=lanes, prefetch=name) for name in PREFETCHES}
    groups, totals = _warm_groups(all_weights, [ways["panel"]]), dict.fromkeys(ways, 0.0)
    turns = count()
    for rows in (1, 4):
        for name, seconds in _typical_seconds(groups, ways, rows, 5, turns).items():
            totals[name] += seconds * (1 if name == "bypass" else MARGIN)
    return min(totals, key=totals.__getitem__)


def fastest_by_rows(all_weights: Sequence[Tensor], candidates: dict[str, Linear]) -> list[str]:
    """The winner for each of `TUNED_ROWS`, on the model's own weights."""
    groups = _warm_groups(all_weights, [candidates[name] for name in candidates.keys() & {*OURS, "prepacked"}])
    winners, running, turns = [], dict(candidates), count()
    for rows in TUNED_ROWS:
        seconds = _typical_seconds(groups, running, rows, 4 if rows <= 16 else 1, turns)
        typical = {name: one * (1 if name in OURS else MARGIN) for name, one in seconds.items()}
        winners.append(min(typical, key=typical.__getitem__))
        if rows >= 16:  # of those that are far behind here, only the float32 product can still win
            limit = TOO_SLOW * typical[winners[-1]]
            running = {
                name: linear_op for name, linear_op in running.items() if typical[name] < limit or name == "widened"
            }
    return winners


def wins_by_rows(layer: Any, ours: Callable[[Tensor], Tensor], dtype: torch.dtype) -> list[bool]:
    """For each of `TUNED_ROWS`, whether `ours` should replace a quantised layer's own `forward`."""
    wins = []
    for rows in TUNED_ROWS:
        inputs, best = torch.ones((1, rows, layer.in_features), dtype=dtype, device="cpu"), [float("inf")] * 2
        for _, (index, forward) in product(range(4), enumerate((layer.forward, ours))):
            start = time.perf_counter()
            forward(inputs)
            best[index] = min(best[index], time.perf_counter() - start)
        wins.append(best[1] < MARGIN * best[0])
    return wins


def _warm_groups(all_weights: Sequence[Tensor], candidates: Sequence[Linear]) -> list[list[Tensor]]:
    """The weights by shape. This pages them in, compiles and packs, outside the timings."""
    by_shape = defaultdict(list)
    for weight in all_weights:
        by_shape[weight.shape].append(weight)
    # A shape that occurs once is the output head: slow to time, and a small part of a pass.
    groups = [weights for weights in by_shape.values() if len(weights) > 1] or list(by_shape.values())
    for linear_op, weights in product(candidates, groups):
        for weight in weights:
            _time(linear_op, weight, 1)
    return groups


def _typical_seconds(
    groups: list[list[Tensor]], candidates: dict[str, Linear], rows: int, streak: int, turns: Iterator[int]
) -> dict[str, float]:
    """Each runs `streak` times in a row, since its first call pays for the last one's use of the caches."""
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _, (name, linear_op), _ in product(range(3), candidates.items(), range(streak)):
        turn = next(turns)  # other weights each time, so that they come from memory as in a real pass
        samples[name].append(sum(len(group) * _time(linear_op, group[turn % len(group)], rows) for group in groups))
    # The lower quartile: noise only adds time, and a wrong winner would be kept for good.
    return {name: sorted(times)[len(times) // 4] for name, times in samples.items()}


def _time(linear_op: Linear, weight: Tensor, rows: int) -> float:
    inputs = weight.new_ones(rows, weight.shape[1])
    start = time.perf_counter()
    linear_op(inputs, weight, None)
    return time.perf_counter() - start
