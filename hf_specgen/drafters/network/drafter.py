"""What the drafting networks share: turning the target's hidden states into keys and values of their own."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...checkpoints import Contents
from ...checkpoints.networks import with_network
from ...core.draft_budget import Candidates, DraftBudget
from ...core.protocols import DraftRequest, VerifyResult
from ...core.top_k import NO_TOKENS
from ...core.tree import TokenPath
from ...hf.config import layer_count
from ...networks.shared_embeddings import share_embeddings
from ...runner import Batch
from ...runner.replay import ReplayBatch
from ...utils.machine import send
from ...utils.pickles import restore_attributes
from ..acceptance import AcceptanceRates
from ..base import Drafter, DraftOutput, DraftState, Settings
from ..device import DeviceProposer, DeviceSteps
from ..proposer import Proposer
from ..retrieval.drafter import LOOKED_UP, saved_tables, tables_for
from ..retrieval.memory import RetrievalMemory
from ..retrieval.merged import MergedRetrieval
from ..retrieval.state import RetrievalState
from ..retrieval.weights import MixtureWeights
from .adaptation import Adaptation, NetworkStep
from .earlier_texts import EarlierText, EarlierTexts
from .gate import NetworkGate
from .kv_cache import DraftKVCache
from .output import NetworkOutput

BACKLOG = 32  # up to so many unread tokens are read as a part of drafting, and more as catching up
READ_TOGETHER = 512
LONGEST_GAP = 32  # tokens after an earlier text that the target read as padding, so that they have no states


@dataclass
class NetworkMemory:
    rates: AcceptanceRates
    weights: MixtureWeights  # of the network and of retrieval
    tables: RetrievalMemory | None
    adaptation: Adaptation | None = None

    __setstate__ = restore_attributes


class NetworkDrafter(Drafter[NetworkMemory]):
    method: str
    paths_per_step = 1
    _adaptation: Adaptation | None = None  # as it was loaded

    def __init__(
        self,
        model: Any,
        settings: Settings,
        network: Any,
        saved: Contents | None = None,
        adapt: bool = False,
        **retrieval: Any,
    ) -> None:
        if not isinstance(adapt, bool):
            raise ValueError(f"`adapt` must be True or False, not {adapt!r}.")
        self._tables = tables_for(saved, **retrieval)
        self.shared, self.aux_layers = share_embeddings(model), tuple(network.config.taps)
        self._check_fit(network, layer_count(model))
        self._place(network, self.shared.embedding)
        self._training = saved.training if saved else None
        self.lacks_distribution = None if self._tables is None else LOOKED_UP
        self.hidden_size = network.width
        if adapt:
            self._adaptation = Adaptation(self.draft_tokens, len(self.modules.head.weight), network.width, saved)
        super().__init__(model, settings)

    def _check_fit(self, network: Any, depth: int) -> None:
        size, width = self.shared.head.weight.shape
        needs = {
            f"a vocabulary of {network.vocabulary.size} tokens": network.vocabulary.size == size,
            **{f"a width of {needed}": needed == width for needed in network.target_widths()},
            f"the hidden states {list(self.aux_layers)}": all(0 <= layer <= depth for layer in self.aux_layers),
            "a token for its mask": getattr(network.config, "mask_token", 0) < size,
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise ValueError(
                f"This drafter needs a model with {unmet[0]}, and this one has {depth} layers, a width of {width} and "
                f"{size} tokens: load the model that the drafter's card names."
            )

    def _place(self, network: Any, like: Tensor) -> None:
        for weight in network.to(like.device).parameters():  # not the buffers, which may hold rotary frequencies
            weight.data = weight.data.to(like.dtype)
        self.modules: Any = nn.ModuleDict({"network": network, "head": network.head(self.shared)})
        self.draft_tokens: Tensor | None = network.draft_tokens()

    def follow_model(self) -> None:
        """Cast the network if the model has been cast or moved."""
        network, table = self.modules.network, self.shared.embedding
        if (network.like.dtype, network.like.device) != (table.dtype, table.device):
            self._place(network, table)

    def as_input(self, aux_states: Tensor) -> Tensor:
        """The states in the network's dtype and on its device, once it has followed the model."""
        self.follow_model()
        return aux_states.to(self.modules.network.like)

    @property
    def has_retrieval(self) -> bool:
        return self._tables is not None

    def loaded_memory(self) -> NetworkMemory:
        tables = None if self._tables is None else self._tables.fork()
        return NetworkMemory(AcceptanceRates(), MixtureWeights(), tables, self._adaptation and self._adaptation.fork())

    def reset(self) -> None:
        super().reset()
        self.earlier_texts, self.gate = EarlierTexts(), NetworkGate()

    def release(self) -> None:
        super().release()
        for one in (self, *list(self._users.values())):
            one.earlier_texts = EarlierTexts()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"earlier_texts": EarlierTexts(), "gate": NetworkGate(), **state})  # new since 0.1

    def begin(self, request: DraftRequest) -> "NetworkState":
        return NetworkState(request, self)

    def proposer(self, target: Batch | None) -> Proposer:
        """Retrieval's tables and adaptation need the host, so a drafter that has either drafts there."""
        needs_host = self._tables is not None or self._adaptation is not None
        if isinstance(target, ReplayBatch) and not needs_host and (steps := self.device_steps(target)):
            return DeviceProposer(self, target, steps)
        return Proposer(self, target)

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        """Its steps in the form that a CUDA graph can hold, if it has one."""
        return None

    def catch_up(self, states: Sequence["NetworkState"]) -> None:
        for state in states:
            if state.unread_count > BACKLOG:
                self.read([state])

    def read(self, states: Sequence["NetworkState"]) -> None:
        """Add the target's unread states to the network's KV caches, in one call of the network for all of them."""
        if not (counts := {state: state.unread_count for state in states if state.unread}):
            return
        aux_states = self.as_input(torch.cat([part for state in counts for part in state.unread]))
        following = [token for state, count in counts.items() for token in state.start_reading(count)]
        positions = [at for state, count in counts.items() for at in range(state.cache.end, state.cache.end + count)]
        inputs = (one.split(READ_TOGETHER) for one in (aux_states, *send([following, positions], aux_states.device)))
        with states[0].with_kernels(self.modules) as modules:
            parts = [self.keys_values(modules.network, *own) for own in zip(*inputs, strict=True)]
        found, sizes = torch.cat(parts, dim=-2) if len(parts) > 1 else parts[0], list(counts.values())
        for state, new, read in zip(counts, found.split(sizes, dim=-2), aux_states.split(sizes), strict=True):
            state.cache.add(new)
            state.cache.newest_aux_states, state.unread = read[-1:].clone(), []

    def adapted(self, logits: Tensor, hidden_states: Tensor, rows: Mapping["NetworkState", int]) -> Tensor:
        """The logits with what adaptation has learned. Each sequence has so many `rows`, one after the other."""
        if self._adaptation is None:
            return logits
        parts = zip(rows, *(one.split(list(rows.values())) for one in (logits, hidden_states)), strict=True)
        return torch.cat([state.adaptation.corrected(*own) for state, *own in parts if state.adaptation])

    def output(self, logits: Tensor, hidden_states: Tensor, confidence: Tensor | None = None) -> NetworkOutput:
        return NetworkOutput(logits, hidden_states, self.draft_tokens, len(self.shared.head.weight), confidence)

    @property
    @abstractmethod
    def max_depth(self) -> int: ...

    @abstractmethod
    def keys_values(self, network: Any, aux_states: Tensor, following: Tensor, positions: Tensor) -> Tensor:
        """Tokens lie along the last axis but one. `following` holds the token after each row of `aux_states`."""

    def contents(self) -> Contents:
        return with_network(self._contents_without_network(), self.modules.network)

    def _contents_without_network(self) -> Contents:
        memory = self.memory
        tensors, options = saved_tables(memory.tables), {"retrieval": memory.tables is not None}
        if memory.adaptation is not None:
            tensors, options = tensors | memory.adaptation.tensors(), options | {"adapt": True}
        return Contents(self.method, tensors, options, self._training)


class NetworkState(DraftState):
    def __init__(self, request: DraftRequest, drafter: NetworkDrafter) -> None:
        super().__init__(request)
        self._drafter, memory = drafter, drafter.memory
        self.cache = DraftKVCache()
        self.scratch: Any = None  # what the drafter keeps between the steps of one round
        self.unread: list[Tensor] = []  # the target's states, up to the token before the root
        tables = memory.tables
        self._retrieval = None if tables is None else MergedRetrieval(RetrievalState(request, tables), memory.weights)
        # With a fixed budget only the order of the nodes matters, so the network's own probabilities do, as in DDTree.
        self._rates = memory.rates if drafter.settings.budget is None else None
        self._gate = drafter.gate if drafter.settings.remember else NetworkGate()
        self._confidence = 0.0  # retrieval's, in the first token of this round
        self.adaptation = memory.adaptation
        self._steps: list[NetworkStep] = []  # of this round, if it adapts

    def note(self, paths: list[TokenPath], output: DraftOutput, budget: DraftBudget) -> None:
        if self.adaptation is not None:
            self._steps.append(NetworkStep(paths, output, budget))

    def wants_network(self, budget: DraftBudget) -> bool:
        if self._retrieval is None or not self.max_depth:
            return self.max_depth > 0
        self._confidence = max((share for _, share in self._retrieval.retrieved(())), default=0.0)
        return not budget.tokens_per_second or self._gate.is_open(self._confidence, budget)

    def paths_per_step(self, budget: DraftBudget) -> int:
        return self._drafter.paths_per_step

    @property
    def unread_count(self) -> int:
        return sum(map(len, self.unread))

    def start_reading(self, count: int) -> list[int]:
        """Returns the token after each of so many unread states."""
        if not len(self.cache):  # there are no states for the tokens of a cache that came with the call
            self.cache.first = self.cache.end = max(len(self.tokens) - 1 - count, 0)
        return ([0] * count + self.tokens[-count:])[-count:]  # embeddings have no ids

    def candidates(self, path: TokenPath) -> Candidates:
        predicted = self.predicted.get(path, NO_TOKENS)
        if self._retrieval is not None:
            return self._retrieval.candidates(path, predicted)
        return zip(*predicted, strict=True) if self._rates is None else self._rates.candidates(predicted)

    def learn(self, result: VerifyResult) -> None:
        if self.adaptation is not None and self._steps:
            self.adaptation.learn(self._steps, self.predicted, result)
            self._steps = []
        if self._retrieval is not None:
            if self.predicted:
                self._gate.learn(self._confidence, self._retrieval.gain_over_retrieval(result), self.network_seconds)
            self._retrieval.learn(result, self.predicted)
        elif self._rates is not None:
            self._rates.learn(self.predicted, result.tokens)
        if result.aux_states is not None:
            is_prompt, self.max_depth = not self.max_depth, self._drafter.max_depth
            self._take(result.aux_states, is_prompt)
        self.scratch = None

    def _take(self, aux_states: Tensor, is_prompt: bool) -> None:
        if is_prompt and len(aux_states) < len(self.tokens):
            self._restore(len(self.tokens) - len(aux_states), aux_states[:1])
        self.unread.append(aux_states)
        if is_prompt:  # another request may start like this one before it has ended
            self._keep(self.tokens)

    def _restore(self, cached: int, next_state: Tensor) -> None:
        """So many tokens came in the target's cache. If this drafter has seen them, it takes up what it read then."""
        text, length = self._drafter.earlier_texts.longest(self.tokens[:cached])
        if text is None or cached - length > LONGEST_GAP:
            return
        self.cache.first = self.cache.end = text.first
        if text.keys_values is not None:
            self.cache.add(self._drafter.as_input(text.keys_values[..., : length - text.first, :]))
        unread = [one.to(next_state) for one in text.unread]
        known = torch.cat([next_state[:0], *unread])[: length - self.cache.end]
        self.unread = [torch.cat([known, next_state.expand(cached - length, -1)])]

    def _keep(self, tokens: list[int]) -> None:
        """All that it has read or could read ends with these tokens."""
        first = len(tokens) - len(self.cache) - self.unread_count
        if self.request.may_continue and self._drafter.settings.remember and 0 <= first < len(tokens):
            keys_values = self.cache.keys_values if len(self.cache) else None
            self._drafter.earlier_texts.add(EarlierText(np.array(tokens), first, keys_values, tuple(self.unread)))

    def close(self) -> None:
        self._keep(self.tokens[:-1])
