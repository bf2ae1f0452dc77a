"""Short passes on made-up tokens, which show what a model allows. Its name would not, as many bring their own code."""

from collections.abc import Callable

from torch import Tensor

from ..runner.probe import holds, relative_errors
from .passes import Passes, Query
from .prefix_cache import PrefixCache

LENGTH = 8  # of the text; the probes take twice as many tokens
FIRST, SECOND = range(LENGTH // 2), range(LENGTH // 2, LENGTH)


def is_random(plain: Passes, tokens: list[int]) -> bool:
    queries = [Query(tokens[:LENGTH], FIRST)]
    return not plain.logits(queries).allclose(plain.logits(queries), atol=1e-5, equal_nan=True)


def is_causal(plain: Passes, tokens: list[int]) -> bool:
    """Whether the start of a text changes the logits at its end, but not the other way round."""
    text = tokens[:LENGTH]

    def effect(changed: range, read: range) -> float:
        other = [tokens[index + LENGTH * (index in changed)] for index in range(LENGTH)]
        return float((plain.logits([Query(other, read)]) - plain.logits([Query(text, read)])).norm())

    return effect(SECOND, FIRST) < 0.02 * effect(FIRST, SECOND)


def gives_same_logits(plain: Passes, fast: Passes, tokens: list[int], tolerance: float) -> bool:
    queries = [Query(tokens[:LENGTH], SECOND), Query(tokens[LENGTH:], FIRST)]
    return _agree(lambda: (fast.logits(queries), plain.logits(queries)), tolerance)


def ignores_padding(plain: Passes, tokens: list[int], tolerance: float) -> bool:
    """Rounding blurs the comparison with the unpadded text, so other padding must also change nothing at all."""
    short = Query(tokens[LENGTH : LENGTH + len(FIRST)], FIRST)

    def padded(token: int) -> Tensor:
        return plain.logits([short, Query(tokens[:LENGTH], [])], padding=token)

    return _agree(lambda: (padded(tokens[0]), padded(tokens[1])), 1e-5) and _agree(
        lambda: (padded(tokens[0]), plain.logits([short])), tolerance
    )


def allows_cache(plain: Passes, cached: Passes, tokens: list[int], tolerance: float) -> bool:
    """Its positions must count from 0, and a text must get the same logits when its own prefix is cached."""
    queries, cache = [Query(tokens[:LENGTH], SECOND)], PrefixCache(len(FIRST))

    def reused() -> tuple[Tensor, Tensor]:
        cached.logits(queries, cache)
        return cached.logits(queries, cache), plain.logits(queries)

    return (
        _agree(lambda: (plain.logits(queries, PrefixCache(0)), plain.logits(queries)), 1e-5)
        and _agree(reused, tolerance)
        and cache.skipped > 0
    )


def _agree(run: Callable[[], tuple[Tensor, Tensor]], tolerance: float) -> bool:
    return holds(lambda: bool(relative_errors(*run()).max() < tolerance))
