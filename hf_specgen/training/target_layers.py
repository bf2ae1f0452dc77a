"""For networks that read the target's keys: attention that fits them, and starts as a copy of the target's."""

from typing import Any

import torch
from torch import Tensor, nn

from ..drafters.network.target_cache import check_keys, sample_keys
from ..hf.config import attention_windows, position_limit, text_config
from ..networks.layers import Attention, LayerConfig
from ..runner.layers import decoder_layers

REMEDY = "train dflash, eagle3 or specblock instead"


def readable_layers(model: Any) -> list[int]:
    """Those with full attention if it has any, since they hold the whole text."""
    keys = sample_keys(model)[1]
    # Some models, such as SmolLM3, leave out the rotation in a few layers.
    rotating = [layer for layer, (first, far) in keys.items() if (first - far).norm() > 0.01 * first.norm()]
    if not (found := rotating or list(keys)):
        raise ValueError(f"This {type(model).__name__} has no layer with ordinary keys and values: {REMEDY}.")
    return [layer for layer in found if attention_windows(model)[layer][1] is None] or found


def layer_like_target(model: Any, layers: list[int], inner: int) -> LayerConfig:
    """Its attention has the sizes and the rotary settings of these layers of the model."""
    config, keys = text_config(model), sample_keys(model)[1]
    if missing := [layer for layer in layers if layer not in keys]:
        raise ValueError(
            f"Layer {missing[0]} of this {type(model).__name__} has no ordinary keys and values: {REMEDY}."
        )
    groups, size = keys[layers[0]].shape[1:]
    rope = getattr(config, "rope_parameters", None) or {"rope_type": "default", "rope_theta": 10000.0}
    rope = rope.get(attention_windows(model)[layers[0]][0], rope)
    rope = {key: value for key, value in rope.items() if not key.startswith("mrope")}
    has_norms = _norm_gains(_attention(model, layers[0]), "k_norm", size) is not None
    width, heads, longest = config.hidden_size, config.num_attention_heads, min(position_limit(model), 131072)
    found = LayerConfig(width, inner, heads, groups, size, 1e-6, rope, longest, head_norms=has_norms)
    if (share := rope.get("partial_rotary_factor", 1)) != 1 and rope["rope_type"] != "proportional":
        found = found.rotating(share)
    check_keys(model, found, layers, REMEDY)
    return found


@torch.no_grad()
def copy_attention(own: Attention, model: Any, layer: int) -> None:
    """It copies each projection and norm that has the same name and shape."""
    theirs = _attention(model, layer)
    for name, module in own.named_children():
        if isinstance(module, nn.RMSNorm):
            weight = _norm_gains(theirs, name, len(module.weight))
        else:
            weight = getattr(getattr(theirs, name, None), "weight", None)
        if isinstance(module, nn.Linear | nn.RMSNorm) and weight is not None and weight.shape == module.weight.shape:
            module.weight.copy_(weight)


def _attention(model: Any, layer: int) -> Any:
    layers = decoder_layers(model)
    return None if layers is None else getattr(layers[layer], "self_attn", None)


def _norm_gains(attention: Any, name: str, size: int) -> Tensor | None:
    """Found by running the norm, since some store their gains minus one."""
    norm = getattr(attention, name, None)
    weight = getattr(norm, "weight", None)
    return norm.forward(torch.ones_like(weight)) if norm and weight is not None and weight.shape == (size,) else None
