"""For training: the states between a model's layers, and the logits that its final norm and head give for them."""

import inspect
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from ..hf.config import layer_count, position_limit
from ..hf.placement import input_device
from ..hf.versions import CACHE_NAMES
from ..hf.view import make_view
from .layers import Halt, LayerGate


class Exits:
    """Gradients reach the model's weights, since a view shares them."""

    def __init__(self, model: Any) -> None:
        self.depth, self.device, self.position_limit = layer_count(model), input_device(model), position_limit(model)
        self._view = make_view(model)
        self._takes_cache = CACHE_NAMES[0] in inspect.signature(model.forward).parameters
        self._gate = LayerGate(self._view)
        self._tokens: Tensor | None = None
        if type(head := self._view.get_output_embeddings()) is nn.Linear:
            vars(head)["forward"] = partial(self._head, head)
        with torch.no_grad():
            self._run(torch.zeros((1, 2), dtype=torch.long, device=self.device))

    def new_cache(self) -> DynamicCache:
        """One that keeps all keys and values, also those beyond a sliding window."""
        cache = DynamicCache(config=self._view.config)
        cache.layers = [DynamicLayer() if getattr(layer, "is_sliding", False) else layer for layer in cache.layers]
        return cache

    def states(
        self, ids: Tensor, layers: Sequence[int], dropped: Container[int] = (), cache: DynamicCache | None = None
    ) -> list[Tensor]:
        """What the first n layers leave, for each n of the ascending `layers`. Rows may be padded on the right."""
        found: list[Tensor] = []

        def note(states: Tensor) -> Tensor:
            found.append(states.clone())
            if len(found) == len(layers):
                raise Halt
            return states

        with self._gate.set(dropped, dict.fromkeys(layers, note)):
            self._run(ids, cache)
        return found

    def logits(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """For [positions, width], and only for these `tokens`, which is much cheaper than for all."""
        self._tokens = tokens
        states = states[:, None].to(self._view.dtype)
        with self._gate.set(range(self.depth), {self.depth: lambda _: states}):
            logits = self._run(torch.zeros(states.shape[:2], dtype=torch.long, device=states.device))[:, 0].float()
        self._tokens = None
        return logits if tokens is None or logits.shape[1] == len(tokens) else logits[:, tokens]

    def _run(self, ids: Tensor, cache: DynamicCache | None = None) -> Tensor:
        """Without a cache, Transformers would wait for the device to check whether the rows are packed."""
        more = {CACHE_NAMES[0]: self.new_cache() if cache is None else cache} if self._takes_cache else {}
        return self._view.forward(input_ids=ids, use_cache=cache is not None, return_dict=True, **more).logits

    def _head(self, head: nn.Linear, states: Tensor) -> Tensor:
        rows = slice(None) if self._tokens is None else self._tokens
        return nn.functional.linear(states, head.weight[rows], None if head.bias is None else head.bias[rows])
