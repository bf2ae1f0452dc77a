"""Trees on ordinary attention: a mask that shows each node its ancestors, and positions by depth."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.tree import Tree
from ..hf import generate_call
from ..hf.config import attention_backend, attention_windows
from ..hf.placement import input_device
from ..utils.machine import send
from .batch import Batch, Scores
from .padded_cache import Cursor, PaddedLayer

FILL_STEP = 64


class Pass(NamedTuple):
    """The model's inputs, on the host. Each array starts with [rows, nodes]."""

    tokens: NDArray[np.int64]
    columns: NDArray[np.int64]  # of the cache
    positions: NDArray[np.int64]
    visible: dict[str, NDArray[np.bool_]]  # for each kind of layer, the latest columns
    logits: int  # how many of the last nodes need them


class PaddedBatch(Batch):
    branches = True
    rows_can_part = True
    layer_kind = PaddedLayer
    layers: Sequence[PaddedLayer] = ()

    def _start(self, outputs: Any) -> None:
        kwargs, original = self.call.model_kwargs, self.call.cache
        self.context = self._prefilled = int(original.get_seq_length())
        batch = len(self.call.input_ids)
        self.cursor = Cursor([self.context] * batch, batch)
        self._rows = list(range(batch))  # the batch's rows, in the order of the buffers
        self._device = input_device(self.model)

        layer_windows = attention_windows(self.model)
        self._windows = dict(layer_windows)
        self._cache = copy.copy(original)
        self._cache.layers = [
            self.layer_kind(layer, self.cursor, window) if layer.is_initialized and layer.keys is not None else layer
            for layer, (_, window) in zip(original.layers, layer_windows, strict=False)
        ]
        self.layers = [layer for layer in self._cache.layers if isinstance(layer, PaddedLayer)]

        mask = self.call.attention_mask
        self._unmasked = None if mask is None else mask.bool().cpu().numpy()  # [batch, prefilled]
        last = kwargs["position_ids"][..., -1:]
        # A token's position is its column plus this. It has leading axes in some image-text models.
        self.position_shift = (last.expand(*last.shape[:-2], batch, 1) + 1 - self.context).to(self._device)
        self._inputs = {
            name: value
            for name, value in kwargs.items()
            if value is not None and name not in generate_call.PREFILL_ONLY_INPUTS
        }
        self._additive = attention_backend(self.model) == "eager"

    def score(self, trees: Sequence[Tree], start: int = 0, last_only: bool = False) -> Scores:
        wanted = 1 if last_only else max(map(len, trees)) - start
        self.layer_passes += self.depth
        with self._running():
            return Scores.of(self.model(**self._inputs_for(trees, start, wanted)), wanted)

    def _inputs_for(self, trees: Sequence[Tree], start: int, wanted: int) -> dict[str, Any]:
        """Also points the cache at the columns that these nodes will take."""
        cursor = self.cursor
        width = cursor.pending = max(len(tree) for tree in trees)
        # Rows with smaller trees are filled up with further roots.
        tokens = [(tree.tokens + tree.tokens[:1] * (width - len(tree)))[start:] for tree in trees]
        depths = np.array([tree.depths + [0] * (width - len(tree)) for tree in trees])
        ends = np.array(cursor.ends[: cursor.active])[:, None]
        visible = {kind: self._visible(trees, depths, window)[:, start:] for kind, window in self._windows.items()}
        columns = ends + np.arange(start, width)
        plan = self._place(Pass(np.array(tokens), columns, ends + depths[:, start:], visible, wanted))

        masks = {kind: self._mask(one) for kind, one in plan.visible.items()}
        shift = self.position_shift
        if len(self._rows) > 1:
            shift = shift[..., send(self._rows[: cursor.active], self._device), :]
        inputs = {
            **self._inputs,
            "input_ids": send(plan.tokens, self._device),
            "attention_mask": masks if len(masks) > 1 else next(iter(masks.values())),
            "position_ids": send(plan.positions, self._device) + shift,
            self.call.cache_name: self._cache,
            "return_dict": True,
        }
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = plan.logits
        return inputs

    def _place(self, plan: Pass) -> Pass:
        cursor = self.cursor
        cursor.index = None
        if cursor.shortest != cursor.longest:
            cursor.index = (send(np.arange(cursor.active)[:, None], self._device), send(plan.columns, self._device))
        return plan

    def _visible(self, trees: Sequence[Tree], depths: Any, window: int | None) -> NDArray[np.bool_]:
        """[rows, nodes, columns]: it grows with the context, never with its square."""
        cursor, width = self.cursor, depths.shape[1]
        first = cursor.first_visible(window)
        visible = np.zeros((len(trees), width, cursor.longest + width - first), dtype=bool)
        for slot, tree in enumerate(trees):
            end = cursor.ends[slot] - first
            row, among_nodes = visible[slot], np.eye(width, dtype=bool)
            for node in range(1, len(tree)):
                among_nodes[node] |= among_nodes[tree.parents[node]]
            row[:, :end] = True
            if self._unmasked is not None:
                prompt = self._unmasked[self._rows[slot], first : self._prefilled]
                row[:, : len(prompt)] = prompt
            row[:, end : end + width] = among_nodes
            if window is not None:
                places = np.concatenate([np.arange(-end, 0), depths[slot]])
                row[:, : end + width] &= depths[slot][:, None] - places < window
        return visible

    def _mask(self, visible: NDArray[np.bool_]) -> Tensor:
        mask, cursor = send(visible[:, None], self._device), self.cursor
        if self._additive:
            dtype = self.model.dtype
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
        if self._operators is not None:
            first = cursor.longest + cursor.pending - visible.shape[2]
            self._operators.describe(mask, visible, [end - first for end in cursor.ends[: cursor.active]])
        return mask

    def _keep(self, paths: Sequence[Sequence[int]]) -> None:
        cursor = self.cursor
        if not cursor.pending:
            return
        moves = [
            (slot, cursor.ends[slot] + node, cursor.ends[slot] + depth)
            for slot, path in enumerate(paths)
            for depth, node in enumerate(path)
            if node != depth
        ]
        self._move(self.layers, moves)
        for slot, path in enumerate(paths):
            cursor.ends[slot] += len(path)
        cursor.pending = 0
        self.context = cursor.longest

    def _move(self, layers: Sequence[PaddedLayer], moves: list[tuple[int, int, int]]) -> None:
        """Each move is a row, the column to copy, and its new place."""
        if moves:
            rows, sources, places = send(np.array(moves).T, self._device)
            for layer in layers:
                layer.move(rows, sources, places)

    def select(self, rows: Sequence[int]) -> None:
        order = [self._rows.index(row) for row in rows]
        if self.call.cache_escapes:
            order += [slot for slot in range(len(self._rows)) if slot not in order]
        if order != list(range(len(self._rows))):
            for layer in self.layers:
                layer.reorder_rows(order)
        if len(order) == 1 < len(self._rows):
            self.position_shift = self.position_shift[..., list(rows), :]
        self._rows = [self._rows[slot] for slot in order]
        self.cursor.ends = [self.cursor.ends[slot] for slot in order]
        self.cursor.active = len(rows)
        self.context = self.cursor.longest

    def close(self, sequences: Tensor | None) -> Any:
        if not self.layers or not self.call.cache_escapes:
            return self.call.cache
        try:
            if sequences is not None:
                self._fill(sequences[:, self.call.input_ids.shape[1] : -1].tolist())
        finally:
            self.select(sorted(self._rows))
            for layer in self.layers:
                layer.hand_back(self.cursor.shortest)
        return self.call.cache

    def _fill(self, new_tokens: list[list[int]]) -> None:
        """Plain decoding feeds padding to rows that have ended. Here that is made up for in bulk."""
        while True:
            done = {row: end - self._prefilled for row, end in zip(self._rows, self.cursor.ends, strict=True)}
            missing = {
                row: new_tokens[row][count:][:FILL_STEP] for row, count in done.items() if count < len(new_tokens[row])
            }
            if not missing:
                return
            self.select(list(missing))
            chains = [Tree.chain(tokens[: self.room]) for tokens in missing.values()]
            self.score(chains, last_only=True)
            self.keep([range(len(chain)) for chain in chains])
