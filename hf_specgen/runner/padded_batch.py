"""Trees in padded passes, under a dense mask. It serves the calls and models that flat passes cannot."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.tree import Tree
from ..hf import generate_call
from ..hf.config import attention_backend, attention_windows
from ..utils.machine import send
from .batch import Nodes, PassOutput, RectangularBatch, logit_columns
from .padded_cache import Cursor, PaddedLayer


class PaddedPass(NamedTuple):
    """The model's inputs, on the host. Each array starts with [rows, nodes]."""

    tokens: NDArray[np.int64]
    columns: NDArray[np.int64]  # of the cache
    positions: NDArray[np.int64]
    visible: dict[str, NDArray[np.bool_]]  # for each kind of layer, the latest columns
    logits: int  # how many of the last nodes need them


class PaddedBatch(RectangularBatch):
    """Every pass takes all the rows that have not been removed."""

    layer_kind = PaddedLayer
    layers: Sequence[PaddedLayer] = ()

    def _take_over(self, outputs: Any) -> None:
        kwargs, original = self.call.model_kwargs, self.call.cache
        self._prefilled = int(original.get_seq_length())
        batch = len(self.call.input_ids)
        self.cursor = Cursor([self._prefilled] * batch, batch)
        self._rows = list(range(batch))  # the batch's rows, in the order of the buffers

        layer_windows = attention_windows(self.model)
        self._windows = dict(layer_windows)
        self._cache = copy.copy(original)
        self._cache.layers = [
            self.layer_kind(layer, self.cursor, window, empty=not self.call.brings_cache)
            if layer.is_initialized and layer.keys is not None
            else layer
            for layer, (_, window) in zip(original.layers, layer_windows, strict=False)
        ]
        self.layers = [layer for layer in self._cache.layers if isinstance(layer, PaddedLayer)]

        mask = self.call.attention_mask
        self._unmasked = None if mask is None else mask.bool().cpu().numpy()  # [batch, prefilled]
        last = kwargs["position_ids"][..., -1:]
        # A token's position is its column plus this. It has leading axes in some image-text models.
        self._position_shift = (last.expand(*last.shape[:-2], batch, 1) + 1 - self._prefilled).to(self.device)
        self._inputs = {
            name: value
            for name, value in kwargs.items()
            if value is not None and name not in generate_call.PREFILL_ONLY_INPUTS
        }
        self._additive = attention_backend(self.model) == "eager"

    @property
    def keys(self) -> Sequence[int]:
        return self._rows[: self.cursor.active]

    def length(self, key: int) -> int:
        return self.cursor.longest

    def keys_values(self, key: int, layer: int) -> list[Tensor]:
        row = self._rows.index(key)
        return self._visible_part(key, layer, self._cache.layers[layer].committed(row), self.cursor.ends[row])

    def shift_positions(self, shift: int) -> None:
        self._position_shift = self._position_shift + shift

    def run(self, work: Mapping[int, Nodes]) -> PassOutput:
        work = {row: work[row] for row in self.keys}
        trees, start, logits = (
            [nodes.tree for nodes in work.values()],
            next(iter(work.values())).new[0],
            logit_columns(work),
        )
        self.layer_passes += self.layer_count
        with self._running():
            return self._rectangular_output(self.model(**self._inputs_for(trees, start, logits)), work, logits)

    def _inputs_for(self, trees: Sequence[Tree], start: int, wanted: int) -> dict[str, Any]:
        """Also points the cache at the columns that these nodes will take."""
        cursor = self.cursor
        width = cursor.pending = max(len(tree) for tree in trees)
        # Rows with smaller trees are padded with copies of their root.
        tokens = [(tree.tokens + tree.tokens[:1] * (width - len(tree)))[start:] for tree in trees]
        depths = np.array([tree.depths + [0] * (width - len(tree)) for tree in trees])
        ends = np.array(cursor.ends[: cursor.active])[:, None]
        visible = {kind: self._visible(trees, depths, window)[:, start:] for kind, window in self._windows.items()}
        columns = ends + np.arange(start, width)
        plan = self._place(PaddedPass(np.array(tokens), columns, ends + depths[:, start:], visible, wanted))

        masks = {kind: self._mask(one) for kind, one in plan.visible.items()}
        shift = self._position_shift
        if len(self._rows) > 1:
            shift = shift[..., send(self._rows[: cursor.active], self.device), :]
        inputs = {
            **self._inputs,
            "input_ids": send(plan.tokens, self.device),
            "attention_mask": masks if len(masks) > 1 else next(iter(masks.values())),
            "position_ids": send(plan.positions, self.device) + shift,
            self.call.cache_name: self._cache,
            "return_dict": True,
        }
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = plan.logits
        return inputs

    def _place(self, plan: PaddedPass) -> PaddedPass:
        cursor = self.cursor
        cursor.index = None
        if cursor.shortest != cursor.longest:
            cursor.index = (send(np.arange(cursor.active)[:, None], self.device), send(plan.columns, self.device))
        return plan

    def _visible(self, trees: Sequence[Tree], depths: Any, window: int | None) -> NDArray[np.bool_]:
        """[rows, nodes, columns]"""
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
        mask, dtype = send(visible[:, None], self.device), self.model.dtype
        return (
            torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min) if self._additive else mask
        )

    def _commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        cursor = self.cursor
        if not cursor.pending:
            return
        ordered = [paths[row] for row in self._rows[: cursor.active]]
        moves = [
            (slot, cursor.ends[slot] + node, cursor.ends[slot] + depth)
            for slot, path in enumerate(ordered)
            for depth, node in enumerate(path)
            if node != depth
        ]
        if moves:
            rows, sources, places = send(np.array(moves).T, self.device)
            for layer in self.layers:
                layer.move(rows, sources, places)
        for slot, path in enumerate(ordered):
            cursor.ends[slot] += len(path)
        cursor.pending = 0

    def rewind(self, key: int, new_tokens: int) -> None:
        if self.layers and self.call.cache_escapes:
            ends, slot = self.cursor.ends, self._rows.index(key)
            ends[slot] = min(ends[slot], self._prefilled + new_tokens - 1)

    def remove(self, keys: Collection[int]) -> None:
        if self.layers and (rows := [row for row in self._rows[: self.cursor.active] if row not in keys]):
            self._select(rows)

    def _select(self, rows: Sequence[int]) -> None:
        """Go on with only these rows. The others stay in the buffers if the call's cache needs them."""
        order = [self._rows.index(row) for row in rows]
        if self.call.cache_escapes:
            order += [slot for slot in range(len(self._rows)) if slot not in order]
        layers, self.layers = self.layers, ()  # if this is interrupted, the call's cache stays as the prefill left it
        if order != list(range(len(self._rows))):
            for layer in layers:
                layer.reorder_rows(order)
        if len(order) == 1 < len(self._rows):
            self._position_shift = self._position_shift[..., list(rows), :]
        self._rows = [self._rows[slot] for slot in order]
        self.cursor.ends = [self.cursor.ends[slot] for slot in order]
        self.cursor.active, self.layers = len(rows), layers

    def close(self, sequences: Tensor | None = None) -> Any:
        if not self.layers or not self.call.cache_escapes:
            return self.call.cache
        try:
            if sequences is not None:
                self._fill(sequences[:, self.call.input_ids.shape[1] : -1].tolist())
        finally:
            self._select(sorted(self._rows))
            for layer in self.layers:
                layer.hand_back(self.cursor.shortest)
            self.layers = ()
        return self.call.cache

    def _fill(self, new_tokens: list[list[int]]) -> None:
        """Plain decoding feeds padding to the rows that have ended. Here they get it in bulk."""
        fed = {row: end - self._prefilled for row, end in zip(self._rows, self.cursor.ends, strict=True)}
        # Rows that need the same amount go together, so that none is padded beyond the model's last position.
        for count in sorted(set(fed.values()) - {len(new_tokens[0])}):
            missing = {row: new_tokens[row][count:] for row, own in fed.items() if own == count}
            self._select(list(missing))
            self.append(missing)
