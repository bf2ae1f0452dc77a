"""Lays the tokens of several sequences out in one row, and works out what each of them attends to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.fixed_layout import split_into_words
from ..core.layout import WORD, Layout, Span
from ..core.tree import Tree
from ..utils.machine import send
from .kv_pool import KVPool

LONG_CHUNK = 32  # tokens: on longer chunks of a prompt, the model's own attention is faster than our tree kernels
MASKED_QUERIES = 256  # of a long chunk in one call of the model's attention, which keeps its mask small


class Segment(NamedTuple):
    """One sequence's tokens in a pass: some nodes of a tree, or a chunk of its prompt."""

    key: int
    start: int  # the sequence's committed length
    tokens: list[int]
    nodes: Sequence[int]  # each token is stored at position `start` plus this, until it is committed
    depths: Sequence[int]
    tree: Tree | None  # None for a chunk
    logits: int  # how many of its last tokens need logits

    @classmethod
    def of_chunk(cls, key: int, start: int, tokens: list[int], logits: int) -> "Segment":
        return cls(key, start, tokens, range(len(tokens)), range(len(tokens)), None, logits)

    @classmethod
    def of_nodes(cls, key: int, start: int, tree: Tree, nodes: Sequence[int], logits: int) -> "Segment":
        tokens, depths = ([values[node] for node in nodes] for values in (tree.tokens, tree.depths))
        return cls(key, start, tokens, nodes, depths, tree, logits)

    @property
    def is_long_chunk(self) -> bool:
        return self.tree is None and len(self.tokens) > LONG_CHUNK


class PoolPass(NamedTuple):
    """What the layers of one pool need to know in a pass."""

    slots: Tensor  # where each token's key and value go
    trees: Layout | None  # the first tokens of the pass: all but its long chunks
    chunks: list[tuple[Span, Layout | None]]  # the rest; there is no layout where attention is simply causal


def plan_pass(segments: Sequence[Segment], pool: KVPool) -> PoolPass:
    """`segments` end with the long chunks. The work grows with the number of tokens, and not with their context."""
    window, device = pool.shape.window, pool.shape.device
    words = max((segment.nodes[-1] // WORD + 1 for segment in segments if segment.tree), default=1)
    slots: list[int] = []
    firsts: list[int] = []
    stops: list[int] = []
    bits: list[int] = []
    spans = []
    for segment in segments:
        origin, count = pool.regions[segment.key].origin, len(segment.tokens)
        start, query = origin + segment.start, len(slots)
        slots += [start + node for node in segment.nodes]
        if segment.tree is None:
            stops += slots[query:]
            bits += [1] * count
        else:
            ancestors = ancestor_bits(segment.tree, window)
            stops += [start] * count
            bits += [ancestors[node] for node in segment.nodes]
        if window is None:
            firsts += [origin] * count
        else:
            reach = (max(origin, start + depth - window + 1) for depth in segment.depths)
            firsts += map(min, reach, stops[query:])
        spans.append(Span(query, count, min(firsts[query:]), slots[-1] + 1))

    bounds = np.array([firsts, stops], dtype=np.int32).T
    entries = send(np.concatenate([bounds, split_into_words(bits, words).T.view("<i4")], axis=1), device)
    short = sum(not segment.is_long_chunk for segment in segments)
    trees = Layout(entries[: sum(span.queries for span in spans[:short])], spans[:short]) if short else None
    chunks = [part for span in spans[short:] for part in _chunk_parts(span, entries, firsts)]
    return PoolPass(send(np.array(slots), device), trees, chunks)


def ancestor_bits(tree: Tree, window: int | None) -> list[int]:
    """For each node, an integer with one bit set for itself and for each ancestor within the window."""
    found = [1]
    for node in range(1, len(tree)):
        bits = found[tree.parents[node]] | 1 << node
        is_past_window = window is not None and tree.depths[node] >= window
        found.append(bits & (bits - 1) if is_past_window else bits)  # the lowest bit is the oldest ancestor
    return found


def _chunk_parts(span: Span, entries: Tensor, firsts: list[int]) -> list[tuple[Span, Layout | None]]:
    end = span.first_query + span.queries
    if span.end_slot - firsts[end - 1] == span.end_slot - span.first_slot == span.queries:
        return [(span, None)]
    parts: list[tuple[Span, Layout | None]] = []
    for query in range(span.first_query, end, MASKED_QUERIES):
        count = min(MASKED_QUERIES, end - query)
        part = Span(query, count, firsts[query], span.end_slot - (end - query - count))
        parts.append((part, Layout(entries[query : query + count], [part._replace(first_query=0)])))
    return parts


def placeholder_mask(tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A model builds no mask when it is given one with four dimensions. Our attention does not read this one."""
    return torch.zeros((1, 1, tokens, 1), dtype=dtype, device=device)
