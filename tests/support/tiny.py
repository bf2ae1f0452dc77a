"""Tiny random models of any type, made by shrinking the type's default configuration."""

import re
from functools import cache

import torch
import transformers

VOCABULARY = 96
WINDOW = 8
# The first pattern that matches a setting's whole name gives its value.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(num_|n_)(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth|num_blocks": 4,
    r"hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width": 64,
    r"(out|input|output)_(hidden|embedding)_size|attention_hidden_size|d_embed": 64,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|dff|n_inner|d_inner|dim_ff": 64,
    r"(swa_)?num_key_value_heads|num_kv_heads|kv_n_heads": 2,
    r"(swa_)?num_attention_heads|n_heads?|num_heads|(de|en)coder_attention_heads": 4,
    r"(swa_|global_|attention_)?head_dim|d_kv|d_head|dim_head|kv_channels|(swa_)?v_head_dim": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(kv|q|o)_lora_rank|hidden_size_per_layer_input|laurel_rank|index_head_dim|linear_(key|value)_head_dim": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_(tok|token)|moe_topk|moe_k|top_k_experts|index_n_heads|linear_num_(key|value)_heads": 2,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|mamba_n_groups|n_mamba_heads": 1,
    r"sliding_window(_size)?|attention_chunk_size|(attention_)?window_size|floor_scale": WINDOW,
    r"index_topk|keep_window_size": 20,
    r"(mamba_)?(d_state|chunk_size)|(ssm_)?state_size": 16,
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_dim|headdim)": 16,
    r"mamba_d_ssm": 128,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 512,
}
# Types whose sizes depend on each other in ways of their own.
EXTRA = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "reformer": {"axial_pos_embds_dim": (32, 32)},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"mamba_headdim": 16, "n_mamba_heads": 8, "hybrid_layer_ids": [1, 3]},
    "xmod": {"default_language": "en_XX"},
}


def tiny_config(model_type, **changes):
    return _shrink(transformers.AutoConfig.for_model(model_type), {**EXTRA.get(model_type, {}), **changes})


def _shrink(default, changes):
    settings = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    layers = getattr(default, "num_hidden_layers", None)
    for name, value in list(settings.items()):
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrink(value, {})
        elif size is not None and (
            type(value) is int or (value is None and re.search("experts|^head_dim|^num_key_value_heads", name))
        ):
            settings[name] = size
        elif isinstance(value, list | tuple) and len(value) == layers > 4:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            settings[name] = [size] * 4 if size is not None else (kinds * 4)[:4]
        elif re.search(r"token_i(d|ndex)$", name) and value is not None:
            settings[name] = {"pad": 0, "bos": 1, "eos": 2, "dec": 1}.get(name[:3], 3)
    if "qk_rope_head_dim" in settings:  # latent attention has no grouped heads
        settings.update(num_key_value_heads=4, **({"head_dim": 8} if "head_dim" in settings else {}))
        settings.pop("qk_head_dim", None)
    if "is_decoder" in settings and not settings.get("is_encoder_decoder"):
        settings["is_decoder"] = True
    for derived in ("per_layer_config", "ignore_keys_at_rope_validation"):
        settings.pop(derived, None)
    return type(default)(**{**settings, **changes})


def tiny_model(model_type="llama", seed=0, auto=transformers.AutoModelForCausalLM, **changes):
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        if (size := auto.from_config(config).num_parameters()) > 20_000_000:
            raise ValueError(f"still has {size:,} parameters")
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = auto.from_config(config, dtype=torch.float32).eval()
        # With the usual small weights a random model repeats one token, and any draft looks right.
        for name, weight in model.named_parameters():
            if weight.ndim >= 2 and "A_log" not in name:
                spread = 0.3 if re.search("embed|wte|wpe|shared", name) else 1.5 / weight.shape[-1] ** 0.5
                weight.data.normal_(0, spread)
    start = getattr(model.config, "decoder_start_token_id", 1) if config.is_encoder_decoder else None
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, decoder_start_token_id=start)
    return model


@cache
def shared_model(model_type, backend=None, **options):
    """Built and tried once for all drafters: make your own to change it."""
    model = tiny_model(model_type, **options)
    if backend:
        model.set_attn_implementation(backend)
    return model


def random_prompts(lengths=(12,), seed=0):
    """A left-padded batch."""
    ids = torch.randint(4, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}
