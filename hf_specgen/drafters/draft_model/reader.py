"""The draft model's own session, for the rows of a batch that can share one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...core.tree import TokenPath, Tree
from ...hf.config import position_limit
from ...runner.batch import Batch
from ..base import Reading
from .vocabulary import Vocabulary

BACKLOG = 8  # unread tokens that a draft's first pass takes along
CATCH_UP_STEP = 128
FILLER = -1  # stands in a scratch tree for the nodes with which the session filled a row up


@dataclass(eq=False)
class Row:
    """One text, as far as the draft model has read it."""

    tokens: list[int]  # the target's; its draft state adds to them
    known: int = 0  # how many of them are in the cache or in `unread`
    unread: list[int] = field(default_factory=list)  # the draft model's tokens after its cache
    scratch: Tree = field(default_factory=lambda: Tree.root(FILLER))  # the unread tokens, then this round's nodes
    places: dict[TokenPath, int] = field(default_factory=dict)  # where each path ends in the scratch tree


class Reader:
    def __init__(self, session: Batch, rows: Sequence[Row], vocabulary: Vocabulary) -> None:
        self.session, self.rows, self._vocabulary = session, list(rows), vocabulary
        self._numbers = {row: number for number, row in enumerate(rows)}
        self._limit = position_limit(session.model)
        self._scored = 0  # nodes in each row since the last `keep`

    @property
    def is_full(self) -> bool:
        unread = max(len(row.unread) for row in self.rows)
        return self.session.context + unread + min(32, self._limit // 4) >= self._limit

    def settle(self, rows: Sequence[Row]) -> None:
        """Keep what the last draft got right, and go on with only these rows."""
        for row in self.rows:
            row.unread += self._vocabulary.spelled(row.tokens[row.known :])
            row.known = len(row.tokens)
        if self._scored:  # the newest token stays unread: its logits are needed
            self._keep([row.scratch.follow(row.unread[1:-1]) if len(row.unread) > 1 else [] for row in self.rows])
        if len(rows) < len(self.rows):
            self.rows = list(rows)
            self.session.select([self._numbers[row] for row in rows])

    def read_backlog(self) -> None:
        while any(len(row.unread) > BACKLOG for row in self.rows):
            counts = [min(CATCH_UP_STEP, len(row.unread) - 1) for row in self.rows]
            chunks = [Tree.chain(row.unread[: count or 1]) for row, count in zip(self.rows, counts, strict=True)]
            self.session.score(chunks, last_only=True)
            self._keep([range(count) for count in counts])

    def read(self, paths: Sequence[list[TokenPath]]) -> list[Reading | None]:
        """Over the draft model's vocabulary. A round begins with the empty path."""
        start = self._scored
        for row, own in zip(self.rows, paths, strict=True):
            self._place(row, own)
        sizes = [len(row.scratch) for row in self.rows]
        if not any(paths) or self.session.context + max(sizes) > self._limit:
            self._fill_up()
            return [None] * len(paths)
        scratches = [row.scratch for row in self.rows]
        logits = self.session.score(scratches, start, last_only=not start and min(sizes) == max(sizes)).logits
        states = self.session.last_states(logits.shape[1])
        self._scored = max(sizes)
        self._fill_up()
        readings: list[Reading | None] = []
        for slot, (row, own) in enumerate(zip(self.rows, paths, strict=True)):
            nodes = [row.places[path] - self._scored for path in own]
            own_states = None if states is None else states[slot, nodes]
            readings.append(Reading(logits[slot, nodes], own_states) if own else None)
        return readings

    def _place(self, row: Row, paths: list[TokenPath]) -> None:
        if not self._scored:
            row.scratch, row.places = Tree.chain(row.unread), {(): len(row.unread) - 1}
        for path in filter(None, paths):
            node = row.places[path[:-1]]
            *pieces, last = self._vocabulary.to_draft(path[-1])
            for piece in pieces:
                known = row.scratch.child(node, piece)
                node = row.scratch.add(node, piece) if known is None else known
            row.places[path] = row.scratch.add(node, last)  # always new, since its logits are needed

    def _fill_up(self) -> None:
        """Every scratch tree gets as many nodes as were scored."""
        for row in self.rows:
            row.scratch = row.scratch.first(self._scored)
            while len(row.scratch) < self._scored:
                row.scratch.add(0, FILLER)

    def _keep(self, paths: Sequence[Sequence[int]]) -> None:
        self.session.keep(paths)
        self._scored = 0
        for row, path in zip(self.rows, paths, strict=True):
            del row.unread[: len(path)]
