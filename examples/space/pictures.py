"""The page's HTML. Whatever a visitor or a model wrote goes through `escaped`."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

COLUMN, ROW, BOX_WIDTH, BOX_HEIGHT, LABEL_LENGTH = 124, 30, 100, 24, 11
_TEMPLATE_MARKS = str.maketrans({mark: f"&#{ord(mark)};" for mark in "${}`\\"})  # Gradio's HTML is a template

CSS = """
.answer { white-space: pre-wrap; overflow-wrap: anywhere; font-family: var(--font-mono); font-size: 13px;
  min-height: 9em; padding: 10px; border: 1px solid var(--border-color-primary); border-radius: 8px; }
.answer-panel h3 { margin: 0 0 6px; }
.answer-panel h3 small { font-weight: normal; margin-left: 8px; white-space: nowrap; }
.drafted { background: #b9f0c6; color: #06280f !important; border-bottom: 2px solid #1a7f37; }
.figures { display: flex; flex-wrap: wrap; gap: 8px 32px; } .figures b { font-size: 22px; display: block; }
.lossy { background: #ffe1b3; color: #4d2d00 !important; padding: 6px 10px; border-radius: 8px; }
.lossy b { color: inherit !important; }
.tree { overflow: auto; max-height: 520px; }
.tree svg { max-width: none; }
.tree text { font: 12px var(--font-mono); text-anchor: middle; dominant-baseline: central; fill: #111; }
.tree rect { fill: #f1f1f1; stroke: #999; } .tree path { fill: none; stroke: #999; }
.tree .accepted rect { fill: #b9f0c6; stroke: #1a7f37; stroke-width: 2; }
.tree .accepted path { stroke: #1a7f37; stroke-width: 2.5; }
.tree .root rect { fill: #fff; stroke: #111; }
.tree .own rect { fill: #d6e7ff; stroke: #0b57d0; } .tree .own path { stroke: #0b57d0; stroke-dasharray: 4 3; }
"""
LOSSY = '<p class="lossy"><b>Lossy:</b> this method changes the text, and can make answers worse.</p>'


def escaped(text: str) -> str:
    return html.escape(text).translate(_TEMPLATE_MARKS)


def about(text: str, lossy: bool) -> str:
    return f"<p>{escaped(text)}</p>{LOSSY * lossy}"


def panel(title: str, note: str = "", pieces: Iterable[tuple[str, bool]] = ()) -> str:
    spans = "".join(f'<span class="{"drafted" * drafted}">{escaped(text)}</span>' for text, drafted in pieces)
    return f'<div class="answer-panel"><h3>{title}<small>{note}</small></h3><div class="answer">{spans}</div></div>'


def figures(speedup: float | None, speculation: Any, equal: bool) -> str:
    shown = {
        "speed-up, after the first token": "-" if speedup is None else f"{speedup:.2f}×",
        "tokens per pass": f"{speculation.tokens_per_pass:.2f}",
        "drafts accepted": f"{speculation.accepted} of {speculation.drafted}",
        "the two texts": "Equal" if equal else "Different",
    }
    cells = "".join(f"<div><b>{value}</b>{name}</div>" for name, value in shown.items())
    return f'<div class="figures">{cells}</div>{LOSSY * (not speculation.lossless)}'


def tree(labels: Sequence[str], parents: Sequence[int], path: Sequence[int], own: str) -> str:
    """An SVG of the draft tree, from left to right. The model's `own` token follows the accepted `path`."""
    labels, parents = [*labels, own], [*parents, path[-1]]
    places = _places(parents, leading={*path, len(parents) - 1})
    kinds = {**dict.fromkeys(path, "accepted"), 0: "root", len(parents) - 1: "own"}
    parts = []
    for node in sorted(places, key=kinds.__contains__):  # the path is drawn on top
        (x, y), edge = places[node], ""
        if node:
            left, top = places[parents[node]]
            left, middle = left + BOX_WIDTH, BOX_HEIGHT // 2
            edge = f'<path d="M{left} {top + middle}H{(left + x) // 2}V{y + middle}H{x}"/>'
        parts.append(
            f'<g class="{kinds.get(node, "rejected")}">{edge}'
            f'<rect x="{x}" y="{y}" width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="6"/>'
            f'<text x="{x + BOX_WIDTH // 2}" y="{y + BOX_HEIGHT // 2}">{escaped(_visible(labels[node]))}</text></g>'
        )
    width, height = (max(place[axis] for place in places.values()) + size for axis, size in enumerate((COLUMN, ROW)))
    description = f"A tree of {len(parents) - 2} drafts, of which {len(path) - 1} were accepted"
    svg = f'<svg role="img" aria-label="{description}" width="{width}" height="{height}">{"".join(parts)}</svg>'
    return f'<div class="tree">{svg}</div>'


def _places(parents: Sequence[int], leading: set[int]) -> dict[int, tuple[int, int]]:
    """Each node's coordinates. A node is on the same row as its first child, and `leading` nodes come first."""
    places: dict[int, tuple[int, int]] = {}

    def place(node: int, depth: int, row: int) -> int:
        places[node] = (2 + depth * COLUMN, 2 + row * ROW)
        children = [child for child, parent in enumerate(parents) if parent == node]
        for child in sorted(children, key=lambda child: child not in leading):
            row = place(child, depth + 1, row)
        return row + (not children)

    place(0, 0, 0)
    return places


def _visible(label: str) -> str:
    label = label.replace(" ", "·").replace("\n", "↵").replace("\t", "→")
    return label if len(label) <= LABEL_LENGTH else f"{label[: LABEL_LENGTH - 1]}…"
