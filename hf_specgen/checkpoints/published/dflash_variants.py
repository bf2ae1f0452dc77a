"""The settings with which published checkpoints go beyond plain DFlash, whichever format they are in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...networks.dflash import DFlashConfig
from ...networks.dspark import MARKOV_KINDS
from ...networks.layers import LayerConfig
from .checkpoint import Checkpoint, load_file
from .common import layer_config

KEYS = (
    *("final_logit_softcapping", "output_multiplier", "logit_scale", "input_embedding_scale", "is_neox_style"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
)
GEMMA_KEYS = (
    "hidden_activation",
    "attention_k_eq_v",
    "global_head_dim",
    "num_global_key_value_heads",
    "per_layer_config",
)
MASK_FILE = "mask_embedding.pt"


def with_variants(
    checkpoint: Checkpoint, own: Mapping[str, Any], config: DFlashConfig, weights: dict[str, Tensor]
) -> DFlashConfig:
    """It also brings `weights` into our form."""

    def number(key: str, default: float) -> float:
        return checkpoint.setting(own, key, float, default)

    width = config.layer.hidden_size
    vocabulary = replace(
        config.vocabulary,
        embedding_scale=number("input_embedding_scale", 1.0) * (width**0.5 if config.layer.is_gemma else 1),
        logit_scale=number("output_multiplier", 1.0) * number("logit_scale", 1.0),
        logit_cap=max(number("final_logit_softcapping", 0), 0) or None,
    )
    if not checkpoint.setting(own, "is_neox_style", bool, True):
        _pair_halves(weights, config.layer.head_dim)
    if (mask := _mask_embedding(checkpoint, config.mask_token)) is not None:
        weights["mask_embedding"] = mask
    dflash2, dspark = _dflash2(checkpoint, own, width), dspark_heads(checkpoint, own, width)
    if dflash2.get("selector_rank") and dspark:
        raise checkpoint.unsupported("both DFlash 2's selector and DSpark's heads")
    return replace(config, vocabulary=vocabulary, own_mask="mask_embedding" in weights, **dflash2, **dspark)


def _dflash2(checkpoint: Checkpoint, own: Mapping[str, Any], width: int) -> dict[str, Any]:
    found = {}
    if size := checkpoint.setting(own, "conv_kernel_size", int, 0):
        found = {"conv_size": size, "conv_group": checkpoint.setting(own, "conv_group_size", int)}
        if not found["conv_group"] or width % found["conv_group"]:
            raise checkpoint.invalid("`conv_group_size` does not divide `hidden_size`")
    if rank := checkpoint.setting(own, "selector_rank", int, 0):
        top_k = checkpoint.setting({"selector_top_k": own.get("selector_top_k") or None}, "selector_top_k", int)
        found |= {"selector_rank": rank, "selector_top_k": top_k}
    return found


def dspark_heads(checkpoint: Checkpoint, own: Mapping[str, Any], width: int) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if rank := checkpoint.setting(own, "markov_rank", int, 0):
        found = {"markov_rank": rank, "markov_kind": checkpoint.setting(own, "markov_head_type", str, "vanilla")}
        if found["markov_kind"] not in MARKOV_KINDS:
            raise checkpoint.unsupported(f"the `markov_head_type` {found['markov_kind']!r}")
    if checkpoint.setting(own, "enable_confidence_head", bool, False):
        found["confidence_inputs"] = width + rank * checkpoint.setting(own, "confidence_head_with_markov", bool, False)
    return found


def _pair_halves(weights: dict[str, Tensor], head_size: int) -> None:
    """Its RoPE pairs neighbouring channels, and ours those half a head apart. The new order keeps each score."""
    order = torch.arange(head_size).view(-1, 2).T.flatten()
    for name, weight in weights.items():
        is_rotated = any(f".self_attn.{part}" in name for part in ("q_proj", "k_proj", "q_norm", "k_norm"))
        if is_rotated and weight.ndim and len(weight) % head_size == 0:  # otherwise it is refused later, by name
            weights[name] = weight.unflatten(0, (-1, head_size))[:, order].flatten(0, 1)


def _mask_embedding(checkpoint: Checkpoint, token: int) -> Tensor | None:
    if (path := checkpoint.find(MASK_FILE)) is None:
        return None
    content = load_file(path)
    content = content if isinstance(content, dict) else {"embedding": content}
    if not isinstance(content.get("embedding"), Tensor) or content.get("mask_token_id", token) != token:
        raise ValueError(f"{str(path)!r} holds no `embedding` for the mask token {token}: use this checkpoint's own.")
    return content["embedding"].flatten()


def gemma_layer(checkpoint: Checkpoint) -> LayerConfig:
    """Releases of Transformers store the sizes of Gemma's heads under different keys, so the tensors give them."""
    config, tensors = checkpoint.config, checkpoint.tensors
    if (activation := config.get("hidden_activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise checkpoint.unsupported(f"the activation {activation!r}")
    sizes = {}
    norm, keys = (tensors.get(f"layers.0.self_attn.{name}.weight") for name in ("k_norm", "k_proj"))
    if norm is not None and keys is not None and norm.numel() and keys.ndim:
        sizes = {"head_dim": norm.numel(), "num_key_value_heads": len(keys) // norm.numel()}
    layer = layer_config(checkpoint, config | sizes, head_norms=True)
    return replace(layer, is_gemma=True, keys_as_values=checkpoint.setting(config, "attention_k_eq_v", bool, False))
