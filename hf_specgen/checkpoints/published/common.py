"""Code shared by the readers of drafting networks."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...networks.layers import LayerConfig, Rotary
from ...networks.vocabulary import VocabularyConfig
from .checkpoint import Checkpoint

logger = logging.getLogger(__name__)
LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act"),
    *("num_hidden_layers", "layer_types", "rms_norm_eps", "attention_bias", "vocab_size", "max_position_embeddings"),
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"),
)
_VERIFIER_COPIES = ("verifier_norm.weight", "verifier_lm_head.weight")


def layer_config(
    checkpoint: Checkpoint, settings: Mapping[str, Any], head_norms: bool, may_rotate_part: bool = False
) -> LayerConfig:
    def size(key: str, *default: int) -> int:
        return checkpoint.setting({key: settings.get(key) or None}, key, int, *default)

    if (activation := settings.get("hidden_act", "silu")) != "silu":
        raise checkpoint.unsupported(f"the activation {activation!r}")
    width, heads = size("hidden_size"), size("num_attention_heads")
    config = LayerConfig(
        width,
        size("intermediate_size"),
        heads,
        size("num_key_value_heads", heads),
        size("head_dim", width // heads),
        checkpoint.setting(settings, "rms_norm_eps", float, 1e-6),
        _rope(checkpoint, settings),
        size("max_position_embeddings", 32768),
        checkpoint.setting(settings, "attention_bias", bool, False),
        head_norms,
    )
    rope = config.rope_parameters
    share = checkpoint.setting({**settings, **rope}, "partial_rotary_factor", float, 1.0)
    if share != 1 and rope["rope_type"] != "proportional":  # that kind gives the other channels a frequency of 0
        if not (may_rotate_part and 0 < share < 1):
            raise checkpoint.unsupported("a `partial_rotary_factor`")
        config = config.rotating(share)
    if config.num_attention_heads % config.num_key_value_heads:
        raise checkpoint.invalid("`num_key_value_heads` does not divide `num_attention_heads`")
    try:
        Rotary(config)
    except (KeyError, TypeError, StrictDataclassError) as error:
        raise checkpoint.invalid(f"its rotary settings {config.rope_parameters} are incomplete") from error
    return config


def _rope(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE settings in the format of Transformers 5, converted from the older format if necessary."""
    rope = checkpoint.setting(settings, "rope_parameters", dict, None)
    rope = dict(rope or checkpoint.setting(settings, "rope_scaling", dict, {}))
    if by_kind := [rope[kind] for kind in settings.get("layer_types") or ["full_attention"] if kind in rope]:
        if any(one != by_kind[0] for one in by_kind):
            raise checkpoint.unsupported("different rotary settings for its kinds of layers")
        rope = by_kind[0]
    # M-RoPE differs from the usual kind only in the positions of images.
    rope = {key: value for key, value in rope.items() if not key.startswith("mrope")}
    kind = rope.pop("type", None) or rope.get("rope_type") or "default"
    kind = "default" if kind == "mrope" else kind
    if kind != "default" and kind not in ROPE_INIT_FUNCTIONS:
        raise checkpoint.unsupported(f"rotary positions of the type {kind!r}")
    theta = checkpoint.setting({**settings, **rope}, "rope_theta", float, 10000.0)
    return {**rope, "rope_type": kind, "rope_theta": theta}


def layer_windows(checkpoint: Checkpoint, layers: Mapping[str, Any]) -> list[int | None]:
    count = checkpoint.setting(layers, "num_hidden_layers", int)
    kinds = layers.get("layer_types") or ["full_attention"] * count
    if not 0 < count == len(kinds) or set(kinds) - {"full_attention", "sliding_attention"}:
        raise checkpoint.unsupported(f"the `layer_types` {kinds} for {count} layers")
    return [checkpoint.setting(layers, "sliding_window", int) if "sliding" in kind else None for kind in kinds]


def vocabulary_and_weights(
    checkpoint: Checkpoint, size: int, draft_size: int | None, calls_target_modules: bool = False
) -> tuple[VocabularyConfig, dict[str, Tensor]]:
    """The vocabulary's configuration, and the weights without those that are redundant.

    `calls_target_modules` is for formats whose own implementation calls the target's embedding and head modules, so
    that the embedding's scale and the head's bias apply. The other formats use only the weight matrices.
    """
    weights = {
        name: one
        for name, one in checkpoint.tensors.items()
        if name not in _VERIFIER_COPIES and not name.endswith("rotary_emb.inv_freq")
    }
    members = weights.pop("t2d", None)
    if draft_size in (None, size):
        draft_size = None
        weights.pop("d2t", None)
    elif (offsets := weights.get("d2t")) is not None and offsets.shape == (draft_size,):
        tokens = offsets.long() + torch.arange(draft_size)
        if tokens.min() < 0 or tokens.max() >= size:
            raise ValueError(f"The tensor d2t of {checkpoint.name!r} leaves the vocabulary: it must hold offsets.")
        if members is not None and (members.shape != (size,) or not members.nonzero()[:, 0].equal(tokens.sort()[0])):
            raise ValueError(
                f"The tensors d2t and t2d of {checkpoint.name!r} disagree: they must name the same tokens."
            )
    owns = ("embed_tokens.weight" in weights, "lm_head.weight" in weights)
    return VocabularyConfig(size, draft_size, *owns, calls_target_modules, calls_target_modules), weights


def made_for_depth(checkpoint: Checkpoint, depth: int) -> int:
    """Some configs count the target's layers wrongly, so another number is no proof of another model."""
    if (made_for := checkpoint.setting(checkpoint.config, "num_target_layers", int, depth)) != depth:
        logger.warning(
            "%r says that it was made for a model of %d layers, and this one has %d. If few drafts are accepted, load "
            "the model that its card names.",
            *(checkpoint.name, made_for, depth),
        )
    return made_for
