"""Reads EAGLE-3 checkpoints in the format of speculators, or the "flat" one of its authors, SpecForge and DeepSpec."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...hf.config import layer_count
from ...networks.assembly import assemble
from ...networks.eagle3 import Eagle3, Eagle3Config
from .checkpoint import Checkpoint
from .common import LAYER_KEYS, layer_config, made_for_depth, vocabulary_and_weights
from .keys import refuse_unknown_keys

logger = logging.getLogger(__name__)
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_TAPS = "eagle_aux_hidden_state_layer_ids"
_INNER_KEYS = (*_SWITCHES, _TAPS, "use_aux_norm")
_KEYS = (*_INNER_KEYS, "target_layer_ids", "draft_vocab_size", "logit_scale", "num_target_layers")
_AUX_NORMS = {f"fc_norm.{index}.": f"aux_norm_{name}." for index, name in enumerate(("low", "mid", "high"))}


def read_eagle3(checkpoint: Checkpoint, model: Any) -> Eagle3 | None:
    config = checkpoint.config
    is_flat = config.get("speculators_model_type") != "eagle3"
    if is_flat and not _is_flat(checkpoint):
        return None
    if "Gemma4Eagle3Model" in str(config.get("architectures")):
        raise checkpoint.unsupported("Gemma 4's layers in EAGLE-3")
    layers = config if is_flat else checkpoint.setting(config, "transformer_layer_config", dict)
    inner = checkpoint.setting(config, "eagle_config", dict, {})
    refuse_unknown_keys(checkpoint, config, (*_KEYS, *LAYER_KEYS, "eagle_config", "transformer_layer_config"))
    refuse_unknown_keys(checkpoint, inner, _INNER_KEYS, "eagle_config.")
    if not is_flat:
        refuse_unknown_keys(checkpoint, layers, LAYER_KEYS, "transformer_layer_config.")
    if checkpoint.setting(layers, "num_hidden_layers", int, 1) != 1:
        raise checkpoint.unsupported("more than one EAGLE-3 layer")
    # A flat configuration keeps the target's `model_type`, whatever its own layer is.
    has_norms = any("q_norm" in name for name in checkpoint.tensors)
    layer = layer_config(checkpoint, layers, has_norms if is_flat else layers.get("model_type", "qwen3") == "qwen3")
    size = checkpoint.setting(layers, "vocab_size", int)
    draft_size = checkpoint.setting(config, "draft_vocab_size", int, None if is_flat else 32000)
    vocabulary, weights = vocabulary_and_weights(checkpoint, size, draft_size)
    is_sliding = "sliding_attention" in (layers.get("layer_types") or ())
    found = Eagle3Config(
        layer,
        replace(vocabulary, logit_scale=checkpoint.setting(config, "logit_scale", float, 1.0)),
        _taps(checkpoint, inner, layer_count(model)),
        checkpoint.setting(config, "target_hidden_size", int, layer.hidden_size),
        **_switches(checkpoint, {**config, **inner}, is_flat),
        window=checkpoint.setting(layers, "sliding_window", int) if is_sliding else None,
    )
    names = {"layers.0.": "midlayer.", **_AUX_NORMS}
    names = {ours: theirs for ours, theirs in names.items() if any(name.startswith(theirs) for name in weights)}

    def name_in_file(name: str) -> str:
        return next((theirs + name.removeprefix(ours) for ours, theirs in names.items() if name.startswith(ours)), name)

    return assemble(Eagle3, found, weights, checkpoint.name, name_in_file)


def _taps(checkpoint: Checkpoint, inner: Mapping[str, Any], depth: int) -> list[int]:
    """Only the first of these lists counts from the embedding. An empty one means the usual layers."""
    made_for_depth(checkpoint, depth)
    for settings, key, shift in (
        (checkpoint.config, _TAPS, 0),
        (inner, _TAPS, 1),
        (checkpoint.config, "target_layer_ids", 1),
    ):
        if settings.get(key) not in (None, []):
            return [index + shift for index in checkpoint.setting(settings, key, list)]
    return [2, depth // 2, depth - 3]


def _switches(checkpoint: Checkpoint, settings: Mapping[str, Any], is_flat: bool) -> dict[str, bool]:
    if not is_flat and settings.get("norm_before_residual") is None:
        logger.warning(
            "%r does not set `norm_before_residual`. It is taken as false, as speculators does, whereas vLLM takes "
            "true. If few drafts are accepted, set it in config.json.",
            checkpoint.name,
        )
    found = {name: checkpoint.setting(settings, name, bool, False) for name in _SWITCHES}
    return found | {"fc_norm": found["fc_norm"] or checkpoint.setting(settings, "use_aux_norm", bool, False)}


def _is_flat(checkpoint: Checkpoint) -> bool:
    """Whether this is EAGLE-3 in the flat format, whose config can look like that of a one-layer Llama."""
    config = checkpoint.config
    if "speculators_model_type" in config:
        return False
    if "draft_vocab_size" in config or "Eagle3" in str(config.get("architectures")):
        return True
    try:
        return config.get("num_hidden_layers") == 1 and any("hidden_norm" in name for name in checkpoint.tensors)
    except (OSError, ValueError):  # loading it as a language model will say what is wrong
        return False
