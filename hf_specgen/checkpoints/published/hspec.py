"""Reads H-Spec checkpoints, which speculators calls `mamba_attn_hybrid`."""

from typing import Any

from ...networks.assembly import assemble
from ...networks.hspec import SUBLAYERS, HSpec, HSpecConfig
from ...networks.mamba import MambaConfig
from .checkpoint import Checkpoint
from .common import LAYER_KEYS, layer_config, layer_windows, vocabulary_and_weights
from .dflash_variants import dspark_heads
from .keys import refuse_unknown_keys

_MAMBA = {"mamba_num_heads": 64, "mamba_head_dim": 64, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_conv_kernel": 4}
_KEYS = (
    *("transformer_layer_config", "draft_vocab_size", "block_size", "mask_token_id", "sample_from_anchor"),
    *("latent_fusion_layer_ids", "attn_kv_layer_ids", "block_pattern", "sliding_window_non_causal", "use_qk_norm"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov", "mamba_seed_mode"),
    *_MAMBA,
    # The drafter makes no use of these.
    *("mamba_expand", "aux_hidden_state_layer_ids", "verifier_layer_prefix", "max_anchors"),
)


def read_hspec(checkpoint: Checkpoint, model: Any) -> HSpec | None:
    config = checkpoint.config
    if config.get("speculators_model_type") != "mamba_attn_hybrid":
        return None
    layers = checkpoint.setting(config, "transformer_layer_config", dict)
    refuse_unknown_keys(checkpoint, config, _KEYS)
    refuse_unknown_keys(checkpoint, layers, LAYER_KEYS, "transformer_layer_config.")
    pattern, kv_layers = _pattern(checkpoint), checkpoint.setting(config, "attn_kv_layer_ids", list)
    windows = layer_windows(checkpoint, layers)
    if not pattern.count("attention") == len(kv_layers) == len(windows):
        raise checkpoint.invalid("`block_pattern`, `attn_kv_layer_ids` and `num_hidden_layers` disagree")
    if (mode := config.get("mamba_seed_mode", "shared")) != "shared" and pattern.count("mamba") > 1:
        raise checkpoint.unsupported(f"the `mamba_seed_mode` {mode!r}")
    mamba = MambaConfig(*(checkpoint.setting(config, key, int, default) for key, default in _MAMBA.items()))
    if not all(vars(mamba).values()) or mamba.heads % mamba.groups:
        raise checkpoint.invalid("its Mamba sizes do not fit together")
    layer = layer_config(
        checkpoint, layers, checkpoint.setting(config, "use_qk_norm", bool, True), may_rotate_part=True
    )
    sizes = checkpoint.setting(layers, "vocab_size", int), checkpoint.setting(config, "draft_vocab_size", int, 32000)
    vocabulary, weights = vocabulary_and_weights(checkpoint, *sizes)
    found = HSpecConfig(
        layer,
        vocabulary,
        mamba,
        checkpoint.setting(config, "latent_fusion_layer_ids", list),
        checkpoint.setting(config, "block_size", int, 8),
        checkpoint.setting(config, "mask_token_id", int),
        pattern,
        kv_layers,
        windows,
        causal_windows=not checkpoint.setting(config, "sliding_window_non_causal", bool, False),
        shifted=checkpoint.setting(config, "sample_from_anchor", bool, False),
        **dspark_heads(checkpoint, config, layer.hidden_size),
    )
    if found.drafts < 1:
        raise checkpoint.unsupported(f"a `block_size` of {found.block_size}")
    return assemble(HSpec, found, weights, checkpoint.name)


def _pattern(checkpoint: Checkpoint) -> list[str]:
    given = checkpoint.config.get("block_pattern")
    pattern = (" ".join(map(str, given)) if isinstance(given, list) else str(given)).lower().split()
    if not pattern or set(pattern) - set(SUBLAYERS):
        raise checkpoint.invalid(f"`block_pattern` must list {', '.join(SUBLAYERS)}")
    return pattern
