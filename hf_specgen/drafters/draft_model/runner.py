"""Runs the draft model on trees, for the sequences that share one of its batches."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from ...core.tree import MAX_NODES, TokenPath, Tree
from ...hf.config import position_limit
from ...runner import Batch
from ...runner.batch import Nodes
from .vocabulary import Vocabulary

BACKLOG = 8  # unread tokens that a round's first pass takes along
REPLAY_BACKLOG = 16  # the same inside a CUDA graph, which reads all accepted drafts again


@dataclass(eq=False)
class DraftRow:
    """One text, as far as the draft model has read it."""

    key: int  # in the draft model's batch
    tokens: list[int]  # the target's; its draft state adds to them
    known: int  # how many of them are in the KV cache or in `unread`
    unread: list[int]  # the draft model's tokens after its KV cache
    scratch: Tree | None = None  # what has run in this round: the unread tokens, and then the drafts
    ends: dict[TokenPath, int] = field(default_factory=dict)  # the node of `scratch` at which each path ends


class DraftRunner:
    """A flat batch holds any number of rows, and another kind holds one."""

    def __init__(self, batch: Batch, vocabulary: Vocabulary, closes: bool = True) -> None:
        """`closes` says whether the batch is closed when its last row goes."""
        self.batch, self._vocabulary, self._closes = batch, vocabulary, closes
        self._rows: list[DraftRow] = []
        self._limit = position_limit(batch.model)

    def add(self, key: int, tokens: list[int], unread: list[int], known: int) -> DraftRow:
        """The batch has the draft model's tokens for the first `known` of `tokens`, except those that are `unread`."""
        self._rows.append(DraftRow(key, tokens, known, unread))
        return self._rows[-1]

    def remove(self, row: DraftRow) -> None:
        self._rows.remove(row)
        self.batch.remove([row.key])
        if self._closes and not self._rows:
            self.batch.close()

    def is_full(self, row: DraftRow) -> bool:
        return self.batch.length(row.key) + len(row.unread) + min(32, self._limit // 4) >= self._limit

    def has_room(self, row: DraftRow) -> bool:
        """For the largest tree, after all of its tokens."""
        return len(row.tokens) + min(MAX_NODES, self._limit // 4) < self._limit

    def commit(self) -> None:
        """Keep the drafts that the target accepted, and note its further tokens as unread."""
        paths = {}
        for row in self._rows:
            row.unread += self._vocabulary.spelled(row.tokens[row.known :])
            row.known = len(row.tokens)
            if row.scratch is not None:  # the newest token stays unread, because its logits are needed
                paths[row.key] = row.scratch.follow(row.unread[1:-1]) if len(row.unread) > 1 else []
                row.scratch, row.unread = None, row.unread[len(paths[row.key]) :]
        if paths:
            self.batch.commit(paths)

    def read_backlog(self) -> None:
        most = REPLAY_BACKLOG if self.batch.replays else BACKLOG
        behind = [row for row in self._rows if len(row.unread) > most or self.batch.unread(row.key)]
        self.batch.append({row.key: row.unread[:-1] for row in behind})
        for row in behind:
            del row.unread[:-1]

    def next_logits(self, paths: Mapping[DraftRow, list[TokenPath]]) -> dict[DraftRow, tuple[Tensor, Tensor | None]]:
        """The logits over the draft model's vocabulary after each path, and the input of its output head."""
        work = {row: nodes for row, own in paths.items() if (nodes := self._extend(row, own)) is not None}
        if not work:
            return {}
        output, found = self.batch.run({row.key: nodes for row, nodes in work.items()}), {}
        for row, nodes in work.items():
            places = [output.rows[row.key].stop - len(nodes.tree) + row.ends[path] for path in paths[row]]
            found[row] = (output.logits[places], None if output.last_states is None else output.last_states[places])
        return found

    def _extend(self, row: DraftRow, paths: list[TokenPath]) -> Nodes | None:
        """Add the paths to the row's scratch tree, unless they would pass the draft model's last position."""
        start = 0 if row.scratch is None else len(row.scratch)
        if row.scratch is None:
            row.scratch, row.ends = Tree.chain(row.unread), {(): len(row.unread) - 1}
        scratch, root = row.scratch, row.ends[()]
        for path in filter(None, paths):
            node = row.ends[path[:-1]]
            *pieces, last = self._vocabulary.to_draft(path[-1])
            for piece in pieces:
                known = scratch.child(node, piece)
                node = scratch.add(node, piece) if known is None else known
            row.ends[path] = scratch.add(node, last)  # always a new node, since its logits are needed
        if len(scratch) > root + 1 and self.batch.length(row.key) + len(scratch) > self._limit:
            row.scratch = scratch.first(start) if start else None
            return None
        return Nodes(scratch, range(start, len(scratch)), len(scratch) - max(start, root))
