"""Reads a model's multi-token-prediction head from its own checkpoint, in which Transformers leaves it behind."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hf.config import layer_count, text_config
from ...hf.placement import input_device
from ...hf.pretrained import file_finder
from ...hf.ragged_attention import RAGGED_ATTENTION
from ...networks.assembly import refuse_tensors
from ...networks.mtp import MtpConfig, MtpHead
from ...networks.vocabulary import VocabularyConfig
from .checkpoint import Checkpoint

_COPIES = ("embed_tokens.weight", "shared_head.head.weight")  # of the model's own
_SCALES = "_scale_inv"


class Layout(NamedTuple):
    """The names of a head's tensors. `{depth}` stands for the number of the model's layers."""

    prefix: str
    fc: str
    embedding_norm: str
    state_norm: str
    norm: str
    layer: str = ""
    state_first: bool = False


LAYOUTS = (
    # Qwen3.5 and Qwen3-Next
    Layout("mtp.", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "layers.0."),
    # DeepSeek-V3 and GLM-4.5
    Layout("model.layers.{depth}.", "eh_proj", "enorm", "hnorm", "shared_head.norm"),
    # MiMo
    Layout("model.mtp_layers.0.", "input_proj", "token_layernorm", "hidden_layernorm", "final_layernorm", "", True),
)


def own_checkpoint(model: Any, **hub: Any) -> Checkpoint:
    """The files from which the model was loaded, in the same revision."""
    name, revision = model.name_or_path, getattr(model.config, "_commit_hash", None)
    return Checkpoint(name, file_finder(name, **{"revision": revision, **hub}) if name else lambda _: None)


def layout_in(checkpoint: Checkpoint, model: Any) -> Layout | None:
    layouts = (one._replace(prefix=one.prefix.format(depth=layer_count(model))) for one in LAYOUTS)
    return next((one for one in layouts if f"{one.prefix}{one.fc}.weight" in checkpoint.files_by_tensor), None)


def read_mtp(checkpoint: Checkpoint, model: Any) -> MtpHead:
    if (layout := layout_in(checkpoint, model)) is None:
        raise _no_head(checkpoint)
    names = [name for name in checkpoint.files_by_tensor if name.startswith(layout.prefix)]
    names = [name for name in names if not name.endswith(_COPIES) and not _is_later_layer(name, layout)]
    tensors = _dequantised(checkpoint.read_only(names), checkpoint)
    weights = {name.removeprefix(layout.prefix): one.to(model.dtype) for name, one in tensors.items()}
    width = text_config(model).hidden_size
    shapes = {layout.fc: (width, 2 * width), layout.embedding_norm: (width,), layout.state_norm: (width,)}
    own = {f"{name}.weight": shape for name, shape in shapes.items()}
    refuse_tensors(
        checkpoint.name,
        missing=[layout.prefix + name for name in own if name not in weights],
        misshapen=[layout.prefix + name for name in own if name in weights and weights[name].shape != own[name]],
    )
    parts = [weights.pop(name) for name in own]
    vocabulary = VocabularyConfig(text_config(model).vocab_size, scaled_embedding=True, biased_head=True)
    config = MtpConfig(vocabulary, [layer_count(model)], layout.state_first)
    head = MtpHead(config, _one_layer(checkpoint, model, layout, weights), *parts)
    return head.requires_grad_(False).eval().to(input_device(model))


def _no_head(checkpoint: Checkpoint) -> ValueError:
    remedy = "use the source 'auto'"
    if not checkpoint.files_by_tensor:
        cause = f"no safetensors files were found at {checkpoint.name!r}" if checkpoint.name else "it has none"
        return ValueError(
            f"The source 'mtp' reads the checkpoint that the model was loaded from, and {cause}: load it by name, and "
            f"pass any `token`, `subfolder` or `cache_dir` here too, or {remedy}."
        )
    if other := next((name for name in checkpoint.files_by_tensor if "mtp" in name or "eh_proj" in name), None):
        return ValueError(
            f"{checkpoint.name!r} has a multi-token-prediction head in a layout that hf_specgen lacks ({other}): "
            f"{remedy}, or Transformers' own `use_mtp=True`."
        )
    return ValueError(
        f"{checkpoint.name!r} holds no multi-token-prediction head, which fine-tuning often drops: {remedy}."
    )


def _is_later_layer(name: str, layout: Layout) -> bool:
    """The first layer drafts every depth."""
    return bool(layout.layer) and name.startswith(f"{layout.prefix}layers.") and layout.layer not in name


def _dequantised(tensors: dict[str, Tensor], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """FP8 checkpoints have a scale for each block of a matrix. Any other kind of quantisation is refused later."""
    block = (checkpoint.config.get("quantization_config") or {}).get("weight_block_size") or (128, 128)
    for name in [name for name in tensors if name + _SCALES in tensors]:
        weight, scales = tensors[name], tensors.pop(name + _SCALES).float()
        scales = scales.repeat_interleave(block[0], dim=-2).repeat_interleave(block[1], dim=-1)
        tensors[name] = (weight.float() * scales[..., : weight.shape[-2], : weight.shape[-1]]).bfloat16()
    refuse_tensors(
        checkpoint.name,
        misshapen=[
            f"{name} (quantised)"
            for name, one in tensors.items()
            if one.element_size() < 2 or not one.is_floating_point()
        ],
    )
    return tensors


def _one_layer(checkpoint: Checkpoint, model: Any, layout: Layout, weights: dict[str, Tensor]) -> Any:
    """The model's own decoder class builds the layer, so Transformers also brings experts into its own form."""
    config = copy.deepcopy(text_config(model))
    has_experts = any(".experts." in name for name in weights)
    changes = {
        **{"num_hidden_layers": 1, "vocab_size": 1, "layer_types": ["full_attention"]},
        **{"first_k_dense_replace": int(not has_experts), "mlp_layer_types": ["sparse" if has_experts else "dense"]},
        **{"mlp_only_layers": [] if has_experts else [0], "decoder_sparse_step": 1},
        "num_nextn_predict_layers": 0,  # MiMo's own decoder class would build a head too
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    vars(config).update({name: value for name, value in changes.items() if name in vars(config)})
    vars(config).pop("quantization_config", None)
    state = {
        "norm.weight" if name == f"{layout.norm}.weight" else f"layers.0.{name.removeprefix(layout.layer)}": one
        for name, one in weights.items()
    }
    state["embed_tokens.weight"] = torch.zeros(1, config.hidden_size)
    decoder, report = type(model.get_decoder()).from_pretrained(
        None, config=config, state_dict=state, dtype=model.dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )

    def in_file(names: Any) -> list[str]:
        inner = (
            name.replace("layers.0.", layout.layer) if name != "norm.weight" else f"{layout.norm}.weight"
            for name in names
        )
        return sorted(layout.prefix + name for name in inner)

    mismatched = (name for name, *_ in report["mismatched_keys"])
    refuse_tensors(checkpoint.name, *map(in_file, (report["missing_keys"], report["unexpected_keys"], mismatched)))
    decoder.config._attn_implementation_internal = RAGGED_ATTENTION
    return decoder
