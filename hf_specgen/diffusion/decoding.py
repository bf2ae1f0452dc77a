"""PSD's loop: reveal, draft, score all drafts in one pass, and go on from the deepest that holds."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..core.stats import Totals
from .canvas import Canvas
from .depth import DepthChooser
from .graph import Node, accept_exactly, accept_hierarchically, draft_graph
from .model import DiffusionModel
from .passes import Query
from .policies import Guess, Policy
from .prefix_cache import PrefixCache


@dataclass
class DiffusionSpeculation(Totals):
    """The `.speculation` of `generate_diffusion`. `drafted` counts nodes, and `accepted` the tokens that they gave."""

    approximate: bool = False  # whether the text can differ from that of the policy alone
    row_passes: int = 0
    depths: list[int] = field(default_factory=list, repr=False)  # one for each round

    @property
    def tokens_per_row_pass(self) -> float:
        """What one row gains from one pass, however large the batch."""
        return self.tokens / self.row_passes if self.row_passes else 0.0


@dataclass
class Row:
    prompt: list[int]
    canvas: Canvas
    guesses: list[Guess] = field(default_factory=list)  # those of the last pass that are not revealed yet
    cache: PrefixCache | None = None


@dataclass
class Decoder:
    model: DiffusionModel
    policy: Policy
    depth: int | DepthChooser
    exact: bool
    shift: int  # 1 if a position's logits stand at the position before it, as in Dream
    caches_prefix: bool

    def __post_init__(self) -> None:
        approximate = self.caches_prefix or not (self.exact or self.depth == 0)
        self.stats = DiffusionSpeculation(lossless=not approximate, approximate=approximate)
        self._accept = accept_exactly if self.exact else accept_hierarchically

    def rounds(self, rows: list[Row]) -> Iterator[None]:
        """Fills in the rows, and pauses after each round."""
        while rows := [row for row in rows if not row.canvas.is_finished]:
            for row in rows if self.caches_prefix else ():
                self._renew_cache(row)
            depth = self._choose_depth(rows)
            graphs = [draft_graph(row.canvas, row.guesses, depth, self.caches_prefix) for row in rows]
            for row, nodes, guesses in zip(rows, graphs, self._score(rows, graphs), strict=True):
                self._advance(row, nodes, guesses)
            yield

    def _renew_cache(self, row: Row) -> None:
        length = len(row.prompt) + row.canvas.block_start - self.shift
        if row.cache is None or row.cache.length != length:
            row.cache = PrefixCache(length)

    def _choose_depth(self, rows: list[Row]) -> int:
        depth = self.depth
        if isinstance(depth, DepthChooser):
            widths = (
                len(row.prompt) + len(row.canvas.tokens) - (row.cache.skipped if row.cache else 0) for row in rows
            )
            depth = depth.choose([(width, len(row.guesses)) for width, row in zip(widths, rows, strict=True)])
        self.stats.depths.append(depth)
        return depth

    def _score(self, rows: list[Row], graphs: list[list[Node]]) -> list[list[list[Guess]]]:
        """The guesses for each node of each row. Rows with caches have prefixes of their own, so they run apart."""
        pairs = [[(row, node.canvas) for node in nodes] for row, nodes in zip(rows, graphs, strict=True)]
        groups = pairs if self.caches_prefix else [[pair for own in pairs for pair in own]]
        found = (guesses for group in groups for guesses in self._guess(group))
        return [[next(found) for _ in nodes] for nodes in graphs]

    def _guess(self, pairs: list[tuple[Row, Canvas]]) -> list[list[Guess]]:
        positions = [canvas.open_positions for _, canvas in pairs]
        queries = [
            Query([*row.prompt, *canvas.tokens], [len(row.prompt) + position - self.shift for position in own])
            for (row, canvas), own in zip(pairs, positions, strict=True)
        ]
        first = pairs[0][0]
        found, passes = self.model.predict(queries, first.canvas.mask, first.cache)
        self.stats.passes += passes
        return [
            [Guess(position, *best) for position, best in zip(own, bests, strict=True)]
            for own, bests in zip(positions, found, strict=True)
        ]

    def _advance(self, row: Row, nodes: list[Node], guesses: list[list[Guess]]) -> None:
        """The accepted node's own pass gives the next step, and the guesses for the next drafts."""
        steps, rests = zip(*map(self.policy.split, guesses), strict=True)
        if isinstance(self.depth, DepthChooser):
            trial = draft_graph(row.canvas, row.guesses, len(steps[0]), self.caches_prefix)
            self.depth.observe(len(steps[0]), self._accept(trial, steps[:1]) > 0 if len(trial) > 1 else None)
        best, before = self._accept(nodes, steps), len(row.canvas.text)
        row.canvas, row.guesses = nodes[best].canvas.revealing(steps[best]), rests[best]
        self.stats.tokens += len(row.canvas.text) - before
        self.stats.drafted += len(nodes) - 1
        self.stats.accepted += len(nodes[best].drafts)
        self.stats.row_passes += 1
