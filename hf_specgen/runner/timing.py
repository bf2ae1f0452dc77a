"""Measures what a pass costs, on made-up tokens."""

from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

from ..core.cost import DEFAULT_MAX_NODES, PassCost
from ..core.tree import Tree
from ..hf.config import attention_windows, text_config
from ..hf.ranks import Ranks
from .batch import Batch

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
SLOW_PASS = 0.2  # seconds: beside a slower pass, building a tree of over `DEFAULT_MAX_NODES` takes little time
TOO_SLOW = 2.5  # times a pass of one token: no single tree is worth more, so larger sizes only serve batches
BATCH_TOKENS, BATCH_SECONDS = 32, 0.4  # for batches, timing goes on until a pass is this large or this slow
LEAST_SWEEPS, MOST_SWEEPS, ENOUGH_SECONDS = 3, 9, 12.0
SMALL_SIZES = 6  # these differ least from each other, so they are timed in every sweep
ATTENTION_PENALTY = 3.0  # a multiplication in attention costs about this many in a linear layer


def measure_pass_cost(batch: Batch, tokens: list[int]) -> PassCost:
    """`batch` holds one prefilled sequence. `tokens` differ, as a mixture of experts pays for each expert in use."""
    time_pass(batch, tokens[:2])  # compiles kernels and pages weights in
    sizes = [size for size in SIZES if size <= max(batch.max_nodes(0), 2)]
    sweeps: list[dict[int, float]] = []
    start, agree = perf_counter(), Ranks.of(batch.model).agree
    while len(sweeps) < LEAST_SWEEPS or (len(sweeps) < MOST_SWEEPS and agree(perf_counter() - start < ENOUGH_SECONDS)):
        sweep: dict[int, float] = {}
        for size in sizes if len(sweeps) < LEAST_SWEEPS else sizes[:SMALL_SIZES]:
            sweep[size] = time_pass(batch, tokens[:size])
            if not sweeps and size >= 4 and agree(_is_far_enough(sweep, size)):
                sizes = list(sweep)
                break
        sweeps.append(sweep)
    # Each timing is taken relative to its own sweep, so that a slow spell does not bend the curve.
    levels = [geometric_mean(list(sweep.values())[:SMALL_SIZES]) for sweep in sweeps]
    relative = [
        [sweep[size] / level for sweep, level in zip(sweeps, levels, strict=True) if size in sweep] for size in sizes
    ]
    seconds = _rising([median(samples) * median(levels) for samples in relative])
    per_token = (seconds[-1] - seconds[0]) / (sizes[-1] - 1)
    read, multiplied = _attention_costs(batch.model)
    return PassCost(sizes, seconds, read * seconds[0], multiplied * per_token * ATTENTION_PENALTY)


def _is_far_enough(sweep: dict[int, float], size: int) -> bool:
    if sweep[size] > TOO_SLOW * max(sweep[1], sweep[2] / 2):
        return size >= BATCH_TOKENS or sweep[size] > BATCH_SECONDS
    return size >= DEFAULT_MAX_NODES and sweep[1] < SLOW_PASS


def _rising(values: list[float]) -> list[float]:
    """More tokens never cost less, so a dip is noise. The values before and after it are moved towards each other."""
    return [(max(values[: index + 1]) + min(values[index:])) / 2 for index in range(len(values))]


def _attention_costs(model: Any) -> tuple[float, float]:
    """What one token of context adds to the numbers read and to the multiplications of a pass.

    This is computed from the model's sizes, because timing it would need a long prefill and much memory.
    """
    config = text_config(model)
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = getattr(config, "num_key_value_heads", None)
    layers = sum(kind in ("full_attention", "hybrid") for kind, _ in attention_windows(model))
    weights = sum(parameter.numel() for parameter in model.parameters())
    multiplied = 2 * layers * getattr(config, "hidden_size", 0) / weights
    return multiplied * (shared / heads if isinstance(shared, int) and isinstance(heads, int) else 1), multiplied


def time_pass(batch: Batch, tokens: list[int]) -> float:
    start = perf_counter()
    batch.score({0: Tree.chain(tokens)})
    seconds = perf_counter() - start - batch.recording_seconds
    batch.commit({0: []})
    return seconds
