"""Charts of benchmark reports. Matplotlib is optional, so it is imported only when drawing."""

import io
import textwrap
from typing import Any

from .methods import PLAIN
from .quality import EQUAL, HEAD, LOSSLESS
from .report import shown

KINDS = ("svg", "png", "pdf")


def speed_chart(report: dict[str, Any], kind: str) -> bytes:
    names, settings = list(report["overall"]), report["settings"]
    axes = _axes(7.5, 1.8 + 0.45 * len(names))

    def speedups(rows: dict[str, Any]) -> list[float]:
        plain = rows[PLAIN]["decoding_rate"]
        return [rows[name]["decoding_rate"] / plain if plain else 0.0 for name in names]

    places, overall = range(len(names)), speedups(report["overall"])
    axes.barh(places, overall, color=["C1" if name == report["best"]["method"] else "0.78" for name in names])
    for index, rows in enumerate(report["categories"].values() if len(report["categories"]) > 1 else ()):
        axes.plot(speedups(rows), places, "k.", markersize=4, label=None if index else "one category of prompts")
    labels = [f"{textwrap.fill(shown(name), 36)}  {one:.2f}×" for name, one in zip(names, overall, strict=True)]
    axes.set_yticks(places, labels, parse_math=False)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_xlabel("Decoding speed against plain generate")
    place = report["machine"]["cpu"] if settings["device"] == "cpu" else settings["device"]
    title = f"{shown(settings['model'])}, {settings['dtype']}\n{place}"
    axes.figure.suptitle(title, fontsize=10, parse_math=False)
    if len(report["categories"]) > 1:
        axes.legend(loc="upper right")
    return _drawn(axes, kind)


def quality_chart(report: dict[str, Any], kind: str) -> bytes:
    axes, rows = _axes(6.4, 4.2), report["verifiers"]
    axes.axhspan(*rows[LOSSLESS]["reward_interval"], color="0.92", label="lossless, 95% interval")
    fixed = sorted((row for name, row in rows.items() if name != HEAD), key=lambda row: row["weight"])
    axes.plot([row["tokens_per_pass"] for row in fixed], [row["reward"] for row in fixed], ":", label="fixed weights")
    for name, row in rows.items():
        point = (row["tokens_per_pass"], row["reward"])
        across, up = (
            [[abs(row[key] - end)] for end in row[f"{key}_interval"]] for key in ("tokens_per_pass", "reward")
        )
        colour, mark = {LOSSLESS: ("black", "o"), HEAD: ("C3", "D")}.get(name, ("C0", "o"))
        axes.errorbar(*point, yerr=up, xerr=across, color=colour, marker=mark, capsize=3, linewidth=1)
        label = name if name in (LOSSLESS, HEAD) else f"{row['weight']:.2f}"
        offset = (6, -12 if name == EQUAL else 6)
        axes.annotate(label, point, xytext=offset, textcoords="offset points", color=colour)
    axes.set(xlabel="Tokens per pass", ylabel="Mean reward", title="Quality against speed: all but one are lossy")
    axes.legend(loc="lower left")
    return _drawn(axes, kind)


def _axes(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained").subplots()


def _drawn(axes: Any, kind: str) -> bytes:
    axes.figure.savefig(content := io.BytesIO(), format=kind, dpi=150)
    return content.getvalue()
