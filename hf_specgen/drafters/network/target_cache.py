"""Networks that attend to the target's keys and values where they lie, and keep none of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.protocols import DraftRequest
from ...hf.config import position_limit, text_config
from ...hf.placement import input_device
from ...hf.versions import CACHE_NAMES
from ...hf.view import make_view
from ...networks.layers import LayerConfig, Rotary, rotated
from ...networks.target_attention import Context
from ...runner.flat_batch import FlatBatch
from ...runner.probe import sample_tokens
from ...runner.replay import ReplayBatch
from ...utils.machine import send
from ..device import DeviceSteps
from .drafter import NetworkDrafter, NetworkState

FAR_POSITION = 1000


class TargetCacheDrafter(NetworkDrafter):
    def begin(self, request: DraftRequest) -> NetworkState:
        return TargetCacheState(request, self)

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        return None

    def read(self, states: Sequence[NetworkState]) -> None:
        for state in states:
            state.cache.newest_aux_states = self.as_input(state.cache.newest_aux_states)

    def keys_values(self, network: Any, aux_states: Tensor, following: Tensor, positions: Tensor) -> Tensor:
        raise TypeError("This network has no keys and values of its own.")


class TargetCacheState(NetworkState):
    """It keeps only the newest of the target's states, and the root's position as its cache's end."""

    def _take(self, aux_states: Tensor, is_prompt: bool) -> None:
        if self.place is None:  # Transformers' own loop holds the keys
            self.max_depth = 0
            return
        (batch, key), cache = self.place, self.cache
        cache.newest_aux_states = aux_states[-1:].clone()
        if isinstance(batch, FlatBatch):
            cache.end = int(np.max(batch.position(key)))
        else:
            cache.end = max(len(self.tokens), len(aux_states)) if is_prompt else cache.end + len(aux_states)

    def context(self) -> Context:
        """For one block after the committed text."""
        assert self.place is not None
        batch, key = self.place
        return Context(1, lambda layer: [states[0] for states in batch.keys_values(key, layer)])

    def close(self) -> None:
        """A later call brings all that the network reads."""


@torch.no_grad()
def sample_keys(model: Any) -> tuple[int, dict[int, Tensor]]:
    """A far position, and each layer's keys of a lone token at 0 and there: [2, heads, size].

    A lone token attends only to itself, so the two differ by exactly the model's rotation.
    """
    # Some kinds of rotation change for texts beyond the length that the model was first trained for.
    first_limit = (getattr(text_config(model), "rope_parameters", None) or {}).get("original_max_position_embeddings")
    far, device = min(FAR_POSITION, position_limit(model), first_limit or FAR_POSITION) - 2, input_device(model)
    ids, positions = send([sample_tokens(model, 1)] * 2, device), send([[0], [far]], device)
    cache = make_view(model).forward(input_ids=ids, position_ids=positions, use_cache=True).get(CACHE_NAMES[0])
    return far, {
        index: layer.keys[:, :, -1].float().cpu()
        for index, layer in enumerate(getattr(cache, "layers", ()))
        if getattr(layer, "is_initialized", False) and layer.keys.shape == layer.values.shape
    }


def check_keys(model: Any, config: LayerConfig, layers: Sequence[int], remedy: str) -> None:
    """Refuses a model whose keys a network with this `config` would misread."""
    (far, keys), rotary = sample_keys(model), Rotary(config)
    for layer in layers:
        if layer not in keys:
            fault = "has no ordinary keys and values"
        elif (shape := tuple(keys[layer].shape[1:])) != (config.num_key_value_heads, config.head_dim):
            fault = f"has {shape[0]} heads of size {shape[1]}, not {config.num_key_value_heads} of {config.head_dim}"
        else:
            cos, sin = rotary.at(torch.tensor(far), torch.float32)
            scale = (cos.square() + sin.square()).sqrt()  # some kinds also scale the keys, which these already are
            expected = rotated(keys[layer][0], (cos / scale, sin / scale))
            if (expected - keys[layer][1]).norm() <= 0.05 * expected.norm():
                continue
            fault = f"does not have the rotary settings {config.rope_parameters}"
        raise ValueError(
            f"This drafter reads the model's keys, and layer {layer} of this {type(model).__name__} {fault}: {remedy}."
        )
