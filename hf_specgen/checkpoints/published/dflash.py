"""Reads DFlash checkpoints in the formats of z-lab, speculators, DeepSpec and Transformers.

Reading the wrong hidden layer or shifting the block by one would lower acceptance without any error, so every setting
that is not understood is refused.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from ...hf.config import layer_count, text_config
from ...networks.assembly import assemble
from ...networks.dflash import DFlash, DFlashConfig
from ...utils.text import first_sentence
from .checkpoint import Checkpoint
from .common import check_depth, layer_config, vocabulary_and_weights

_Z_LAB_KEYS = {"target_layer_ids", "mask_token_id", "block_size", "causal"}
_TRANSFORMERS_NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}


def read_dflash(checkpoint: Checkpoint, model: Any) -> DFlash | None:
    config = checkpoint.config
    architectures = str(config.get("architectures"))
    names = {}
    if config.get("speculators_model_type") == "dflash":
        read = _speculators
    elif config.get("model_type") == "muse_glimmer_assistant":
        read, names = _transformers, _TRANSFORMERS_NAMES
    elif "Qwen3DSparkModel" in architectures:
        read = _deepspec
    elif "speculators_model_type" not in config and ("dflash_config" in config or "DFlashDraftModel" in architectures):
        read = _z_lab
    else:
        return None
    check_depth(checkpoint, layer_count(model))
    layers, own = read(checkpoint, model)
    size = checkpoint.setting(layers, "vocab_size", int, text_config(model).vocab_size)
    layer = layer_config(checkpoint, layers, head_norms=True)
    draft_size = checkpoint.setting(config, "draft_vocab_size", int, 32000 if read is _speculators else None)
    vocabulary, weights = vocabulary_and_weights(checkpoint, size, draft_size, read is not _speculators)
    found = DFlashConfig(layer, vocabulary, windows=_windows(checkpoint, layers), **own)
    if read is _z_lab:  # z-lab passes the window to FlashAttention, where it includes the query's own position
        found = replace(found, windows=[window and window - 1 for window in found.windows])
    if found.drafts < 1:
        raise checkpoint.unsupported(f"a `block_size` of {found.block_size}")
    return assemble(DFlash, found, weights, checkpoint.name, lambda name: names.get(name, name))


# The config section with the layer sizes, and fields of `DFlashConfig`.
FormatFields = tuple[Mapping[str, Any], dict[str, Any]]


def _z_lab(checkpoint: Checkpoint, model: Any) -> FormatFields:
    config = checkpoint.config
    own = checkpoint.setting(config, "dflash_config", dict, {})
    if unknown := sorted(key for key in own.keys() - _Z_LAB_KEYS if own[key]):
        raise checkpoint.unsupported(f"`dflash_config.{unknown[0]}`")
    count, depth = checkpoint.setting(config, "num_hidden_layers", int), layer_count(model)
    usual = [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]
    # As vLLM and SGLang serve it: sliding layers are causal within the block, unless it says otherwise.
    causal = checkpoint.setting(own, "causal", bool, checkpoint.setting(config, "is_causal", bool, None))
    if causal and None in _windows(checkpoint, config):
        raise checkpoint.unsupported("causal attention in a full layer")
    fields = _after_layers(checkpoint, {"target_layer_ids": usual, **config, **own})
    return config, {**fields, "causal_windows": causal is not False}


def _deepspec(checkpoint: Checkpoint, model: Any) -> FormatFields:
    for key in ("markov_rank", "enable_confidence_head"):
        if checkpoint.config.get(key):
            raise checkpoint.unsupported(f"DSpark's `{key}`")
    return checkpoint.config, {**_after_layers(checkpoint, checkpoint.config), "shifted": True}


def _transformers(checkpoint: Checkpoint, model: Any) -> FormatFields:
    from transformers import MuseGlimmerAssistantConfig  # it fills in the defaults

    try:
        config = MuseGlimmerAssistantConfig.from_dict(dict(checkpoint.config)).to_dict()
    except (StrictDataclassError, KeyError) as error:
        raise checkpoint.invalid(first_sentence(error).rstrip(":")) from error
    return config, _after_layers(checkpoint, config)


def _speculators(checkpoint: Checkpoint, model: Any) -> FormatFields:
    config = checkpoint.config
    return checkpoint.setting(config, "transformer_layer_config", dict), {
        "taps": checkpoint.setting(config, "aux_hidden_state_layer_ids", list),
        "block_size": checkpoint.setting(config, "block_size", int, 8),
        "mask_token": checkpoint.setting(config, "mask_token_id", int),
        "shifted": checkpoint.setting(config, "sample_from_anchor", bool, False),
        "windows_from_anchor": True,
        "causal_windows": not checkpoint.setting(config, "sliding_window_non_causal", bool, False),
    }


def _after_layers(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> dict[str, Any]:
    """For formats in which layer id i means the output of layer i, which is `hidden_states[i + 1]`."""
    return {
        "taps": [index + 1 for index in checkpoint.setting(settings, "target_layer_ids", list)],
        "block_size": checkpoint.setting(settings, "block_size", int),
        "mask_token": checkpoint.setting(settings, "mask_token_id", int),
    }


def _windows(checkpoint: Checkpoint, layers: Mapping[str, Any]) -> list[int | None]:
    count = checkpoint.setting(layers, "num_hidden_layers", int)
    kinds = layers.get("layer_types") or ["full_attention"] * count
    if not 0 < count == len(kinds) or set(kinds) - {"full_attention", "sliding_attention"}:
        raise checkpoint.unsupported(f"the `layer_types` {kinds} for {count} layers")
    return [checkpoint.setting(layers, "sliding_window", int) if "sliding" in kind else None for kind in kinds]
