"""Reads EAGLE-3 checkpoints in the format of speculators, or the "flat" format of its authors and SpecForge."""

from typing import Any

from ...hf.config import layer_count
from ...networks.assembly import assemble
from ...networks.eagle3 import Eagle3, Eagle3Config
from .checkpoint import Checkpoint
from .common import layer_config, vocabulary_and_weights

_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_TAPS = "eagle_aux_hidden_state_layer_ids"


def read_eagle3(checkpoint: Checkpoint, model: Any) -> Eagle3 | None:
    config, depth = checkpoint.config, layer_count(model)
    is_flat = config.get("speculators_model_type") != "eagle3"
    if is_flat and not _is_flat(checkpoint):
        return None
    layers = config if is_flat else checkpoint.setting(config, "transformer_layer_config", dict)
    draft_size = checkpoint.setting(config, "draft_vocab_size", int, None if is_flat else 32000)
    after_layers = checkpoint.setting(checkpoint.setting(config, "eagle_config", dict, {}), _TAPS, list, [])
    taps = checkpoint.setting(config, _TAPS, list, [index + 1 for index in after_layers])
    prefix = "midlayer." if any(name.startswith("midlayer.") for name in checkpoint.tensors) else "layers.0."
    # A flat configuration keeps the target's `model_type`, whatever its own layer is.
    has_norms = any("q_norm" in name for name in checkpoint.tensors)
    head_norms = has_norms if is_flat else layers.get("model_type", "qwen3") == "qwen3"
    if checkpoint.setting(layers, "num_hidden_layers", int, 1) != 1:
        raise checkpoint.unsupported("more than one EAGLE-3 layer")
    if "sliding_attention" in (layers.get("layer_types") or ()):
        raise checkpoint.unsupported("a sliding window in EAGLE-3")
    layer = layer_config(checkpoint, layers, head_norms)
    size = checkpoint.setting(layers, "vocab_size", int)
    vocabulary, weights = vocabulary_and_weights(checkpoint, size, draft_size, calls_target_modules=False)
    # These checkpoints train their own head, so the target's cannot replace it.
    if not vocabulary.own_head and (is_flat or vocabulary.draft_size):
        raise ValueError(f"{checkpoint.name!r} lacks the tensor lm_head.weight: download it again.")
    found = Eagle3Config(
        layer,
        vocabulary,
        taps or [2, depth // 2, depth - 3],
        checkpoint.setting(config, "target_hidden_size", int, layer.hidden_size),
        *(checkpoint.setting(config, name, bool, False) for name in _SWITCHES),
    )
    return assemble(Eagle3, found, weights, checkpoint.name, lambda name: name.replace("layers.0.", prefix))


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
