"""Trees on ordinary attention: a mask that shows each node its ancestors, and positions by depth."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tree import Tree
from . import stock
from .capabilities import attention_windows
from .session import Scores, Session
from .tree_cache import Cursor, TreeLayer

FILL_STEP = 64


class TreeSession(Session):
    branches = True
    rows_can_part = True
    _layers: Sequence[TreeLayer] = ()

    def _start(self, outputs: Any) -> None:
        kwargs, original = self.call.model_kwargs, self.call.cache
        self.context = self._prefilled = int(original.get_seq_length())
        batch = len(self.call.input_ids)
        self.cursor = Cursor([self.context] * batch, batch)
        self._rows = list(range(batch))  # the batch's rows, in the order of the buffers
        self._device = self.model.device

        layer_windows = attention_windows(self.model)
        self._windows = dict(layer_windows)
        self._cache = copy.copy(original)
        self._cache.layers = [
            TreeLayer(layer, self.cursor, window) if layer.is_initialized and layer.keys is not None else layer
            for layer, (_, window) in zip(original.layers, layer_windows, strict=False)
        ]
        self._layers = [layer for layer in self._cache.layers if isinstance(layer, TreeLayer)]

        mask = self.call.attention_mask
        self._unmasked = None if mask is None else mask.bool().cpu().numpy()  # [batch, prefilled]
        last = kwargs["position_ids"][..., -1:]
        # A token's position is its column plus this. It has leading axes in some image-text models.
        self.position_shift = (last.expand(*last.shape[:-2], batch, 1) + 1 - self.context).to(self._device)
        self._inputs = {
            name: value for name, value in kwargs.items() if value is not None and name not in stock.PREFILL_ONLY_INPUTS
        }
        self._additive = stock.attention_backend(self.model) == "eager"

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
        cursor.index = None
        if cursor.shortest != cursor.longest:
            cursor.index = (torch.arange(cursor.active)[:, None], torch.from_numpy(ends + np.arange(start, width)))

        masks = {kind: self._mask(trees, depths, start, window) for kind, window in self._windows.items()}
        shift = (
            self.position_shift if len(self._rows) == 1 else self.position_shift[..., self._rows[: cursor.active], :]
        )
        inputs = {
            **self._inputs,
            "input_ids": torch.tensor(tokens, device=self._device),
            "attention_mask": masks if len(masks) > 1 else next(iter(masks.values())),
            "position_ids": torch.from_numpy(ends + depths[:, start:]).to(self._device) + shift,
            "cache": self._cache,
            "return_dict": True,
        }
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = wanted
        return inputs

    def _mask(self, trees: Sequence[Tree], depths: Any, start: int, window: int | None) -> Tensor:
        """[rows, 1, new nodes, visible columns]: it grows with the context, never with its square."""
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
        mask = torch.from_numpy(visible[:, None, start:]).to(self._device)
        if not self._additive:
            return mask
        dtype = self.model.dtype
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)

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
        self._move(self._layers, moves)
        for slot, path in enumerate(paths):
            cursor.ends[slot] += len(path)
        cursor.pending = 0
        self.context = cursor.longest

    def _move(self, layers: Sequence[TreeLayer], moves: list[tuple[int, int, int]]) -> None:
        """Each move is a row, the column to copy, and its new place."""
        if moves:
            rows, sources, places = torch.tensor(moves, device=self._device).unbind(dim=1)
            for layer in layers:
                layer.move(rows, sources, places)

    def select(self, rows: Sequence[int]) -> None:
        order = [self._rows.index(row) for row in rows]
        if self.call.cache_escapes:
            order += [slot for slot in range(len(self._rows)) if slot not in order]
        if order != list(range(len(self._rows))):
            for layer in self._layers:
                layer.reorder_rows(order)
        if len(order) == 1 < len(self._rows):
            self.position_shift = self.position_shift[..., list(rows), :]
        self._rows = [self._rows[slot] for slot in order]
        self.cursor.ends = [self.cursor.ends[slot] for slot in order]
        self.cursor.active = len(rows)
        self.context = self.cursor.longest

    def close(self, sequences: Tensor | None) -> Any:
        if not self._layers or not self.call.cache_escapes:
            return self.call.cache
        try:
            if sequences is not None:
                self._fill(sequences[:, self.call.input_ids.shape[1] : -1].tolist())
        finally:
            self.select(sorted(self._rows))
            for layer in self._layers:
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
