"""The embedding and the output head, for drafting networks that have none of their own."""

from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from ..utils.machine import unsharded


@dataclass(frozen=True)
class SharedEmbeddings:
    """The target's own weights, shared and never changed."""

    embedding: Tensor
    embedding_scale: float
    head: nn.Linear


def share_embeddings(model: Any) -> SharedEmbeddings:
    """Takes the weight tensors instead of the modules, so that users' hooks on the modules do not run for drafts."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    table, weight = _weight(embedding), _weight(head)
    if model.config.is_encoder_decoder or table is None or weight is None or table.shape[1] != weight.shape[1]:
        raise ValueError(
            f"This drafter needs a decoder-only model whose embedding and head are unquantised and equally wide, "
            f"which this {type(model).__name__} is not: use the default drafter."
        )
    return SharedEmbeddings(
        table, float(getattr(embedding, "embed_scale", 1.0)), linear_of(weight, _weight(head, "bias"))
    )


def _weight(module: Any, name: str = "weight") -> Tensor | None:
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        return None
    if weight.is_meta:  # offloaded
        with align_module_device(module), torch.no_grad():
            return getattr(module, name).clone()
    return unsharded(weight)


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """An `nn.Linear` that uses these tensors without copying them."""
    layer = nn.Linear(1, 1, bias=False, device="meta")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(layer, name, tensor)
    layer.out_features, layer.in_features = weight.shape
    return layer
