"""ECHO: the target's own early layers rank drafts, and its late layers continue from their hidden states."""

import logging
from typing import Any, cast

from torch import Tensor

from ...checkpoints import Contents
from ...core.protocols import DraftRequest
from ...core.tree import MAX_NODES
from ...hf.config import layer_count, text_config
from ...hf.generate_call import Call
from ...networks.exit_adapter import ExitAdapter
from ...runner import Batch, ModelRunner
from ..base import Settings
from ..proposer import Proposer
from ..retrieval.drafter import DEFAULT_CAPACITY, RetrievalDrafter
from .early_exit import EarlyExitBatch
from .policy import InnerLoopPolicy
from .proposer import EchoProposer
from .shortlist import SHARE
from .states import Agreement, EchoMemory, EchoState, PathState, RerankState

logger = logging.getLogger(__name__)
RULES = {"rerank": (RerankState, 3), "path": (PathState, 5)}  # each with its default `buffer` under a fixed budget
MOST_STEPS = 8
ADAPTER = "adapter."
LAYERSKIP_MARK = "echo_exit_layer"  # in the config of a model that was tuned for early exit


def choose_exit_layer(model: Any, wanted: Any) -> int:
    depth = layer_count(model)
    if wanted is None:  # the paper takes 12 layers of 32
        return getattr(model.config, LAYERSKIP_MARK, None) or max(1, round(depth * 3 / 8))
    if type(wanted) is not int or not 1 <= wanted <= depth:
        raise ValueError(f"`exit_layer` must be a whole number of layers from 1 to {depth}, not {wanted!r}.")
    return wanted


class EchoDrafter(RetrievalDrafter):
    """ECHO (arXiv 2609.17241). Lossless, also when sampling: the inner loop only drafts, and takes no random numbers.

    Departures: trees come from our retrieval drafter, early predictions get a table of their own, and by
    default they re-rank a tree instead of picking one path.
    """

    memory_kind = EchoMemory

    def __init__(
        self,
        model: Any,
        settings: Settings,
        saved: Contents | None = None,
        capacity: int = DEFAULT_CAPACITY,
        exit_layer: int | None = None,
        rule: str = "rerank",
        buffer: int | None = None,
        width: int | None = None,
    ) -> None:
        if not isinstance(rule, str) or rule not in RULES:
            raise ValueError(f"`rule` must be 'rerank', or 'path' for the paper's, not {rule!r}.")
        for name, value in (("buffer", buffer), ("width", width)):
            if value is not None and (type(value) is not int or not 1 <= value <= MAX_NODES):
                raise ValueError(f"`{name}` must be a whole number from 1 to {MAX_NODES}, or None, not {value!r}.")
        self.exit_layer = choose_exit_layer(model, exit_layer)
        self._options = {"exit_layer": self.exit_layer, "rule": rule, "buffer": buffer, "width": width}
        self._state_kind, default_steps = RULES[rule]
        self.is_measured = settings.budget is None and rule == "rerank"
        self.max_steps, self.width = buffer or (MOST_STEPS if self.is_measured else default_steps), width
        self._adapter = _saved_adapter(saved, self.exit_layer) if saved else None
        self._relative_cost = _share_of_weights(model, self.exit_layer)
        super().__init__(model, settings, saved, capacity)

    def reset(self) -> None:
        super().reset()
        self.agreement, self.policy = Agreement(), InnerLoopPolicy(self._relative_cost)

    def begin(self, request: DraftRequest) -> EchoState:
        return self._state_kind(request, cast(EchoMemory, self.memory), self.agreement)

    def contents(self) -> Contents:
        tensors = {} if self._adapter is None else self._adapter.rounded_weights(ADAPTER)
        return Contents("echo", self.memory.tensors() | tensors, self._options, self._training)

    def prepare(self, model: Any) -> None:
        super().prepare(model)
        if not can_exit_early(self.runner_for(model), self.exit_layer):
            logger.warning(
                "The layers of this %s cannot run apart, so ECHO drafts as retrieval does.", type(model).__name__
            )

    def open_batch(self, runner: ModelRunner, call: Call | None) -> Batch:
        if call is None:
            return runner.open_empty(EarlyExitBatch, exit_layer=self.exit_layer)
        return runner.open(call, EarlyExitBatch, exit_layer=self.exit_layer)

    def proposer(self, target: Batch | None) -> Proposer:
        return (EchoProposer if isinstance(target, EarlyExitBatch) else Proposer)(self, target)

    def adapt(self, states: Tensor) -> Tensor:
        """Map the early layers' hidden states towards the last layer's, if an adapter was trained."""
        if self._adapter is None:
            return states
        if self._adapter.mean.device != states.device:
            self._adapter.to(states.device)
        return self._adapter(states)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._loaded.__class__ = self._memory.__class__ = EchoMemory  # release 0.1 had one class for both drafters


def can_exit_early(runner: ModelRunner, exit_layer: int) -> bool:
    """Whether so many layers can run ahead of the others in an ordinary call."""
    return runner.warm_up(timed=False) is None and runner.supports(EarlyExitBatch, exit_layer=exit_layer)


def _saved_adapter(saved: Contents, exit_layer: int) -> ExitAdapter | None:
    weights = {name.removeprefix(ADAPTER): one for name, one in saved.tensors.items() if name.startswith(ADAPTER)}
    if weights and (trained := saved.options["exit_layer"]) != exit_layer:
        raise ValueError(
            f"This drafter's adapter was trained for `exit_layer={trained}`: leave the option out, or train another."
        )
    return ExitAdapter.from_weights(weights) if weights else None


def _share_of_weights(model: Any, exit_layer: int) -> float:
    """Of all the weights that a pass reads, the share in the early layers and the head's shortlist."""
    config = text_config(model)
    head = getattr(config, "vocab_size", 0) * getattr(config, "hidden_size", 0)
    layers = max(model.num_parameters() - head * (1 if getattr(config, "tie_word_embeddings", False) else 2), 1)
    return (layers * exit_layer / max(layer_count(model), exit_layer) + head / SHARE) / (layers + head)
