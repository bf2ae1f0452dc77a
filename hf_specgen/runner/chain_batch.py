"""Chains on any cache that can be rewound, fed through the model's own input preparation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.tree import MAX_NODES, Tree
from ..hf import generate_call
from ..hf.versions import record_past
from .batch import Batch, Scores
from .capabilities import decoder_cache, length_switch


class ChainBatch(Batch):
    branches = False
    rows_can_part = False
    _cache: Any = None
    _forgets = False  # older Phi-3 code drops its context at every step after the switch, which drafts cannot imitate
    _scored: Tensor | None = None  # tokens in the cache that are not yet kept or dropped

    def _start(self, outputs: Any) -> None:
        self._ids = self.call.input_ids  # of the kept tokens
        self._steps = [self.call.model_kwargs]  # the model's inputs now, and after each scored node
        self._cache = outputs.get(self.call.cache_name)
        self._switch = length_switch(self.model)
        self._fixed_room = min(
            (layer.max_cache_len for layer in decoder_cache(self._cache).layers if hasattr(layer, "max_cache_len")),
            default=None,
        )
        self._outputs = type(outputs)(logits=outputs.logits[:, -1:].clone())  # all that growing the inputs needs
        self.context = max(int(self._cache.get_seq_length()), self._ids.shape[1])

    @property
    def room(self) -> int:
        room = 1 if self._forgets else super().room
        if self._fixed_room is not None:
            room = min(room, self._fixed_room - self.context)
        if self._switch is not None:
            room = min(room, self._switch.room(self._position(), self._ids.shape[1]))
        return max(room, 1)

    def _position(self) -> int:
        positions = self._steps[0].get("position_ids")
        return self.context if positions is None else int(positions[..., -1].max()) + 1

    def score(self, trees: Sequence[Tree], start: int = 0, last_only: bool = False) -> Scores:
        width = max(len(tree) for tree in trees)
        padded = [tree.tokens + tree.tokens[-1:] * (width - len(tree)) for tree in trees]
        tokens = torch.tensor(padded, device=self._ids.device)
        while len(self._steps) <= width:
            self._steps.append(generate_call.one_step_on(self.model, self._outputs, self._steps[-1]))
        if start == 0:
            record_past(self._cache, recurrent_states=MAX_NODES)
        kwargs = {**self._steps[width], self.call.cache_name: self._cache}
        wanted = 1 if last_only else width - start
        ids = torch.cat([self._ids, tokens], dim=-1)
        inputs = self.model.prepare_inputs_for_generation(ids, next_sequence_length=width - start, **kwargs)
        if "logits_to_keep" in kwargs:  # set last, because some models' preparation overwrites it
            inputs["logits_to_keep"] = wanted
        self.layer_passes += self.depth
        with self._running():
            outputs = self.model(**inputs, return_dict=True)
        self._scored = tokens
        if outputs.get(self.call.cache_name) is not self._cache:  # Phi-3 starts afresh where its RoPE switches
            self._cache = outputs.get(self.call.cache_name)
            record_past(self._cache, recurrent_states=0)
            self._forgets = self._cache.get_seq_length() < self.context
        return Scores.of(outputs, wanted)

    def _keep(self, paths: Sequence[Sequence[int]]) -> None:
        if self._scored is None:
            return
        kept = len(paths[0])
        self._cache.crop(kept - self._scored.shape[1])
        self._ids = torch.cat([self._ids, self._scored[:, :kept]], dim=-1)
        self._steps, self._scored = [self._steps[kept]], None
        self.context += kept

    def close(self, sequences: Tensor | None) -> Any:
        self._keep([[]])  # after an exception, drafts may still be in the cache
        if self._cache is not None:
            for layer in decoder_cache(self._cache).layers:
                if hasattr(layer, "record_past"):
                    layer.record_past = False
        return self._cache
