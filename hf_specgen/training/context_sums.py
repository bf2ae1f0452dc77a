"""The sums of the model's predictions after each n-gram, in bounded memory however long the text."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.top_k import TOP
from .shards import Shard, joined

MOST_CONTEXTS = 600_000  # beyond this, the rarest are forgotten
KEPT_TOKENS = 2 * TOP
MERGED_TOGETHER = 16_384  # observations
_MIXER = 0x5851F42D4C957F2D  # an odd number, for hashing


class Sums(NamedTuple):
    """One row for each n-gram."""

    keys: Tensor
    contexts: Tensor  # padded on the left with -1
    counts: Tensor
    tokens: Tensor
    sums: Tensor  # of the tokens' probabilities, and 0 for padding

    def rows(self, chosen: Tensor) -> "Sums":
        return Sums(*(one[chosen] for one in self))

    def followed_by(self, other: "Sums") -> "Sums":
        return Sums(*map(torch.cat, zip(self, other, strict=True)))


class ContextSums:
    def __init__(self) -> None:
        self._table: Sums | None = None
        self._waiting: list[Shard] = []
        self.observations = 0

    def add(self, seen: Shard) -> None:
        self._waiting.append({name: seen[name] for name in ("contexts", "tokens", "probabilities")})
        self.observations += len(seen["contexts"])
        if sum(len(one["contexts"]) for one in self._waiting) >= MERGED_TOGETHER:
            self._merge()

    def result(self) -> Sums:
        """The commonest n-grams come first, and of equally common ones the shortest."""
        if self._waiting:
            self._merge()
        assert self._table is not None
        return self._table.rows(_by_importance(self._table))

    def _merge(self) -> None:
        new, table, self._waiting = _rows_of(joined(self._waiting)), self._table, []
        if table is None:
            self._table = _summed(new)
            return
        is_touched = torch.isin(table.keys, new.keys)
        table = _summed(new.followed_by(table.rows(is_touched))).followed_by(table.rows(~is_touched))
        self._table = table if len(table.keys) <= MOST_CONTEXTS else table.rows(_by_importance(table)[:MOST_CONTEXTS])


def _by_importance(table: Sums) -> Tensor:
    lengths = (table.contexts >= 0).sum(dim=1)
    return (lengths - table.counts.long() * (table.contexts.shape[1] + 1)).argsort(stable=True)


def _rows_of(seen: Shard) -> Sums:
    """One row for each observation and each length of its context."""
    contexts, longest = seen["contexts"], seen["contexts"].shape[1]
    padding = (0, KEPT_TOKENS - seen["tokens"].shape[1])
    tokens, sums = (torch.nn.functional.pad(seen[name], padding) for name in ("tokens", "probabilities"))
    keys, parts = torch.zeros(len(contexts), dtype=torch.long), []
    for first in reversed(range(longest)):
        keys = (keys + contexts[:, first] + 1) * _MIXER
        own = contexts.masked_fill(torch.arange(longest) < first, -1).int()
        parts.append(Sums(keys, own, torch.ones_like(own[:, 0]), tokens.int(), sums).rows(contexts[:, first] >= 0))
    return Sums(*map(torch.cat, zip(*parts, strict=True)))


def _summed(rows: Sums) -> Sums:
    """Merges the rows of each n-gram, and keeps the tokens with the largest sums."""
    keys, groups = rows.keys.unique(return_inverse=True)
    contexts = rows.contexts.new_empty((len(keys), rows.contexts.shape[1])).index_copy_(0, groups, rows.contexts)
    counts = rows.counts.new_zeros(len(keys)).index_add_(0, groups, rows.counts)
    is_real = rows.sums > 0
    pairs, places = ((groups[:, None] << 32) + rows.tokens)[is_real].unique(return_inverse=True)
    totals, order = torch.zeros(len(pairs)).index_add_(0, places, rows.sums[is_real]).sort(descending=True, stable=True)
    owners, by_owner = (pairs[order] >> 32).sort(stable=True)
    ranks = torch.arange(len(owners)) - torch.searchsorted(owners, owners)
    is_kept = ranks < KEPT_TOKENS
    kept, at = by_owner[is_kept], (owners[is_kept], ranks[is_kept])
    tokens, sums = rows.tokens.new_zeros((len(keys), KEPT_TOKENS)), torch.zeros(len(keys), KEPT_TOKENS)
    tokens[at], sums[at] = (pairs[order][kept] & 0xFFFFFFFF).int(), totals[kept]
    return Sums(keys, contexts, counts, tokens, sums)
