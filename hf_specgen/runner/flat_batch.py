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
from ..hf.view import RealPasses, make_view
from ..utils.machine import send
from .batch import Batch, Nodes, PassOutput
from .cache_transfer import read_cache, write_cache
from .capabilities import has_only_tokens, left_padding
from .flat_attention import FLAT_ATTENTION, FlatAttention, flat_cache
from .flat_pass import PoolPass, Segment, placeholder_mask, plan_pass
from .fused_rotation import defer_rotations
from .kv_pool import KVPool
from .prefix_cache import PrefixCache
from .workspace import Shapes, Workspace, Workspaces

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
        shapes: Shapes,
        kept: Workspaces,
    ) -> None:
        """`call.model` is the user's own model. This batch makes its views itself."""
        super().__init__(call, operators, real)
        self._make_view = partial(make_view, call.model, operators, real)
        self.model = self._adapted(self._make_view(FLAT_ATTENTION))
        self._backend = self.operators.attention_name(text_config(call.model)) or attention_backend(call.model)
        self._mask_kinds = list(dict(attention_windows(call.model)))
        self._kept, self._workspace = kept, kept.take(shapes)
        self.pools = self._workspace.pools  # none once it is closed
        self._cache = flat_cache(len(shapes))
        self.layers = self._cache.layers
        self._rows: dict[int, _Row] = {}
        self._padding = left_padding(call) or []
        self._fills_cache = False  # whether `close` has to
        self._extra_columns = 0  # that the call's cache has and its `input_ids` lack, as with `inputs_embeds`
        self._drops_old_keys = not call.cache_escapes or type(call.cache) is DynamicCache  # a static one gets them all

    def view_of(self, model: Any) -> Any:
        return self._adapted(make_view(model, self.operators, attention=FLAT_ATTENTION))

    def _adapted(self, view: Any) -> Any:
        if self.operators.fuses_rotation:
            defer_rotations(view)
        return view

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
        read_cache(cache, self.pools, self._padding, empty=not self.call.brings_cache)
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

    def restore(self, key: int, prefixes: PrefixCache) -> int:
        row = self._rows[key]
        row.length = prefixes.restore(row.unread, self.pools, key)
        del row.unread[: row.length]
        return row.length

    def store(self, key: int, tokens: Sequence[int], prefixes: PrefixCache) -> None:
        prefixes.store(tokens[: self.length(key)], self.pools, key)

    def length(self, key: int) -> int:
        return self._rows[key].length

    def keys_values(self, key: int, layer: int) -> list[Tensor]:
        pool, length = next(pool for pool in self.pools if layer in pool.by_layer), self.length(key)
        slots = slice(pool.oldest_slot(key, length), pool.regions[key].origin + length)
        return [states[:, :, slots] for states in pool.by_layer[layer]]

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
        self.reserve({segment.key: segment.start + segment.nodes[-1] + 1 for segment in segments})
        tokens = [token for segment in segments for token in segment.tokens]
        positions = [np.add(one.depths, self.position(one.key)) for one in segments]
        wanted = _logit_rows(segments)
        return self.model_inputs(
            send(np.array(tokens), self.device),
            send(np.concatenate(positions, axis=-1), self.device),
            {pool: plan_pass(segments, pool) for pool in self.pools},
            len(wanted) if wanted[0] + len(wanted) == len(tokens) else send(np.array(wanted), self.device),
        )

    def position(self, key: int) -> Any:
        """The position id of this sequence's next token: a number, or an array with one for each axis."""
        return self._rows[key].length + self._rows[key].position_shift

    def model_inputs(
        self, tokens: Tensor, positions: Tensor, plans: Mapping[KVPool, PoolPass], logits: int | Tensor
    ) -> tuple[dict[str, Any], FlatAttention]:
        """`logits` says which tokens need them: so many last ones, or those at these indices. A model may give all."""
        mask = placeholder_mask(len(tokens), self.model.dtype if self._backend == "eager" else torch.bool, self.device)
        inputs = {
            "input_ids": tokens[None],
            "position_ids": positions[..., None, :],
            "attention_mask": self._masks(mask),
            self.call.cache_name: self._cache,
            "use_cache": True,
            "return_dict": True,
        }
        if "logits_to_keep" in self.call.model_kwargs:
            inputs["logits_to_keep"] = logits
        return inputs, FlatAttention(plans, mask, self.operators, self._backend)

    def _masks(self, mask: Tensor) -> Any:
        return dict.fromkeys(self._mask_kinds, mask) if len(self._mask_kinds) > 1 else mask

    def reserve(self, ends: Mapping[int, int]) -> None:
        """Make room for each of these sequences' keys, up to this position."""
        # Room for all waiting prompts is made at once, so that the pool need not grow for each chunk.
        prompts = {key: row.length + len(row.unread) + 1 for key, row in self._rows.items() if row.unread}
        lengths = {key: self.length(key) for key in ends}
        if self._fills_cache:  # after an error, that cache ends where the shortest row does
            columns = self._shared_columns()
            lengths.update({row: columns - padding for row, padding in enumerate(self._padding)})
        for pool in self.pools:
            firsts = {key: region.positions.start for key, region in pool.regions.items()}
            if (window := pool.shape.window) is not None and self._drops_old_keys:
                needed = {key: range(max(firsts.get(key, 0), lengths[key] - window + 1), ends[key]) for key in ends}
            else:
                needed = {key: range(firsts.get(key, 0), end) for key, end in {**ends, **prompts}.items()}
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
            start, steps = self._rows[key].length, list(enumerate(path))[self._moved(key, path) :]
            moves += [(key, start + node, start + depth) for depth, node in steps if node != depth]
        for pool in self.pools if moves else ():
            pool.move(moves)
        for key, path in paths.items():  # last, so that an interruption cannot leave a rejected token in the text
            self._rows[key].length += len(path)

    def _moved(self, key: int, path: Sequence[int]) -> int:
        """How many nodes of this path have their keys in place already."""
        return 0

    def rewind(self, key: int, new_tokens: int) -> None:
        if self._fills_cache:
            prompt = self.call.input_ids.shape[1] + self._extra_columns - self._padding[key]
            self._rows[key].length = min(self.length(key), prompt + new_tokens - 1)

    def remove(self, keys: Collection[int]) -> None:
        for key in keys:
            if not (self._fills_cache and key < len(self._padding)):
                self._rows.pop(key, None)
                for pool in self.pools:
                    pool.regions.pop(key, None)

    def close(self, sequences: Tensor | None = None) -> Any:
        try:
            if self._fills_cache and sequences is not None:
                self._complete_rows(sequences)
        finally:
            if self._fills_cache and all(len(pool.regions) >= len(self._padding) for pool in self.pools):
                self._write_cache()
            pools, self.pools, self._fills_cache = self.pools, [], False
            if pools:
                self._kept.give_back(self._workspace)
                self._workspace = Workspace((), [])  # a closed batch must not keep the memory alive
        return self.call.cache

    def _write_cache(self) -> None:
        write_cache(self.call.cache, self.pools, self._padding, self._shared_columns())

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
