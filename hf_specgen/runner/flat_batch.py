"""Flat passes: the tokens of all sequences in one row, with no padding."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ..core.operators import Operators
from ..core.protocols import ScoredTree
from ..core.tree import Tree
from ..hf import generate_call
from ..hf.config import attention_backend, attention_windows, text_config
from ..hf.placement import input_device
from ..hf.view import RealPasses, make_view
from ..utils.machine import send
from .batch import Batch, Nodes, PassOutput
from .cache_transfer import read_cache, write_cache
from .capabilities import has_only_tokens, left_padding
from .flat_attention import FLAT_ATTENTION, FlatAttention, flat_cache
from .flat_pass import Segment, placeholder_mask, plan_pass
from .kv_pool import KeptPools, LayerShape

PREFILL_TOKENS = 1024  # of prompts in one pass


@dataclass
class _Row:
    length: int = 0  # committed tokens
    unread: list[int] = field(default_factory=list)  # the next tokens of the prompt, without its last
    position_shift: Any = 0  # a token's position id minus its index; some image-text models have one for each axis
    prompt_states: list[Tensor] = field(default_factory=list)  # the auxiliary hidden states of the chunks so far


class FlatBatch(Batch):
    """Sequences can join and leave between passes, and each has a tree of its own size."""

    is_padded = False

    def __init__(
        self,
        call: generate_call.Call,
        operators: Operators | None,
        real: RealPasses | None,
        shapes: tuple[LayerShape | None, ...],
        kept: KeptPools,
    ) -> None:
        """`call.model` is the user's own model. This batch makes its views itself."""
        super().__init__(call, operators, real)
        self._make_view, self._device = partial(make_view, call.model, operators, real), input_device(call.model)
        self.model = self._make_view(FLAT_ATTENTION)
        self._backend = self.operators.attention_name(text_config(call.model)) or attention_backend(call.model)
        self._mask_kinds = list(dict(attention_windows(call.model)))
        self._shapes, self._kept, self._pools = shapes, kept, kept.take(shapes)
        self._cache = flat_cache(len(shapes))
        self.layers = self._cache.layers
        self._rows: dict[int, _Row] = {}
        self._padding = left_padding(call) or []
        self._fills_cache = False  # whether `close` has to
        self._extra_columns = 0  # that the call's cache has and its `input_ids` lack, as with `inputs_embeds`
        self._drops_old_keys = not call.cache_escapes or type(call.cache) is DynamicCache  # a static one gets them all

    def view_of(self, model: Any) -> Any:
        return make_view(model, self.operators, attention=FLAT_ATTENTION)

    def prefill(self) -> None:
        """Prompts of plain tokens are read later, in chunks. Transformers' prefill reads all others."""
        call = self.call
        if has_only_tokens(call):
            self._rows = {row: _Row(unread=prompt[:-1]) for row, prompt in enumerate(call.prompts())}
            self._fills_cache = call.cache_escapes
        else:
            view = self._make_view()
            self._prefill_with(view if self._aux is None else self._aux.wrap(view))

    def _take_over(self, outputs: Any) -> None:
        cache, rows = self.call.cache, len(self._padding)
        columns, last = int(cache.get_seq_length()), self.call.model_kwargs["position_ids"][..., -1].cpu().numpy()
        last = np.broadcast_to(last, (*last.shape[:-1], rows))
        for row, padding in enumerate(self._padding):
            self._rows[row] = _Row(columns - padding, position_shift=last[..., row, None] + 1 - (columns - padding))
        read_cache(cache, self._pools, self._padding, empty=not self.call.brings_cache)
        self._extra_columns = columns - self.call.input_ids.shape[1]
        self._fills_cache = self.call.cache_escapes

    def add(self, prompt: list[int], max_length: int) -> int:
        key = self._added
        if key >= len(self.call.input_ids):
            # These would fail inside a pass, and end every other sequence too.
            if not prompt or not 0 <= min(prompt) <= max(prompt) < self.vocabulary_size:
                raise ValueError(f"A prompt must be one or more token ids from 0 to {self.vocabulary_size - 1}.")
            if max_length > self._position_limit + 1:
                raise ValueError(f"This model has {self._position_limit} positions: shorten the prompt or the answer.")
            self._rows[key] = _Row(unread=prompt[:-1])
        self._added += 1
        return key

    def length(self, key: int) -> int:
        return self._rows[key].length

    def unread(self, key: int) -> int:
        return len(self._rows[key].unread) if key in self._rows else 0

    def shift_positions(self, shift: int) -> None:
        for row in self._rows.values():
            row.position_shift = row.position_shift + shift

    def _score(self, trees: Mapping[int, Tree], chunks: Mapping[int, int]) -> dict[int, ScoredTree]:
        return self.run({key: Nodes.all(tree) for key, tree in trees.items()}, chunks).scored(trees)

    def append(self, tokens: Mapping[int, list[int]]) -> None:
        """It also reads what is left of their prompts."""
        for key, own in tokens.items():
            self._rows[key].unread += own
        while chunks := take_chunks({key: self.unread(key) for key in tokens}, PREFILL_TOKENS):
            self.run({}, chunks)

    @torch.no_grad()
    def run(self, work: Mapping[int, Nodes], chunks: Mapping[int, int] | None = None) -> PassOutput:
        """A key that is in both reads the rest of its prompt, and then its tree, which must be a lone root."""
        chunks = chunks or {}
        segments = self.segments(work, chunks)
        inputs, attention = self.prepare(segments)
        self.layer_passes += self.layer_count
        with self._running(reads_prompts=bool(chunks)), attention.running():
            outputs = self._forward(inputs)
        for key, count in chunks.items():
            self._rows[key].length += count
            del self._rows[key].unread[:count]
        return self._output(outputs.logits[0], segments)

    def _forward(self, inputs: dict[str, Any]) -> Any:
        return self.model(**inputs)

    def segments(self, work: Mapping[int, Nodes], chunks: Mapping[int, int]) -> list[Segment]:
        segments = [
            Segment.of_nodes(key, self._rows[key].length, *nodes) for key, nodes in work.items() if key not in chunks
        ]
        for key, count in chunks.items():
            row, root = self._rows[key], work[key].tree.tokens if key in work else []
            segments.append(Segment.of_chunk(key, row.length, row.unread[:count] + root, len(root)))
        return sorted(segments, key=lambda segment: segment.is_long_chunk)

    def prepare(self, segments: list[Segment]) -> tuple[dict[str, Any], FlatAttention]:
        """All that the host does for a pass."""
        self._reserve(segments)
        tokens = [token for segment in segments for token in segment.tokens]
        positions = [np.add(one.depths, one.start + self._rows[one.key].position_shift) for one in segments]
        mask = placeholder_mask(len(tokens), self.model.dtype if self._backend == "eager" else torch.bool, self._device)
        inputs = {
            "input_ids": send(np.array([tokens]), self._device),
            "position_ids": send(np.concatenate(positions, axis=-1)[..., None, :], self._device),
            "attention_mask": dict.fromkeys(self._mask_kinds, mask) if len(self._mask_kinds) > 1 else mask,
            self.call.cache_name: self._cache,
            "use_cache": True,
            "return_dict": True,
        }
        if "logits_to_keep" in self.call.model_kwargs:
            wanted = _logit_rows(segments)
            are_last = wanted[0] + len(wanted) == len(tokens)
            inputs["logits_to_keep"] = len(wanted) if are_last else send(np.array(wanted), self._device)
        plans = {pool: plan_pass(segments, pool) for pool in self._pools}
        return inputs, FlatAttention(plans, mask, self.operators, self._backend)

    def _reserve(self, segments: list[Segment]) -> None:
        ends = {segment.key: segment.start + segment.nodes[-1] + 1 for segment in segments}
        # Room for all waiting prompts is made at once, so that the pool need not grow for each chunk.
        prompts = {key: row.length + len(row.unread) + 1 for key, row in self._rows.items() if row.unread}
        lengths = {key: self.length(key) for key in ends}
        if self._fills_cache:  # after an error, that cache ends where the shortest row does
            columns = self._shared_columns()
            lengths.update({row: columns - padding for row, padding in enumerate(self._padding)})
        for pool in self._pools:
            firsts = {key: region.positions.start for key, region in pool.regions.items()}
            if (window := pool.shape.window) is not None and self._drops_old_keys:
                needed = {key: range(max(firsts.get(key, 0), lengths[key] - window + 1), ends[key]) for key in ends}
            else:
                needed = {key: range(firsts.get(key, 0), end) for key, end in (ends | prompts).items()}
            pool.reserve(needed)

    def _shared_columns(self) -> int:
        return min(padding + self.length(row) for row, padding in enumerate(self._padding))

    def _output(self, logits: Tensor, segments: list[Segment]) -> PassOutput:
        wanted, ends = _logit_rows(segments), accumulate(segment.logits for segment in segments)
        rows = {one.key: slice(end - one.logits, end) for one, end in zip(segments, ends, strict=True) if one.logits}
        output = PassOutput(logits if len(logits) == len(wanted) else logits[wanted], rows)
        if self._aux is None:
            return output
        if self._aux.last is not None:
            output.last_states = self._aux.last[0, wanted]
        if (states := self._aux.take()) is not None:
            for segment, own in zip(segments, states[0].split([len(one.tokens) for one in segments]), strict=True):
                earlier = self._rows[segment.key].prompt_states
                if segment.logits:
                    output.aux_states[segment.key] = torch.cat([*earlier, own]) if earlier else own
                    earlier.clear()
                else:
                    earlier.append(own)
        return output

    def _commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        moves = []
        for key, path in paths.items():
            start = self._rows[key].length
            moves += [(key, start + node, start + depth) for depth, node in enumerate(path) if node != depth]
        for pool in self._pools if moves else ():
            pool.move(moves)
        for key, path in paths.items():  # last, so that an interruption cannot leave a rejected token in the text
            self._rows[key].length += len(path)

    def rewind(self, key: int, new_tokens: int) -> None:
        if self._fills_cache:
            prompt = self.call.input_ids.shape[1] + self._extra_columns - self._padding[key]
            self._rows[key].length = min(self.length(key), prompt + new_tokens - 1)

    def remove(self, keys: Collection[int]) -> None:
        for key in keys:
            if not (self._fills_cache and key < len(self._padding)):
                self._rows.pop(key, None)
                for pool in self._pools:
                    pool.regions.pop(key, None)

    def close(self, sequences: Tensor | None = None) -> Any:
        try:
            if self._fills_cache and sequences is not None:
                self._complete_rows(sequences)
        finally:
            if self._fills_cache and all(len(pool.regions) >= len(self._padding) for pool in self._pools):
                write_cache(self.call.cache, self._pools, self._padding, self._shared_columns())
            pools, self._pools, self._fills_cache = self._pools, [], False
            if pools:
                self._kept.give_back(self._shapes, pools)
        return self.call.cache

    def _complete_rows(self, sequences: Tensor) -> None:
        """Plain decoding feeds padding to the rows that have ended. Here they get it in bulk."""
        fed = {row: padding + self.length(row) - self._extra_columns for row, padding in enumerate(self._padding)}
        self.append({row: tokens[fed[row] :] for row, tokens in enumerate(sequences[:, :-1].tolist())})


def take_chunks(unread: Mapping[int, int], most: int) -> dict[int, int]:
    """How many tokens to read of each prompt in the next pass: first come, first served."""
    chunks = {}
    for key, count in unread.items():
        if count and most:
            chunks[key] = min(count, most)
            most -= chunks[key]
    return chunks


def _logit_rows(segments: list[Segment]) -> list[int]:
    """The tokens of a pass that need logits. A model always computes those of at least one."""
    ends = list(accumulate(len(segment.tokens) for segment in segments))
    rows = [row for segment, end in zip(segments, ends, strict=True) for row in range(end - segment.logits, end)]
    return rows or [ends[-1] - 1]
