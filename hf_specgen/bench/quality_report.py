"""The result of the quality benchmark, as data and as a table. Confidence intervals are at 95%."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.table import Table

from ..utils.machine import describe_machine
from .quality import LOSSLESS, Setting
from .report import plain_table

FORMAT_VERSION = 1
Z = 1.959964
RESAMPLES = 2000


def build_quality_report(compared: Sequence[Setting], settings: dict[str, Any], complete: bool) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "kind": "quality",
        "complete": complete,
        "machine": describe_machine(),
        "settings": settings,
        "verifiers": {one.name: _summary(one) for one in compared if one.attempts},
    }


def _summary(setting: Setting) -> dict[str, Any]:
    rewards, tokens, passes = np.array(setting.attempts, dtype=float).T
    is_fixed = setting.verifier.weight is not None and setting.verifier.max_divergence is None
    is_pass_or_fail = set(rewards) <= {0.0, 1.0}
    return {
        "lossless": setting.totals.lossless,
        "weight": setting.verifier.weight if is_fixed else setting.mean_weight,
        "problems": len(rewards),
        "reward": rewards.mean(),
        "reward_interval": wilson(rewards.sum(), len(rewards))
        if is_pass_or_fail
        else bootstrap(rewards, np.ones_like(rewards)),
        "tokens_per_pass": tokens.sum() / passes.sum(),
        "tokens_per_pass_interval": bootstrap(tokens, passes),
        "acceptance": setting.acceptance,
        "tokens": int(tokens.sum()),
        "seconds": setting.seconds,
        "total_variation": setting.totals.total_variation,
        "divergence": setting.totals.divergence if math.isfinite(setting.totals.divergence) else None,
        "attempts": [one._asdict() for one in setting.attempts],
    }


def wilson(right: float, count: int) -> list[float]:
    middle, spread = right + Z**2 / 2, Z * math.sqrt(right * (count - right) / count + Z**2 / 4)
    return [max((middle - spread) / (count + Z**2), 0.0), min((middle + spread) / (count + Z**2), 1.0)]


def bootstrap(above: Any, below: Any) -> list[float]:
    """The confidence interval of sum(above) / sum(below), by resampling problems."""
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(above), size=len(above)) for _ in range(RESAMPLES))
    return np.percentile([above[one].sum() / below[one].sum() for one in draws], [2.5, 97.5]).tolist()


def quality_table(report: dict[str, Any]) -> Table:
    headings = ("", "weight", "reward (95%)", "tokens/pass (95%)", "vs\nlossless", "accept", "whole\ntok/s", "KL")
    table = plain_table(headings)
    table.columns[0].min_width = 10
    lossless = report["verifiers"][LOSSLESS]["tokens_per_pass"]
    for name, row in report["verifiers"].items():
        table.add_row(
            name if row["lossless"] else f"{name} (lossy)",
            f"{row['weight']:.2f}",
            "{:.3f} {:.3f}-{:.3f}".format(row["reward"], *row["reward_interval"]),
            "{:.2f} {:.2f}-{:.2f}".format(row["tokens_per_pass"], *row["tokens_per_pass_interval"]),
            f"{row['tokens_per_pass'] / lossless:.2f}×",
            f"{row['acceptance']:.2f}",
            f"{row['tokens'] / row['seconds']:.1f}",
            "inf" if row["divergence"] is None else f"{row['divergence']:.3f}",
        )
    return table
