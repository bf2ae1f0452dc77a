"""Measures what a pass costs, on made-up tokens."""

from time import perf_counter
from typing import Any

from ..budget import PassCost
from ..machine import wait_for
from ..tree import Tree
from . import stock
from .capabilities import attention_windows
from .session import Session

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
HOPELESS = 2.5  # times a pass of one token: larger sizes are extrapolated
LEAST_SWEEPS, MOST_SWEEPS, ENOUGH_SECONDS = 3, 7, 4.0
ATTENTION_PENALTY = 3.0  # a multiplication in attention costs about this many in a linear layer


def measure_pass_cost(session: Session, tokens: list[int]) -> PassCost:
    """`session` is prefilled. `tokens` differ, as a mixture of experts pays for each expert in use."""
    _time(session, tokens[:2])  # compiles kernels and pages weights in
    best = {size: float("inf") for size in SIZES if size <= max(session.room, 2)}
    start = perf_counter()
    for sweep in range(MOST_SWEEPS):  # interleaved, so that a slow moment does not bend the curve
        if sweep >= LEAST_SWEEPS and perf_counter() - start > ENOUGH_SECONDS:
            break
        for size in best:
            best[size] = min(best[size], _time(session, tokens[:size]))
            if size >= 4 and best[size] > HOPELESS * best[1]:
                break
    sizes = [size for size, seconds in best.items() if seconds < float("inf")]
    seconds = [min(best[larger] for larger in sizes[index:]) for index in range(len(sizes))]
    per_token = (seconds[-1] - seconds[0]) / (sizes[-1] - 1)
    read, multiplied = _attention_shares(session.model)
    return PassCost(sizes, seconds, read * seconds[0], multiplied * per_token * ATTENTION_PENALTY)


def _attention_shares(model: Any) -> tuple[float, float]:
    """What one token of context adds to the numbers read and to the multiplications of a pass.

    This is counted, because it is too small to time without a long and memory-hungry prefill.
    """
    config = stock.text_config(model)
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = getattr(config, "num_key_value_heads", None)
    layers = sum(kind in ("full_attention", "hybrid") for kind, _ in attention_windows(model))
    weights = sum(parameter.numel() for parameter in model.parameters())
    multiplied = 2 * layers * getattr(config, "hidden_size", 0) / weights
    return multiplied * (shared / heads if isinstance(shared, int) and isinstance(heads, int) else 1), multiplied


def _time(session: Session, tokens: list[int]) -> float:
    start = perf_counter()
    wait_for(session.score([Tree.chain(tokens)]).logits.device)
    seconds = perf_counter() - start
    session.keep([[]])
    return seconds
