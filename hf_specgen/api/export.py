"""A DFlash or EAGLE-3 drafter in the speculators format, which vLLM serves."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..checkpoints import check_destination
from ..drafters.dflash import DFlashDrafter
from ..drafters.eagle3 import Eagle3Drafter
from ..networks.dflash import DFlashConfig
from ..networks.eagle3 import Eagle3Config
from ..networks.layers import LayerConfig
from ..utils.staging import write_all_atomically
from ..utils.version import __version__

EXPORT_MARK = "hf_specgen_version"
SPECULATORS_VERSION = "0.9.0"  # the release that the tests load it with
EAGLE3_CHAIN = 3
_NOT_EXPORTED = ("head_norms", "is_gemma", "keys_as_values", "rotary_dim")


def export_drafter(drafter: Any, model: Any, folder: Path, overwrite: bool) -> None:
    if type(drafter) not in (DFlashDrafter, Eagle3Drafter):
        raise ValueError(
            "Only a DFlash drafter or an EAGLE-3 drafter can be exported: the speculators format has no place for "
            "tables or a local head, and vLLM reads the other kinds as they are published."
        )
    network, shared = drafter.modules.network, drafter.shared
    config = _config(drafter, model)
    if drafter.modules.head.bias is not None or (
        network.vocabulary.scaled_embedding and not network.vocabulary.own_embedding and shared.embedding_scale != 1
    ):
        raise _inexpressible("a head with a bias or a scaled embedding")
    weights = {"embed_tokens.weight": shared.embedding, "lm_head.weight": drafter.modules.head.weight}
    weights |= network.state_dict()
    if (tokens := drafter.draft_tokens) is not None:
        weights["t2d"] = torch.zeros(network.vocabulary.size, dtype=torch.bool).index_fill_(0, tokens.cpu(), True)
    check_destination(folder, overwrite, EXPORT_MARK)
    files = {"model.safetensors": _packed(weights), "config.json": (json.dumps(config, indent=2) + "\n").encode()}
    write_all_atomically(folder, files)


def _config(drafter: Any, model: Any) -> dict[str, Any]:
    """The exported config. It sets every key, because speculators and vLLM have different defaults for some."""
    own, name = drafter.modules.network.config, model.name_or_path
    if (own.vocabulary.embedding_scale, own.vocabulary.logit_scale, own.vocabulary.logit_cap) != (1, 1, None):
        raise _inexpressible("scaled embeddings or logits")
    proposal = {"proposal_type": "greedy", "speculative_tokens": speculative_tokens(drafter), "verifier_accept_k": 1}
    return {
        **(_dflash(own) if isinstance(own, DFlashConfig) else _eagle3(own)),
        "speculators_model_type": drafter.method,
        "speculators_version": SPECULATORS_VERSION,
        EXPORT_MARK: __version__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "speculators_config": {
            "algorithm": drafter.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{**proposal, "accept_tolerance": 0.0}],
            "verifier": {
                "name_or_path": os.path.abspath(name) if os.path.isdir(name) else name,
                "architectures": model.config.architectures or [type(model).__name__],
            },
        },
        "draft_vocab_size": own.vocabulary.draft_size or own.vocabulary.size,
        "tie_word_embeddings": False,
    }


def speculative_tokens(drafter: Any) -> int:
    """The length of the chain that vLLM should draft."""
    return drafter.max_depth if isinstance(drafter, DFlashDrafter) else EAGLE3_CHAIN


def _dflash(own: DFlashConfig) -> dict[str, Any]:
    windows = set(own.windows) - {None}
    if windows and (len(windows) > 1 or not own.windows_from_anchor or (own.causal_windows and None in own.windows)):
        raise _inexpressible("this kind of sliding window")
    if own.causal_full or own.own_mask or own.conv_size or own.layer.is_gemma:
        raise _inexpressible("this variant of DFlash")
    return {
        "architectures": ["DFlashDraftModel"],
        "aux_hidden_state_layer_ids": own.taps,
        "block_size": own.block_size,
        "mask_token_id": own.mask_token,
        "sample_from_anchor": own.shifted,
        # vLLM applies this to full layers too, so False would have them served causally.
        "sliding_window_non_causal": not (windows and own.causal_windows),
        "target_hidden_size": own.layer.hidden_size,
        "transformer_layer_config": _layers(own.layer, own.vocabulary.size, own.windows),
    }


def _eagle3(own: Eagle3Config) -> dict[str, Any]:
    switches = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    return {
        "architectures": ["Eagle3DraftModel"],
        "eagle_aux_hidden_state_layer_ids": own.taps,
        "embed_requires_grad": False,
        **{name: getattr(own, name) for name in switches},
        "target_hidden_size": own.target_width,
        "transformer_layer_config": _layers(own.layer, own.vocabulary.size, [own.window]),
    }


def _layers(layer: LayerConfig, vocabulary_size: int, windows: list[int | None]) -> dict[str, Any]:
    if not layer.head_norms and layer.hidden_size % layer.num_attention_heads:
        raise _inexpressible("a Llama layer whose number of heads does not divide its width")
    window = next((one for one in windows if one is not None), None)
    return {
        "model_type": "qwen3" if layer.head_norms else "llama",
        "vocab_size": vocabulary_size,
        **{key: one for key, one in vars(layer).items() if key not in _NOT_EXPORTED},
        "rope_theta": layer.rope_parameters["rope_theta"],  # for readers on Transformers 4
        "hidden_act": "silu",
        "num_hidden_layers": len(windows),
        "layer_types": ["full_attention" if one is None else "sliding_attention" for one in windows],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "tie_word_embeddings": False,
    }


def _packed(weights: dict[str, Tensor]) -> bytes:
    # Copied, because safetensors refuses tied weights.
    copies = {name: one.detach().to("cpu", copy=True).contiguous() for name, one in weights.items()}
    return safetensors.torch.save(copies, metadata={"format": "pt"})


def _inexpressible(what: str) -> ValueError:
    return ValueError(f"The speculators format cannot express {what}: serve this checkpoint as it was published.")
