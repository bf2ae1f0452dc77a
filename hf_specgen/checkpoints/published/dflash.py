"""Reads DFlash, DFlash 2 and DSpark checkpoints in the formats of z-lab, speculators, DeepSpec and Transformers.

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
from . import dflash_variants as variants
from .checkpoint import Checkpoint
from .common import LAYER_KEYS, layer_config, layer_windows, made_for_depth, vocabulary_and_weights
from .keys import refuse_unknown_keys

_KEYS = (
    *("target_layer_ids", "aux_hidden_state_layer_ids", "mask_token_id", "block_size", "sample_from_anchor"),
    "sliding_window_non_causal",
    *("draft_vocab_size", "num_target_layers", *variants.KEYS),
)
_NATIVE_KEYS = ("causal", "is_causal", "use_swa", "swa_window_size")
_TRANSFORMERS_NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {
        "sliding_window_non_causal": True,
        **{"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
    },
    "dspark": {
        "sample_from_anchor": True,
        **{"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True},
    },
}
# The settings with the layer sizes, those of the method, and fields of `DFlashConfig`.
Format = tuple[Mapping[str, Any], Mapping[str, Any], dict[str, Any]]


def read_dflash(checkpoint: Checkpoint, model: Any) -> DFlash | None:
    config, names = checkpoint.config, {}
    architectures = str(config.get("architectures"))
    is_gemma = "Gemma4DSparkModel" in architectures
    if str(config.get("speculators_model_type")) in _SPECULATORS_DEFAULTS:
        read = _speculators
    elif "speculators_model_type" in config:
        return None
    elif config.get("model_type") == "muse_glimmer_assistant":
        read, names = _transformers, _TRANSFORMERS_NAMES
    elif "Qwen3DSparkModel" in architectures or is_gemma:
        read = _deepspec
    elif "dflash_config" in config or "DFlashDraftModel" in architectures or "DFlash2DraftModel" in architectures:
        read = _z_lab
    else:
        return None
    layers, own, fields = read(checkpoint, made_for_depth(checkpoint, layer_count(model)))
    sections = ("dflash_config", "transformer_layer_config")
    keys = (*_KEYS, *_NATIVE_KEYS * (read in (_z_lab, _deepspec)))
    refuse_unknown_keys(checkpoint, config, (*keys, *LAYER_KEYS, *sections, *variants.GEMMA_KEYS * is_gemma))
    for section, known in zip(sections, (keys * (read is _z_lab), LAYER_KEYS), strict=True):
        refuse_unknown_keys(checkpoint, checkpoint.setting(config, section, dict, {}), known, f"{section}.")

    size = checkpoint.setting(layers, "vocab_size", int, text_config(model).vocab_size)
    layer = variants.gemma_layer(checkpoint) if is_gemma else layer_config(checkpoint, layers, head_norms=True)
    draft_size = checkpoint.setting(own, "draft_vocab_size", int, 32000 if read is _speculators else None)
    vocabulary, weights = vocabulary_and_weights(checkpoint, size, draft_size, read is not _speculators)
    if read is _z_lab:  # its authors' PyTorch code, vLLM and SGLang all take the embedding's bare weights
        vocabulary = replace(vocabulary, scaled_embedding=False)
    found = DFlashConfig(layer, vocabulary, **{"windows": layer_windows(checkpoint, layers), **fields})
    if found.drafts < 1:
        raise checkpoint.unsupported(f"a `block_size` of {found.block_size}")
    found = variants.with_variants(checkpoint, own, found, weights)
    return assemble(DFlash, found, weights, checkpoint.name, lambda name: names.get(name, name))


def _z_lab(checkpoint: Checkpoint, depth: int) -> Format:
    config = checkpoint.config
    inner = checkpoint.setting(config, "dflash_config", dict, {})
    own = {**config, **{key: value for key, value in inner.items() if value is not None}}
    count = checkpoint.setting(config, "num_hidden_layers", int)
    usual = [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]
    fields = _after_layers(checkpoint, {"target_layer_ids": usual, **own})
    return config, own, fields | _native_attention(checkpoint, own, shifted=False)


def _deepspec(checkpoint: Checkpoint, depth: int) -> Format:
    config = checkpoint.config
    return config, config, _after_layers(checkpoint, config) | _native_attention(checkpoint, config, shifted=True)


def _native_attention(checkpoint: Checkpoint, own: Mapping[str, Any], shifted: bool) -> dict[str, Any]:
    """As vLLM serves it: only the layers that `layer_types` calls sliding are causal, unless it says otherwise."""
    causal = checkpoint.setting(own, "is_causal", bool, checkpoint.setting(own, "causal", bool, None))
    own = {**own, "sliding_window": own.get("swa_window_size") or own.get("sliding_window")}
    windows = layer_windows(checkpoint, own)
    is_listed = any(windows)
    if checkpoint.setting(own, "use_swa", bool, False) and not is_listed:
        windows = [checkpoint.setting(own, "sliding_window", int)] * len(windows)
    return {
        "windows": [window and window - 1 for window in windows],  # theirs includes the query's own position
        "causal_windows": is_listed if causal is None else causal,
        "causal_full": bool(causal),
        "shifted": checkpoint.setting(own, "sample_from_anchor", bool, shifted),
    }


def _transformers(checkpoint: Checkpoint, depth: int) -> Format:
    from transformers import MuseGlimmerAssistantConfig  # it fills in the defaults

    try:
        config = MuseGlimmerAssistantConfig.from_dict(dict(checkpoint.config)).to_dict()
    except (StrictDataclassError, KeyError) as error:
        raise checkpoint.invalid(first_sentence(error).rstrip(":")) from error
    return config, config, _after_layers(checkpoint, config)


def _speculators(checkpoint: Checkpoint, depth: int) -> Format:
    own = _SPECULATORS_DEFAULTS[checkpoint.config["speculators_model_type"]] | checkpoint.config
    fields = {
        "taps": checkpoint.setting(own, "aux_hidden_state_layer_ids", list),
        "block_size": checkpoint.setting(own, "block_size", int, 8),
        "mask_token": checkpoint.setting(own, "mask_token_id", int),
        "shifted": checkpoint.setting(own, "sample_from_anchor", bool, False),
        "windows_from_anchor": True,
        "causal_windows": not checkpoint.setting(own, "sliding_window_non_causal", bool, False),
    }
    return checkpoint.setting(own, "transformer_layer_config", dict), own, fields


def _after_layers(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> dict[str, Any]:
    """For formats in which layer id i means the output of layer i, which is `hidden_states[i + 1]`."""
    return {
        "taps": [index + 1 for index in checkpoint.setting(settings, "target_layer_ids", list)],
        "block_size": checkpoint.setting(settings, "block_size", int),
        "mask_token": checkpoint.setting(settings, "mask_token_id", int),
    }
