"""Sums records up by category, as data and as a table."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from ..utils.machine import describe_machine
from .methods import EARLY_EXIT, PLAIN
from .run import Record

FORMAT_VERSION = 1


def build_report(records: Sequence[Record], settings: dict[str, Any], complete: bool) -> dict[str, Any]:
    categories = dict.fromkeys(record.category for record in records)
    return {
        "format_version": FORMAT_VERSION,
        "complete": complete,
        "machine": describe_machine(),
        "settings": settings,
        "overall": _by_method(records),
        "categories": {
            name: _by_method([record for record in records if record.category == name]) for name in categories
        },
        "records": [asdict(record) for record in records],
    }


def _by_method(records: Sequence[Record]) -> dict[str, dict[str, Any]]:
    names = dict.fromkeys(record.method for record in records)
    return {name: _summary([record for record in records if record.method == name]) for name in names}


def _summary(records: Sequence[Record]) -> dict[str, Any]:
    """Rates are total tokens over total time, so a short answer cannot distort them."""
    tokens, seconds = sum(record.tokens for record in records), sum(record.seconds for record in records)
    waiting = sum(record.first_token_seconds for record in records)
    equal = [same for record in records for same in record.equal]
    compared = sum(record.early_compared for record in records)
    drawn = sum(record.drawn_positions for record in records)
    hits, misses = sum(record.hits for record in records), sum(record.misses for record in records)
    return {
        "calls": len(records),
        "tokens": tokens,
        "tokens_per_pass": tokens / sum(record.passes for record in records),
        "tokens_per_row_pass": tokens / sum(record.row_passes or record.passes for record in records),
        "decoding_rate": (tokens - len(equal) - sum(record.prefill_tokens for record in records)) / (seconds - waiting),
        "first_token_seconds": waiting / len(records),
        "whole_call_rate": tokens / seconds,
        "peak_bytes": max((record.peak_bytes for record in records if record.peak_bytes), default=None),
        "equal": sum(equal),
        "outputs": len(equal),
        "largest_logit_gap": max((gap for record in records for gap in record.logit_gaps), default=None),
        "layer_passes_per_token": sum(record.layer_passes for record in records) / tokens,
        "early_agreement": sum(record.early_agreed for record in records) / compared if compared else None,
        "acceptance": sum(record.accepted_positions for record in records) / drawn if drawn else None,
        "optimal_acceptance": sum(record.optimal_positions for record in records) / drawn if drawn else None,
        "hit_rate": hits / (hits + misses) if hits + misses else None,
        "waiting_share": sum(record.waiting_seconds for record in records) / seconds or None,
    }


def plain_table(headings: Sequence[str]) -> Table:
    """Names, then figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def report_table(report: dict[str, Any]) -> Table:
    exits_early = any(
        name == EARLY_EXIT or row["early_agreement"] is not None for name, row in report["overall"].items()
    )
    draws = any(row["acceptance"] is not None for row in report["overall"].values())
    waits = any(row.get("waiting_share") for row in report["overall"].values())  # release 0.1 has none
    headings = (
        "",
        "tokens\n/pass",
        "decode\ntok/s",
        "vs\nplain",
        "first\ntoken s",
        "whole\ntok/s",
        "peak\nMiB",
        "equal",
        "logit\ngap",
        *(("layers\n/token", "early\nagree") if exits_early else ()),
        *(("accept", "bound") if draws else ()),
        *(("hit\nrate", "time\nwaited") if waits else ()),
    )
    table = plain_table(headings)
    table.columns[0].min_width = 15
    groups = list(report["categories"].items()) if len(report["categories"]) > 1 else []
    for category, methods in [*groups, ("overall", report["overall"])]:
        table.add_row(Text(shown(category), style="bold"))
        plain_rate = methods[PLAIN]["decoding_rate"]
        for name, row in methods.items():
            table.add_row(
                Text(f"  {shown(name)}"),
                f"{row['tokens_per_row_pass']:.2f}",
                f"{row['decoding_rate']:.2f}",
                f"{row['decoding_rate'] / plain_rate:.2f}×" if plain_rate else "-",
                f"{row['first_token_seconds']:.2f}",
                f"{row['whole_call_rate']:.2f}",
                "-" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:.0f}",
                f"{row['equal']}/{row['outputs']}",
                "-" if row["largest_logit_gap"] is None else f"{row['largest_logit_gap']:.2f}",
                *(_early_cells(row) if exits_early else ()),
                *(_rate(row[name]) for name in ("acceptance", "optimal_acceptance") if draws),
                *(_rate(row[name]) for name in ("hit_rate", "waiting_share") if waits),
            )
    return table


def _early_cells(row: dict[str, Any]) -> tuple[str, str]:
    layers, agreement = row["layer_passes_per_token"], row["early_agreement"]  # llama.cpp's layers are not counted
    return f"{layers:.1f}" if layers else "-", "-" if agreement is None else f"{agreement:.2f}"


def _rate(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def shown(name: str) -> str:
    return name if name.isprintable() else repr(name)


def describe_run(report: dict[str, Any]) -> str:
    machine, settings = report["machine"], report["settings"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{settings['model']}, {settings['dtype']}, on {settings['device']}\n"
        f"{machine['cpu']}, {machine['instructions']}, {machine['threads']} threads\n{versions}"
    )
