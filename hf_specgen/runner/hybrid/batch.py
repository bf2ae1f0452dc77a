"""A flat batch in which each sequence also has the states of the model's recurrent layers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..batch import Nodes, PassOutput
from ..flat_batch import FlatBatch
from ..prefix_cache import PrefixCache
from .mixers import MixerPass, Part, Row, bind_mixers
from .states import States, states_in, write_states
from .trees import TreeShape

RECURRENT_KINDS = ("linear_attention", "conv")


class HybridBatch(FlatBatch):
    """A state cannot be rewound. Where a call's cache needs that, the row goes back to its prompt, and reads on."""

    def __init__(self, *arguments: Any, kinds: States) -> None:
        """`kinds` has an example, for one row, of every state that the model keeps."""
        super().__init__(*arguments)
        self._kinds, self.state_bytes = kinds, sum(state.nbytes for state in kinds.values())
        self._recurrent: dict[int, Row] = {}
        self._after_prompt: dict[int, tuple[int, States]] = {}  # and their lengths then
        self._drops_old_keys = not self.call.cache_escapes

    def _adapted(self, view: Any) -> Any:
        bind_mixers(view)
        return super()._adapted(view)

    def _masks(self, mask: Tensor) -> Any:
        return dict.fromkeys([*self._mask_kinds, "full_attention"], mask) | dict.fromkeys(RECURRENT_KINDS)

    def _take_over(self, outputs: Any) -> None:
        states = states_in(dict(enumerate(self.call.cache.layers)))
        for row in range(len(self._padding)):
            self._recurrent[row] = Row({name: state[row, None].clone() for name, state in states.items()})
        super()._take_over(outputs)
        self._after_prompt = {key: (self.length(key), row.states) for key, row in self._recurrent.items()}

    def restore(self, key: int, prefixes: PrefixCache) -> int:
        return 0

    def store(self, key: int, tokens: Sequence[int], prefixes: PrefixCache) -> None:
        """A prefix would need the states at its end, and only those at the end of the text are known."""

    def run(self, work: Mapping[int, Nodes], chunks: Mapping[int, int] | None = None) -> PassOutput:
        segments = self.segments(work, chunks or {})
        # Copies, so that an interrupted pass leaves every state as it was.
        before = {one.key: self._recurrent.get(one.key, Row()) for one in segments}
        rows = {key: Row(dict(row.states), dict(row.nodes)) for key, row in before.items()}
        read, trees = [], []
        for one, end in zip(segments, accumulate(len(one.tokens) for one in segments), strict=True):
            row, first = rows[one.key], end - len(one.tokens)
            if one.tree is not None:
                trees.append(
                    Part(row, slice(first, end), TreeShape(one.tree.parents[: one.nodes[-1] + 1], one.nodes[0]))
                )
                continue
            read.append(Part(row, slice(first, end - one.logits)))
            if one.logits:  # the prompt's last token is the root of a tree
                trees.append(Part(row, slice(end - 1, end), TreeShape([-1], 0)))
        with MixerPass(read, trees, self._kinds, self._scan_dtype).running():
            output = super().run(work, chunks)
        self._recurrent.update(rows)
        return output

    @property
    def _scan_dtype(self) -> torch.dtype:
        """How a scan rounds depends on the tree. In float64, that is too little to change a 16-bit result."""
        is_exact = self.batch_invariant and self.device.type == "cpu" and self.model.dtype.itemsize == 2
        return torch.float64 if is_exact else torch.float32

    def _commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        for key, path in paths.items():  # one by one, since a new state briefly exists beside the old one
            row = self._recurrent.get(key, Row()).committed(
                list(path), lambda name: torch.zeros_like(self._kinds[name])
            )
            super()._commit({key: path})
            self._recurrent[key] = row
            if self._fills_cache and path:
                self._after_prompt.setdefault(key, (self.length(key), row.states))

    def rewind(self, key: int, new_tokens: int) -> None:
        length = self.length(key) if self._fills_cache else 0
        super().rewind(key, new_tokens)
        if self._fills_cache and self.length(key) < length:
            self._back_to_prompt(key)

    def _back_to_prompt(self, key: int) -> None:
        length, states = self._after_prompt[key]
        self._rows[key], self._recurrent[key] = replace(self._rows[key], length=length), Row(states)

    def remove(self, keys: Collection[int]) -> None:
        super().remove(keys)
        self._recurrent = {key: row for key, row in self._recurrent.items() if key in self._rows}

    def _write_cache(self) -> None:
        rows = range(len(self._padding))
        if len({padding + self.length(row) for row, padding in enumerate(self._padding)}) > 1:  # after an error
            if len(self._after_prompt) < len(rows):
                return
            for row in rows:
                self._back_to_prompt(row)
        if not all(row in self._recurrent and self._recurrent[row].states for row in rows):
            return
        layers = dict(enumerate(self.call.cache.layers))
        states = {
            name: torch.cat([self._recurrent[row].states[name].to(kind.dtype) for row in rows])
            for name, kind in self._kinds.items()
        }
        super()._write_cache()
        write_states(layers, states)
        for index in {name.layer for name in states}:
            layers[index].cumulative_length_linear.fill_(self._shared_columns())

    def close(self, sequences: Tensor | None = None) -> Any:
        try:
            return super().close(sequences)
        finally:
            self._recurrent, self._after_prompt = {}, {}
