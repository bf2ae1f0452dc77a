"""Draws the draft trees. The page gets those of all rounds at once, and rounds.js shows one of them."""

from collections.abc import Sequence

from markup import escaped
from results import Round
from rich.cells import cell_len

ROW, BOX_HEIGHT, GAP = 30, 24, 24
CELL, PADDING = 7.5, 16  # in pixels: the width of a narrow character, and the room around a label


def round_viewer(rounds: Sequence[Round]) -> str:
    """It opens at the round that accepted the most drafts."""
    best = max(range(len(rounds)), key=lambda index: rounds[index].accepted)
    figures = "".join(
        f'<figure class="{"shown" * (index == best)}">'
        f"<figcaption>Round {index + 1} of {len(rounds)}: {_summary(one)}</figcaption>"
        f'<div class="tree" tabindex="0">{tree(one)}</div></figure>'
        for index, one in enumerate(rounds)
    )
    return (
        '<div class="round-controls"><button data-step="-1" aria-label="Previous round">←</button>'
        f'<input type="range" aria-label="Round" min="1" max="{len(rounds)}" value="{best + 1}"/>'
        '<button data-step="1" aria-label="Next round">→</button></div>'
        f'<div aria-live="polite">{figures}</div>'
    )


def tree(one: Round) -> str:
    """An SVG of the tree, from left to right."""
    own = len(one.parents) - 1
    kinds = {**dict.fromkeys(one.path, "accepted"), 0: "root", own: "own"}
    cells = _cells(one.parents, leading=set(kinds))
    widths = [0] * (1 + max(column for column, _ in cells.values()))
    for node, (column, _) in cells.items():
        widths[column] = max(widths[column], PADDING + round(CELL * max(cell_len(one.labels[node]), 3)))
    lefts = [2 + sum(widths[:column]) + GAP * column for column in range(len(widths))]
    parts = []
    for node in sorted(cells, key=kinds.__contains__):  # the path is drawn on top
        column, row = cells[node]
        x, middle, width, edge = lefts[column], _middle(row), widths[column], ""
        if node:
            edge = f'<path d="M{x - GAP} {_middle(cells[one.parents[node]][1])}h{GAP // 2}V{middle}H{x}"/>'
        parts.append(
            f'<g class="{kinds.get(node, "rejected")}">{edge}'
            f'<rect x="{x}" y="{middle - BOX_HEIGHT // 2}" width="{width}" height="{BOX_HEIGHT}" rx="6"/>'
            f'<text x="{x + width // 2}" y="{middle}">{escaped(one.labels[node])}</text></g>'
        )
    size = f'width="{lefts[-1] + widths[-1] + 2}" height="{ROW * (1 + max(row for _, row in cells.values()))}"'
    written = escaped(" ".join(one.labels[node] for node in [*one.path[1:], own]))
    return f'<svg role="img" aria-label="The draft tree. This round wrote: {written}" {size}>{"".join(parts)}</svg>'


def _summary(one: Round) -> str:
    return f"{one.accepted} of {one.drafted} drafts accepted" if one.drafted else "no drafts"


def _middle(row: int) -> int:
    return row * ROW + ROW // 2


def _cells(parents: Sequence[int], leading: set[int]) -> dict[int, tuple[int, int]]:
    """Each node's column and row. A node is on the same row as its first child, and `leading` nodes come first."""
    cells: dict[int, tuple[int, int]] = {}

    def place(node: int, column: int, row: int) -> int:
        cells[node] = (column, row)
        children = [child for child, parent in enumerate(parents) if parent == node]
        for child in sorted(children, key=lambda child: child not in leading):
            row = place(child, column + 1, row)
        return row + (not children)

    place(0, 0, 0)
    return cells
