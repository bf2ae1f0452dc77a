"""H-Spec as a tree drafter."""

from typing import Any

import torch
from torch import Tensor

from ..dflash import DFlashDrafter
from ..dspark import DSparkDrafter
from ..network.target_cache import TargetCacheDrafter, check_keys


class HSpecDrafter(TargetCacheDrafter, DFlashDrafter):
    """H-Spec (arXiv 2609.24197). Lossless. As in DFlash, one pass of the network drafts a block for every sequence."""

    method = "hspec"

    def prepare(self, model: Any) -> None:
        config = self.modules.network.config
        check_keys(model, config.layer, config.kv_layers, "load the model that the drafter's card names")
        super().prepare(model)

    def blocks(self, modules: Any, states: list[Any], anchors: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.cat([state.cache.newest_aux_states for state in states])
        hidden_states = modules.network(features, tokens, anchors, [state.context() for state in states], self.shared)
        return modules.network.logits(hidden_states, modules.head), hidden_states


class HSpecMarkovDrafter(HSpecDrafter, DSparkDrafter):
    """With DSpark's heads, which score each branch apart."""
