"""Chains on any cache that can be rewound, fed through the model's own input preparation."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.tree import MAX_NODES
from ..hf import generate_call
from ..hf.versions import record_past
from .batch import Nodes, PassOutput, RectangularBatch, logit_columns
from .capabilities import decoder_cache, length_switch


class ChainBatch(RectangularBatch):
    branches = False
    _cache: Any = None
    _forgets = False  # older Phi-3 code drops its context at every step after the switch, which drafts cannot imitate
    _scored: Tensor | None = None  # tokens in the cache that are not yet committed or dropped

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.in_step = "this model or cache takes only chains, and the cache has one length for all rows"

    def _take_over(self, outputs: Any) -> None:
        self._ids = self.call.input_ids  # of the committed tokens
        self._steps = [self.call.model_kwargs]  # the model's inputs now, and after each scored node
        self._cache = outputs.get(self.call.cache_name)
        self._switch = length_switch(self.model)
        self._capacity = min(
            (layer.max_cache_len for layer in decoder_cache(self._cache).layers if hasattr(layer, "max_cache_len")),
            default=None,
        )
        self._last_logits = type(outputs)(logits=outputs.logits[:, -1:].clone())  # for growing the inputs
        self._length = max(int(self._cache.get_seq_length()), self._ids.shape[1])

    def length(self, key: int) -> int:
        return self._length

    def keys_values(self, key: int, layer: int) -> list[Tensor]:
        own = decoder_cache(self._cache).layers[layer]
        held = [states[key, None, :, : self._length] for states in (own.keys, own.values)]
        return self._visible_part(key, layer, held, self._length)

    def max_nodes(self, key: int) -> int:
        most = 1 if self._forgets else super().max_nodes(key)
        if self._capacity is not None:
            most = min(most, self._capacity - self._length)
        if self._switch is not None:
            most = min(most, self._switch.max_tokens(self._position(), self._ids.shape[1]))
        return max(most, 1)

    def _position(self) -> int:
        positions = self._steps[0].get("position_ids")
        return self._length if positions is None else int(positions[..., -1].max()) + 1

    def run(self, work: Mapping[int, Nodes]) -> PassOutput:
        trees, start = [nodes.tree for nodes in work.values()], work[0].new[0]
        if start == 0:
            self._commit({0: []})  # a cheaper copy of the model may have drafted into the cache
        width = max(len(tree) for tree in trees)
        padded = [tree.tokens + tree.tokens[-1:] * (width - len(tree)) for tree in trees]
        tokens = torch.tensor(padded, device=self._ids.device)
        while len(self._steps) <= width:
            self._steps.append(generate_call.one_step_on(self.model, self._last_logits, self._steps[-1]))
        if start == 0:
            record_past(self._cache, recurrent_states=MAX_NODES)
        kwargs = {**self._steps[width], self.call.cache_name: self._cache}
        wanted = logit_columns(work)
        ids = torch.cat([self._ids, tokens], dim=-1)
        inputs = self.model.prepare_inputs_for_generation(ids, next_sequence_length=width - start, **kwargs)
        if "logits_to_keep" in kwargs:  # set last, because some models' preparation overwrites it
            inputs["logits_to_keep"] = wanted
        self.layer_passes += self.layer_count
        with self._running():
            outputs = self.model(**inputs, return_dict=True)
        self._scored = tokens
        if outputs.get(self.call.cache_name) is not self._cache:  # Phi-3 starts afresh where its RoPE switches
            self._cache = outputs.get(self.call.cache_name)
            record_past(self._cache, recurrent_states=0)
            self._forgets = self._cache.get_seq_length() < self._length
        return self._rectangular_output(outputs, work, wanted)

    def _commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        if self._scored is None:
            return
        kept = len(paths[0])
        self._cache.crop(kept - self._scored.shape[1])
        self._ids = torch.cat([self._ids, self._scored[:, :kept]], dim=-1)
        self._steps, self._scored = [self._steps[kept]], None
        self._length += kept

    def remove(self, keys: Collection[int]) -> None:
        """All rows end together, so no pass follows."""

    def close(self, sequences: Tensor | None = None) -> Any:
        self._commit({0: []})  # after an exception, drafts may still be in the cache
        if self._cache is not None:
            for layer in decoder_cache(self._cache).layers:
                if hasattr(layer, "record_past"):
                    layer.record_past = False
        return self._cache
