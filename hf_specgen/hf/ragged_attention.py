"""An attention function for Transformers' layers, in which the tokens of several sequences lie in one row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

RAGGED_ATTENTION = "hf_specgen_ragged"


class Ragged(NamedTuple):
    """It takes the place of the attention mask."""

    masks: Sequence[Tensor]  # for each sequence, a boolean [queries, keys]
    backend: str  # the attention function that runs for each of them
    keys_values: Sequence[Sequence[Tensor]] | None = None  # each sequence's, if not a part of the layer's own


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, ragged: Ragged, **options: Any) -> Any:
    own = ragged.keys_values
    if own is None:
        lengths = [mask.shape[1] for mask in ragged.masks]
        own = list(zip(key.split(lengths, dim=2), value.split(lengths, dim=2), strict=True))
    attend, queries = ALL_ATTENTION_FUNCTIONS[ragged.backend], query.split(list(map(len, ragged.masks)), dim=2)
    outputs = [
        attend(module, part, keys.to(part), values.to(part), mask[None, None], scaling=options.get("scaling"))[0]
        for part, (keys, values), mask in zip(queries, own, ragged.masks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(RAGGED_ATTENTION, _attend)
