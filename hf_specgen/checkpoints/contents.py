"""What is saved of a drafter, and of the model that it was made for."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..hf.config import text_config
from ..utils.machine import unsharded

FINGERPRINT_VALUES = 256


@dataclass(frozen=True)
class Contents:
    method: str
    tensors: dict[str, Tensor]
    options: dict[str, Any] = field(default_factory=dict)  # arguments of `load_drafter`
    training: dict[str, Any] | None = None  # the command, the data and the held-out figures
    networks: dict[str, dict[str, Any]] = field(default_factory=dict)  # each network's configuration, by name

    def under(self, part: str) -> dict[str, Tensor]:
        prefix = f"{part}."
        return {name.removeprefix(prefix): one for name, one in self.tensors.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class TargetIdentity:
    name: str
    shape: str
    fingerprint: Tensor  # a sample of the embedding matrix; empty if it cannot be read

    @classmethod
    def of(cls, model: Any) -> "TargetIdentity":
        name = model.name_or_path
        if os.path.isdir(name):  # parent folders could reveal a user name
            name = Path(name).resolve().name
        return cls(name, cls.shape_of(model), _fingerprint(model))

    @staticmethod
    def shape_of(model: Any) -> str:
        config = text_config(model)
        sizes = {"layers": "num_hidden_layers", "width": "hidden_size", "vocabulary": "vocab_size"}
        details = ", ".join(f"{label} {getattr(config, name, '?')}" for label, name in sizes.items())
        return f"a {model.config.model_type} model ({details})"

    def is_same_base_model(self, other: "TargetIdentity") -> bool:
        """Whether both are the same model, apart from dtype and fine-tuning.

        Those change the embeddings only slightly, whereas another pretraining run gives unrelated ones.
        """
        if self.shape != other.shape:
            return False
        if not len(self.fingerprint) == len(other.fingerprint) > 0:
            return True
        return bool(torch.cosine_similarity(self.fingerprint, other.fingerprint, dim=0) > 0.5)


def _fingerprint(model: Any) -> Tensor:
    try:
        weight = unsharded(model.get_input_embeddings().weight.detach())
    except (NotImplementedError, AttributeError):
        return torch.zeros(0)
    if weight.is_meta or weight.ndim != 2 or not weight.is_floating_point():
        return torch.zeros(0)
    steps = torch.arange(FINGERPRINT_VALUES, device=weight.device)
    rows, column = steps * len(weight) // FINGERPRINT_VALUES, steps * 7 % weight.shape[1]
    return weight[rows, column].float().cpu()
