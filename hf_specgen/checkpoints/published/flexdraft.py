"""Reads FlexDraft checkpoints in their authors' format."""

import re
from typing import Any

from ...hf.config import layer_count
from ...networks.assembly import assemble
from ...networks.flexdraft import FlexDraft, FlexDraftConfig
from .checkpoint import Checkpoint
from .common import LAYER_KEYS, layer_config, layer_windows, made_for_depth, vocabulary_and_weights
from .keys import refuse_unknown_keys

_SECTIONS = ("flexdraft_config", "dflash_config")  # the released checkpoint is reported to use the second
_OWN_KEYS = ("target_layer_ids", "enable_anchor_bias_logits", "anchor_bias_rank")
# The authors' class saves these, but runs the target's own.
_UNUSED = re.compile(r"norm\.weight|layers\.\d+\.(mlp\.(gate|up|down)_proj|(input|post_attention)_layernorm)\.weight")


def read_flexdraft(checkpoint: Checkpoint, model: Any) -> FlexDraft | None:
    config = checkpoint.config
    is_named = "FlexDraft" in str(config.get("architectures")) or _SECTIONS[0] in config
    if not is_named and "anchor_bias" not in str(config.get(_SECTIONS[1])):
        return None
    section = next((name for name in _SECTIONS if config.get(name)), _SECTIONS[0])
    own = checkpoint.setting(config, section, dict)
    refuse_unknown_keys(checkpoint, config, (*_SECTIONS, *LAYER_KEYS, "block_size", "num_target_layers"))
    refuse_unknown_keys(checkpoint, own, _OWN_KEYS, f"{section}.")
    made_for_depth(checkpoint, layer_count(model))
    first, layers = checkpoint.setting(own, "target_layer_ids", list)[0], len(layer_windows(checkpoint, config))
    if (block_size := checkpoint.setting(config, "block_size", int)) < 2:
        raise checkpoint.unsupported(f"a `block_size` of {block_size}")
    vocabulary, weights = vocabulary_and_weights(checkpoint, checkpoint.setting(config, "vocab_size", int), None, True)
    calibrates = checkpoint.setting(own, "enable_anchor_bias_logits", bool, False)
    rank = checkpoint.setting(own, "anchor_bias_rank", int, 256) * calibrates
    found = FlexDraftConfig(layer_config(checkpoint, config, True), vocabulary, first, layers, block_size, rank)
    used = {name: one for name, one in weights.items() if not _UNUSED.fullmatch(name)}
    return assemble(FlexDraft, found, used, checkpoint.name)
