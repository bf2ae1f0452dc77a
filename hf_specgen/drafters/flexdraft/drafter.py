"""FlexDraft: the target drafts for itself, with mask rows in its last layers."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ...core.draft_budget import DraftBudget
from ...core.protocols import DraftRequest, VerifyResult
from ...core.tree import Tree
from ...hf.config import layer_count
from ...hf.generate_call import Call
from ...hf.view import make_view
from ...runner import Batch, ModelRunner
from ...utils.machine import send, wait_for
from ..base import Settings
from ..dflash import DFlashDrafter
from ..network.drafter import NetworkState
from ..network.target_cache import TargetCacheDrafter, TargetCacheState, check_keys
from ..proposer import Proposer
from .batch import MaskBatch
from .mask_layers import MaskLayers, upper_layers
from .switch import ModeSwitch

MODES = ("auto", "parallel", "sequential")


class FlexDraftState(TargetCacheState):
    layers: MaskLayers  # for a pass of mask rows alone
    group: Tensor | None = None  # the one that followed the last accepted node, if the pass carried any


class FlexDraftDrafter(TargetCacheDrafter, DFlashDrafter):
    """FlexDraft (arXiv 2605.20022). Lossless. Both modes give the same drafts, and differ only in time."""

    method = "flexdraft"

    def __init__(
        self,
        model: Any,
        settings: Settings,
        network: Any,
        *arguments: Any,
        mode: str = "auto",
        threshold: float = 0.01,
        **options: Any,
    ) -> None:
        """Nodes that are less likely than `threshold` are pruned, together with their groups."""
        if not isinstance(mode, str) or mode not in MODES:
            raise ValueError(f"`mode` must be 'auto', 'parallel' or 'sequential', not {mode!r}.")
        if type(threshold) not in (int, float) or not 0 <= threshold < 1:
            raise ValueError(f"`threshold` must be a probability from 0 to below 1, not {threshold!r}.")
        if (depth := network.config.kv_layers[-1] + 1) != layer_count(model):
            raise ValueError(
                f"This drafter needs a model with {depth} layers, and this one has {layer_count(model)}: "
                "load the model that the drafter's card names."
            )
        self.mode, self.threshold, self.upper_layers = mode, threshold, upper_layers(model, network.config.first_layer)
        super().__init__(model, settings, network, *arguments, **options)

    def reset(self) -> None:
        super().reset()
        self.switch = ModeSwitch()

    def prepare(self, model: Any) -> None:
        config = self.modules.network.config
        check_keys(model, config.layer, config.kv_layers, "load the model that the drafter's card names")
        super().prepare(model)

    def begin(self, request: DraftRequest) -> NetworkState:
        return FlexDraftState(request, self)

    def open_batch(self, runner: ModelRunner, call: Call | None) -> Batch:
        # A pass with mask rows cannot be replayed as a CUDA graph, which would cost far more than they save.
        if self.mode == "sequential" or (self.mode == "auto" and runner.replays()):
            return super().open_batch(runner, call)
        first = self.modules.network.config.first_layer
        if call is None:
            return runner.open_empty(MaskBatch, first_layer=first)
        return runner.open(call, MaskBatch, first_layer=first)

    def proposer(self, target: Batch | None) -> Proposer:
        return Proposer(self, None) if target is None else FlexDraftProposer(self, target)

    def blocks(self, modules: Any, states: list[Any], anchors: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        network = modules.network
        if missing := [state for state in states if state.group is None]:
            self._run_alone(network, missing)
        normed = states[0].layers.norm(torch.stack([state.group for state in states])).to(network.like)
        hidden_states, bias = network.calibrated(normed, tokens, self.shared)
        logits = network.logits(hidden_states, modules.head)
        return (logits if bias is None else logits + bias.to(logits)), hidden_states

    def _run_alone(self, network: Any, states: list[FlexDraftState]) -> None:
        start, device = perf_counter(), network.like.device
        contexts, positions = [one.context() for one in states], send([one.cache.end for one in states], device)
        masks = network.masks(torch.cat([state.cache.newest_aux_states for state in states]))
        for state, group in zip(states, states[0].layers.alone(network, contexts, positions, masks), strict=True):
            state.group = group
        if (place := states[0].place) is not None:
            place[0].layer_passes += network.config.layers
        if self.mode == "auto":
            wait_for(device)
            self.switch.learn(False, len(states), perf_counter() - start)


class FlexDraftProposer(Proposer):
    drafter: FlexDraftDrafter

    def __init__(self, drafter: FlexDraftDrafter, target: Batch) -> None:
        super().__init__(drafter, target)
        self._layers = MaskLayers(make_view(drafter.upper_layers, target.operators))
        self._drafted: list[int] = []  # the sequences for which the network ran in this round
        self._batch = target if isinstance(target, MaskBatch) else None  # other batches draft sequentially
        if self._batch is not None:
            self._batch.choose, self._batch.is_timed = self._choose, drafter.mode == "auto"

    def add(self, key: int, request: DraftRequest) -> None:
        super().add(key, request)
        self.states[key].layers = self._layers

    def propose(self, budgets: Mapping[int, DraftBudget]) -> dict[int, Tree | Exception]:
        trees = super().propose({key: self._pruned(budget) for key, budget in budgets.items()})
        self._drafted = [key for key in budgets if self.states[key].scratch is not None]
        return trees

    def _pruned(self, budget: DraftBudget) -> DraftBudget:
        """As in the paper, the first draft is always kept."""
        later = [max(least, self.drafter.threshold) for least in budget.min_probs[1:]]
        return replace(budget, min_probs=[*budget.min_probs[:1], *later])

    def _choose(self, trees: Mapping[int, Tree]) -> tuple[Any, Collection[int]]:
        """A sequence that needed the network in this round will probably need it in the next."""
        drafter, batch, keys, self._drafted = self.drafter, self._batch, self._drafted, []
        assert batch is not None
        if drafter.mode == "parallel":  # the pass that ends a prompt drafts too
            keys = [*keys, *(key for key in trees if key not in self.states and drafter.settings.budget != 1)]
        else:
            self._learn_from(batch)
            if keys and not drafter.switch.is_parallel(len(keys), sum(len(trees[key]) for key in keys)):
                return None, ()
        drafter.follow_model()
        with batch.with_kernels(drafter.modules) as modules:
            return modules.network, set(keys)

    def _learn_from(self, batch: MaskBatch) -> None:
        self.drafter.switch.count_pass(batch.seconds)
        if batch.groups:
            self.drafter.switch.learn(True, sum(map(len, batch.groups.values())), batch.added_seconds)

    def observe(self, key: int, result: VerifyResult) -> None:
        super().observe(key, result)
        groups = None if self._batch is None else self._batch.groups.get(key)
        self.states[key].group = None if groups is None else groups[result.path[-1]]
