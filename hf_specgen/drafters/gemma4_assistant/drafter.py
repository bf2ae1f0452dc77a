"""Gemma 4's assistants as tree drafters."""

import copy
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from ...checkpoints import Contents
from ...core.tree import TokenPath
from ...hf.config import layer_count, text_config
from ...hf.ragged_attention import RAGGED_ATTENTION, Ragged
from ...networks.gemma4_assistant import Assistant, AssistantConfig
from ...networks.vocabulary import VocabularyConfig
from ..base import Drafter, Settings
from ..network.drafter import NetworkState
from ..network.stepwise import Step, StepwiseDrafter, attention_backend_for
from ..network.target_cache import TargetCacheDrafter

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


class AssistantDrafter(TargetCacheDrafter, StepwiseDrafter):
    """Lossless. Every draft has the root's position, and attends to the target's keys and values where they lie."""

    def __init__(self, model: Any, settings: Settings, assistant: Any, **retrieval: Any) -> None:
        self._layers = _layers_to_read(model, assistant)
        vocabulary = VocabularyConfig(text_config(assistant).vocab_size, scaled_embedding=True)
        network = Assistant(AssistantConfig(vocabulary, [layer_count(model)]), _private_copy(assistant))
        super().__init__(model, settings, network, **retrieval)

    def position(self, state: NetworkState, path: TokenPath) -> int:
        return state.cache.end

    def step(self, network: Any, step: Step) -> tuple[Tensor, Tensor]:
        masks, backend = {}, attention_backend_for(next(iter(step.paths)), self.config)
        for kind, layer in self._layers.items():
            held = [state.place[0].keys_values(state.place[1], layer) for state in step.paths if state.place]
            sizes = zip(step.sizes, (keys.shape[2] for keys, _ in held), strict=True)
            masks[kind] = Ragged([step.tokens.new_ones(size, dtype=torch.bool) for size in sizes], backend, held)
        return network(step.states, step.tokens, step.positions, self.shared, masks)

    def contents(self) -> Contents:
        return Drafter.contents(self)


def _last_layers(model: Any) -> dict[str, int]:
    """For each kind of attention, the last layer that has keys and values of its own."""
    config = text_config(model)
    kinds = list(getattr(config, "layer_types", None) or ())
    return {kind: index for index, kind in enumerate(kinds[: len(kinds) - getattr(config, "num_kv_shared_layers", 0)])}


def _layers_to_read(model: Any, assistant: Any) -> dict[str, int]:
    def heads(layer: Any) -> tuple[int, int]:
        attention = layer.self_attn
        return attention.config.num_attention_heads // attention.num_key_value_groups, attention.head_dim

    last = _last_layers(model) if text_config(model).model_type.startswith("gemma4") else {}
    needed = {layer.self_attn.layer_type: heads(layer) for layer in assistant.model.layers}
    if any(kind not in last or heads(model.get_decoder().layers[last[kind]]) != own for kind, own in needed.items()):
        raise ValueError(
            f"This assistant reads the keys and values of a Gemma 4 model, and those of this {type(model).__name__} "
            "do not fit it: load the model that the assistant's card names."
        )
    return {kind: last[kind] for kind in needed}


def _private_copy(assistant: Any) -> Any:
    """It shares the weights' memory, and can be moved and set up without a change to the user's model."""
    if getattr(assistant, "is_quantized", False) or any(weight.is_meta for weight in assistant.parameters()):
        raise ValueError("An assistant cannot be quantised or offloaded: load it whole, on the model's device.")
    weights = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in assistant.parameters()}
    twin = remove_hook_from_module(copy.deepcopy(assistant, weights), recurse=True).eval()
    for layer in twin.model.layers:
        layer.self_attn.config._attn_implementation_internal = RAGGED_ATTENTION
    return twin
