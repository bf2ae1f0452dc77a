"""The ways to compute a linear layer, and a race that finds the fastest for each number of rows."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, product

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from . import host
from .linear import PREFETCHES, linear

Route = Callable[[Tensor, Tensor, Tensor | None], Tensor]
TUNED_ROWS = (1, 4, 16, 64, 256)
OURS = {"kernel", "paired"}
HANDICAP = 1.1  # a rival must beat our kernels by more than timing noise
HOPELESS = 3.0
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

    def drop_stale(self) -> None:
        for weight, (stamp, _) in list(self._copies.items()):
            if stamp != self._stamp(weight):
                del self._copies[weight]

    @staticmethod
    def _stamp(weight: Tensor) -> tuple[int, int, list[float]]:
        """Writes through `.data`, as when an adapter is merged, show only in the values."""
        sample = weight.detach().flatten()[:: weight.numel() // 251 | 1].tolist()
        return weight.data_ptr(), 0 if weight.is_inference() else weight._version, sample


def available_routes(dtype: torch.dtype, lanes: int, prepack: bool, prefetch: str = "panel") -> dict[str, Route]:
    routes: dict[str, Route] = {"kernel": partial(linear, lanes=lanes, prefetch=prefetch), "stock": functional.linear}
    if dtype != torch.float32:
        routes["widened"] = widened
    if dtype == torch.bfloat16 and lanes == 16 and host.has_bfloat16_dot():
        routes["paired"] = partial(linear, lanes=lanes, paired=True, prefetch=prefetch)
    if prepack:
        try:
            Prepacked()(torch.zeros(2, 32, dtype=dtype), torch.zeros(32, 32, dtype=dtype), None)
        except (RuntimeError, AttributeError):  # private operators, absent for 16 bits on AVX2
            return routes
        routes["prepacked"] = Prepacked()
    return routes


def best_prefetch(all_weights: Sequence[Tensor], lanes: int) -> str:
    """Bypassing the caches also leaves them to Python, which no race shows, so it only has to keep up."""
    ways: dict[str, Route] = {name: partial(linear, lanes=lanes, prefetch=name) for name in PREFETCHES}
    groups, rivals = _warm_groups(all_weights, [ways["panel"]]), dict.fromkeys(ways, 0.0)
    turns = count()
    for rows in (1, 4):
        for name, seconds in _typical_seconds(groups, ways, rows, 5, turns).items():
            rivals[name] += seconds * (1 if name == "bypass" else HANDICAP)
    return min(rivals, key=rivals.__getitem__)


def race(all_weights: Sequence[Tensor], routes: dict[str, Route]) -> list[str]:
    """The winner for each of `TUNED_ROWS`, on the model's own weights."""
    groups = _warm_groups(all_weights, [routes[name] for name in routes.keys() & {*OURS, "prepacked"}])
    winners, running, turns = [], dict(routes), count()
    for rows in TUNED_ROWS:
        seconds = _typical_seconds(groups, running, rows, 4 if rows <= 16 else 1, turns)
        typical = {name: one * (1 if name in OURS else HANDICAP) for name, one in seconds.items()}
        winners.append(min(typical, key=typical.__getitem__))
        if rows >= 16:  # only widening catches up after this
            limit = HOPELESS * typical[winners[-1]]
            running = {name: route for name, route in running.items() if typical[name] < limit or name == "widened"}
    return winners


def _warm_groups(all_weights: Sequence[Tensor], routes: Sequence[Route]) -> list[list[Tensor]]:
    """The weights by shape. This pages them in, compiles and packs, outside the timings."""
    by_shape = defaultdict(list)
    for weight in all_weights:
        by_shape[weight.shape].append(weight)
    # A shape that occurs once is the output head: slow to time, and a small part of a pass.
    groups = [weights for weights in by_shape.values() if len(weights) > 1] or list(by_shape.values())
    for route, weights in product(routes, groups):
        for weight in weights:
            _time(route, weight, 1)
    return groups


def _typical_seconds(
    groups: list[list[Tensor]], routes: dict[str, Route], rows: int, streak: int, turns: Iterator[int]
) -> dict[str, float]:
    """Each route runs a `streak` at a time, since a first call pays for what the last route did to the caches."""
    samples: dict[str, list[float]] = {name: [] for name in routes}
    for _, (name, route), _ in product(range(3), routes.items(), range(streak)):
        turn = next(turns)  # other weights each time, so that they come from memory as in a real pass
        samples[name].append(sum(len(group) * _time(route, group[turn % len(group)], rows) for group in groups))
    # The lower quartile: noise only adds time, and a wrong winner would be kept for good.
    return {name: sorted(times)[len(times) // 4] for name, times in samples.items()}


def _time(route: Route, weight: Tensor, rows: int) -> float:
    inputs = weight.new_ones(rows, weight.shape[1])
    start = time.perf_counter()
    route(inputs, weight, None)
    return time.perf_counter() - start
