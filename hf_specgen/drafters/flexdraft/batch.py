"""Flat passes that verify trees, and carry a group of mask rows for each of their nodes."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor

from ...core.protocols import ScoredTree
from ...core.tree import Tree
from ...networks.target_attention import Context
from ...runner.flat_attention import FlatAttention
from ...runner.flat_batch import FlatBatch
from ...runner.flat_pass import Segment, ancestor_bits
from ...utils.machine import send, wait_for
from .mask_layers import Groups, MaskLayers, upper_layers


class MaskBatch(FlatBatch):
    def __init__(self, *arguments: Any, first_layer: int) -> None:
        super().__init__(*arguments)
        self._first, self._layers = first_layer, MaskLayers(upper_layers(self.model, first_layer))
        self._layers.on_enter = self._layers.on_leave = self._note_time
        # Given a pass's trees, it returns the network and the sequences that are to get mask rows.
        self.choose: Callable[[Mapping[int, Tree]], tuple[Any, Collection[int]]] = lambda _: (None, ())
        self.is_timed = False
        self.groups: dict[int, Tensor] = {}  # of the latest pass, by key: [nodes, drafts, width]
        self.seconds = self.added_seconds = 0.0  # of that pass, and what its mask rows added
        self._chosen: tuple[Any, Collection[int]] = None, ()
        self._carried: list[tuple[Segment, int]] = []  # each with the row of its first node
        self._times: list[float] = []

    def _score(self, trees: Mapping[int, Tree], chunks: Mapping[int, int]) -> dict[int, ScoredTree]:
        self._chosen, self.groups, start = self.choose(trees), {}, perf_counter()
        try:
            scored = super()._score(trees, chunks)
        finally:
            self._chosen = None, ()
        self.seconds = perf_counter() - start
        return scored

    def prepare(self, segments: list[Segment]) -> tuple[dict[str, Any], FlatAttention]:
        ends = np.cumsum([len(segment.tokens) for segment in segments]).tolist()
        self._carried = [
            (segment, end - segment.logits)
            for segment, end in zip(segments, ends, strict=True)
            if segment.logits and segment.key in self._chosen[1]
        ]
        return super().prepare(segments)

    def _forward(self, inputs: dict[str, Any]) -> Any:
        if not self._carried:
            return super()._forward(inputs)
        network, numbers = self._chosen[0], []
        for segment, row in self._carried:
            first = int(np.max(self.position(segment.key))) + 1
            numbers += [(row + node, first + depth) for node, depth in enumerate(segment.depths[-segment.logits :])]
        rows, positions = send(numbers, network.like.device).T
        contexts = [self._context(segment, rows.device) for segment, _ in self._carried]
        self._times = []
        self._note_time()
        groups = Groups(network, contexts, positions, lambda real: network.masks(real[rows.to(real.device)]))
        with self._layers.carrying(groups):
            outputs = super()._forward(inputs)
        parts = self._layers.output.split([context.blocks for context in contexts])
        self.groups = {segment.key: own for (segment, _), own in zip(self._carried, parts, strict=True)}
        if self.is_timed:  # the lower layers show what the upper ones would have taken without mask rows
            lower, upper = np.diff(self._times)
            self.added_seconds = upper - lower * (self.layer_count - self._first) / max(self._first, 1)
        return outputs

    def _context(self, segment: Segment, device: Any) -> Context:
        """A group sees the text, and its node with the node's ancestors."""
        held = partial(self._held, segment.key, segment.start + len(segment.tokens))
        if segment.tree is None or len(segment.tree) == 1:
            return Context(1, held)
        nodes = range(len(segment.tree))
        sees = [[bool(bits >> node & 1) for node in nodes] for bits in ancestor_bits(segment.tree, None)]
        return Context(len(nodes), held, send(sees, device))

    def _held(self, key: int, end: int, layer: int) -> list[Tensor]:
        pool = next(pool for pool in self.pools if layer in pool.by_layer)
        slots = slice(pool.oldest_slot(key, self.length(key)), pool.regions[key].origin + end)
        return [states[0, :, slots] for states in pool.by_layer[layer]]

    def _note_time(self) -> None:
        if self.is_timed:
            wait_for(self.device)
            self._times.append(perf_counter())
