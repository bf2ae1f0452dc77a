"""A second model that is run with a KV cache of its own, one step for each step of a plain `generate`."""

from typing import Any

import torch
from torch import Tensor

from ..hf import generate_call
from ..hf.config import text_config
from ..hf.placement import input_device


class CachedLM:
    def __init__(self, model: Any, prompt_mask: Tensor | None) -> None:
        self._model, self._prompt_mask = model, prompt_mask
        self._read: Tensor | None = None
        self._inputs: dict[str, Any] = {}

    @torch.no_grad()
    def next_logits(self, input_ids: Tensor) -> Tensor:
        """One step if these are the last texts with one more token. Otherwise, as when beams swap, it starts anew."""
        model = self._model
        ids = input_ids.to(input_device(model)).clamp(max=text_config(model).vocab_size - 1)
        if self._read is not None and torch.equal(self._read, ids[:, :-1]):
            inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **self._inputs)
            outputs = model(**inputs, return_dict=True)
        else:
            call = generate_call.neutral_call(model, {"input_ids": ids, "attention_mask": self._mask(ids)}, steps=2)
            outputs, self._inputs = generate_call.prefill(call), call.model_kwargs
        self._read, self._inputs = ids, generate_call.one_step_on(model, outputs, self._inputs)
        return outputs.logits[:, -1]

    def _mask(self, ids: Tensor) -> Tensor:
        mask, given = torch.ones_like(ids), self._prompt_mask
        if given is not None:
            if len(ids) % len(given) or given.shape[1] > ids.shape[1]:
                raise ValueError("`attention_mask` does not fit these prompts: make a new processor for each batch.")
            mask[:, : given.shape[1]] = given.repeat_interleave(len(ids) // len(given), dim=0)
        return mask
