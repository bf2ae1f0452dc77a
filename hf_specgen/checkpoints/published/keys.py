"""Refuses the keys of a config that no reader knows. One that changed the maths would only lower acceptance."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from .checkpoint import Checkpoint

_HARMLESS = re.compile(
    "|".join(
        [
            # Records of how it was made, trained and stored.
            r"_.*|.*(version|dtype|name_or_path|model_type)|architectures|auto_map|speculators_config|torchscript",
            r".*(dropout|loss|_requires_grad|gradient_checkpointing).*|initializer_range|pretraining_tp|num_anchors",
            r"ttt_length|train(ing)?_.*|use_bfloat16|tf_legacy_loss|pruned_heads|task_specific_params|finetuning_task",
            r"prefix|tokenizer_class|(is|add)_(decoder|cross_attention)|tie_(word_embeddings|encoder_decoder)",
            # The target's own settings, which these configs are copied from.
            r".*_token_(ids?|index)|max_window_layers|use_sliding_window|sliding_window(_pattern)?|use_mrope",
            r"linear_.*|full_attention_interval|mtp_.*|num_nextn_predict_layers|num_kv_shared_layers",
            r"vocab_size_per_layer_input|use_bidirectional_attention|cache_implementation|attention_chunk_size",
            # These add or change tensors, so the check of the tensors finds them if they are in use.
            r".*(expert|router|moe).*|decoder_sparse_step|mlp_only_layers|norm_topk_prob|attn_output_gate",
            r"(mlp_|qkv_)?bias|num_aux_hidden_states|draft_num_hidden_layers|target_hidden_size|use_double_wide_mlp",
        ]
    )
)
# Switches of other programs that we have only in this position.
_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "is_neox_style": True,
    "parallel_draft_step": 1,
    "attention_value_scale": 1,
}


def refuse_unknown_keys(
    checkpoint: Checkpoint, settings: Mapping[str, Any], known: Collection[str], under: str = ""
) -> None:
    """A key whose value is empty, 0 or false switches nothing on. `under` names the section, with a dot."""
    general = {*vars(PreTrainedConfig()), *vars(GenerationConfig()), *known, *checkpoint.ignored}
    for key, value in settings.items():
        if key in general or under + key in general or value is None:
            continue
        if value != _FIXED[key] if key in _FIXED else value and not _HARMLESS.fullmatch(key):
            raise ValueError(
                f"{checkpoint.name!r} sets `{under}{key}` to {json.dumps(value, default=repr)[:60]}, which hf_specgen "
                f"does not apply: choose another drafter or, if that changes no draft, pass `ignore_keys={[key]}`."
            )
