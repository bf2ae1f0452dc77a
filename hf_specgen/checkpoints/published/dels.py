"""The local heads and unigram counts that DeLS-Spec's authors publish."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...networks.assembly import assemble
from ...networks.local_head import LocalHead, LocalHeadConfig
from .checkpoint import Checkpoint, load_file, tensors_in

HEAD_FILES = ("merged_rnn_local_head.pt", "local_head.pt", "merged_markov_local_head.pt", "markov_local_head.pt")
PRIOR_FILES = ("loss_mask_unigram.pt", "loss_mask_unigram.npz")
MOST_PADDING = 1024
_MERGED_MARKOV_NAMES = {"embed_tokens.weight": "embedding_weight", "low_rank_lm_head.weight": "lm_head_weight"}
_MARKOV_NAMES = {"embed_down_proj.weight": "down_proj", "rank_to_hidden.weight": "up_proj"}


def read_head(path: Path, vocabulary_size: int, width: int) -> LocalHead:
    """Reads a published local head. `vocabulary_size` and `width` are those of the target model."""
    content, file = load_file(path), Checkpoint(str(path), lambda _: None)
    content = content if isinstance(content, dict) else {}
    settings = file.setting(content, "model_config", dict, {})
    state = tensors_in(content.get("model_state_dict", {}), file.name)
    # One version of the authors' trainer counts the tokenizer's tokens, and not the model's padding after them.
    made_for = file.setting(settings, "vocab_size", int, vocabulary_size)
    if not 0 <= vocabulary_size - made_for <= min(MOST_PADDING, vocabulary_size // 16):
        raise ValueError(
            f"The local head {file.name!r} was made for a vocabulary of {made_for} tokens, and this model has "
            f"{vocabulary_size}: choose its own head, or run `hf-specgen train dels`."
        )
    names: dict[str, str] = {}
    if "gru_hidden_dim" in settings or any(name.startswith("prefix_gru.") for name in state):
        config = _gru_config(file, settings, state, vocabulary_size, width)
    elif {*_MERGED_MARKOV_NAMES.values()} & {*content, *state}:
        names = _MERGED_MARKOV_NAMES
        state = tensors_in({name: content[name] for name in names.values() if name in content} or state, file.name)
        rank = next(iter(state.values())).shape[-1]
        config = LocalHeadConfig(vocabulary_size, width, rank, rank, None, "own", own_output=True)
    elif state.keys() & _MARKOV_NAMES.values():
        names = _MARKOV_NAMES
        rank = file.setting(settings, "rank", int, state["down_proj"].shape[-1] if "down_proj" in state else 1)
        state = {name: one.T if name in names.values() and one.ndim == 2 else one for name, one in state.items()}
        config = LocalHeadConfig(vocabulary_size, width, rank, rank, None, "projected")
    else:
        raise ValueError(f"{file.name!r} holds no local head: give one of {', '.join(HEAD_FILES)}.")
    copies = ("target_lm_head.",) if config.inputs == "own" else ("target_lm_head.", "embed_tokens.")
    state = {name: one for name, one in state.items() if not name.startswith(copies)}
    if made_for < vocabulary_size:
        config, padding = replace(config, known_tokens=made_for), (0, 0, 0, vocabulary_size - made_for)
        tables = {names.get(name, name) for name in _MERGED_MARKOV_NAMES} & state.keys()
        state |= {name: torch.nn.functional.pad(state[name], padding) for name in tables if state[name].ndim == 2}
    return assemble(LocalHead, config, state, file.name, lambda name: names.get(name, name))


def _gru_config(
    file: Checkpoint, settings: dict[str, Any], state: dict[str, Tensor], vocabulary_size: int, width: int
) -> LocalHeadConfig:
    mode, activation = settings.get("lm_head_mode", "low_rank"), settings.get("rank_activation", "identity")
    if mode not in ("low_rank", "target_lm_head") or activation not in ("identity", "silu"):
        raise ValueError(
            f"The local head {file.name!r} has the `lm_head_mode` {mode!r} and the `rank_activation` {activation!r}, "
            "and one of them is unknown: upgrade hf_specgen, or choose another head."
        )
    marks = {settings.get(key) for key in ("rnn_parameterization", "local_head_parameterization", "architecture")}
    inputs, input_size = "target", width
    if marks & {"direct_vocab", "direct_vocab_rnn"}:
        inputs, input_size = "own", file.setting(settings, "embed_dim", int)
    elif "embed_down_proj.weight" in state:
        inputs, input_size = "projected", len(state["embed_down_proj.weight"])
    # The file may hold both output layers, but each mode uses only one.
    state.pop("rank_to_hidden.weight" if mode == "low_rank" else "low_rank_lm_head.weight", None)
    rank, state_size = (file.setting(settings, key, int) for key in ("low_rank_dim", "gru_hidden_dim"))
    return LocalHeadConfig(
        vocabulary_size, width, rank, input_size, state_size, inputs, mode == "low_rank", activation == "silu"
    )


def read_counts(path: Path, vocabulary_size: int) -> Tensor:
    counts = _from_numpy(path) if path.suffix == ".npz" else load_file(path)
    counts = counts.get("counts") if isinstance(counts, dict) else counts
    if not isinstance(counts, Tensor) or not (counts.double().isfinite() & (counts.double() >= 0)).all():
        raise ValueError(f"{str(path)!r} holds no tensor `counts` of numbers from 0 up: give a {PRIOR_FILES[0]}.")
    if counts.numel() > vocabulary_size:
        raise ValueError(
            f"The tensor `counts` of {str(path)!r} has {counts.numel()} entries, and this model only "
            f"{vocabulary_size} tokens: give the prior that was made for it."
        )
    return torch.nn.functional.pad(counts.flatten().double(), (0, vocabulary_size - counts.numel()))


def _from_numpy(path: Path) -> Tensor | None:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return torch.from_numpy(arrays["counts"].astype(np.float64))
    except (ValueError, KeyError, OSError, EOFError, TypeError, zipfile.BadZipFile):
        return None
