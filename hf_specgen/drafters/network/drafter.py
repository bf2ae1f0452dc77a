"""What DFlash, DeLS-Spec and EAGLE-3 share: turning the target's hidden states into keys and values of their own."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
from ...utils.pickles import restore_attributes
from ..acceptance import AcceptanceRates
from ..base import Drafter, DraftState, Settings, check_retrieval
from ..device import DeviceProposer, DeviceSteps
from ..proposer import Proposer
from ..retrieval.drafter import DEFAULT_CAPACITY
from ..retrieval.memory import RetrievalMemory
from ..retrieval.merged import MergedRetrieval
from ..retrieval.state import RetrievalState
from ..retrieval.weights import MixtureWeights
from .kv_cache import DraftKVCache
from .output import NetworkOutput

BACKLOG = 32  # up to so many unread tokens are read as a part of drafting, and more as catching up
READ_TOGETHER = 512
TABLES = "retrieval"


@dataclass
class NetworkMemory:
    rates: AcceptanceRates
    weights: MixtureWeights  # of the network and of retrieval
    tables: RetrievalMemory | None

    __setstate__ = restore_attributes


class NetworkDrafter(Drafter[NetworkMemory]):
    method: str
    paths_per_step = 1

    def __init__(
        self, model: Any, settings: Settings, network: Any, saved: Contents | None = None, retrieval: bool = False
    ) -> None:
        check_retrieval(retrieval)
        self.shared, self.aux_layers = share_embeddings(model), tuple(network.config.taps)
        self._check_fit(network, layer_count(model))
        self._place(network, self.shared.embedding)
        self._training = saved.training if saved else None
        self._tables = RetrievalMemory(DEFAULT_CAPACITY) if retrieval else None
        if self._tables is not None and saved is not None and (tables := saved.under(TABLES)):
            self._tables.load(tables)
        self.lacks_distribution = "`retrieval=True` adds drafts that are looked up, not drawn" if retrieval else None
        self.hidden_size = network.fc.out_features
        super().__init__(model, settings)

    def _check_fit(self, network: Any, depth: int) -> None:
        size, width = self.shared.head.weight.shape
        vocabulary, reads = network.config.vocabulary, network.fc.in_features // len(self.aux_layers)
        shares = not (vocabulary.own_embedding and vocabulary.own_head)
        needs = {
            f"a vocabulary of {vocabulary.size} tokens": vocabulary.size == size,
            f"a width of {reads}": reads == width,
            f"a width of {network.fc.out_features}": network.fc.out_features == width or not shares,
            f"the hidden states {list(self.aux_layers)}": all(0 <= layer <= depth for layer in self.aux_layers),
            "a token for its mask": getattr(network.config, "mask_token", 0) < size,
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise ValueError(
                f"This drafter needs a model with {unmet[0]}, and this one has {depth} layers, a width of {width} and "
                f"{size} tokens: load the model that the drafter's card names."
            )

    def _place(self, network: Any, like: Tensor) -> None:
        network = network.to(like.device, like.dtype)
        self.modules: Any = nn.ModuleDict({"network": network, "head": network.head(self.shared)})
        self.draft_tokens: Tensor | None = network.draft_tokens()

    def match_model(self, aux_states: Tensor) -> Tensor:
        """Cast the network if the model has been cast or moved. Returns the states on the network's device."""
        network, table = self.modules.network, self.shared.embedding
        if (network.fc.weight.dtype, network.fc.weight.device) != (table.dtype, table.device):
            self._place(network, table)
        return aux_states.to(network.fc.weight)

    @property
    def has_retrieval(self) -> bool:
        return self._tables is not None

    def loaded_memory(self) -> NetworkMemory:
        return NetworkMemory(AcceptanceRates(), MixtureWeights(), None if self._tables is None else self._tables.fork())

    def begin(self, request: DraftRequest) -> "NetworkState":
        return NetworkState(request, self)

    def proposer(self, target: Batch | None) -> Proposer:
        """Retrieval's tables lie on the host, so a drafter that mixes them in drafts there."""
        if isinstance(target, ReplayBatch) and self._tables is None and (steps := self.device_steps(target)):
            return DeviceProposer(self, target, steps)
        return Proposer(self, target)

    def device_steps(self, target: ReplayBatch) -> DeviceSteps | None:
        """Its steps in the form that a CUDA graph can hold, if it has one."""
        return None

    def catch_up(self, states: Sequence["NetworkState"]) -> None:
        for state in states:
            state.read(more_than=BACKLOG)

    def output(self, logits: Tensor, hidden_states: Tensor) -> NetworkOutput:
        return NetworkOutput(logits, hidden_states, self.draft_tokens, len(self.shared.head.weight))

    @property
    @abstractmethod
    def max_depth(self) -> int: ...

    @abstractmethod
    def keys_values(self, network: Any, aux_states: Tensor, following: list[int], first: int) -> Tensor:
        """For some of a text, from position `first`. `following` holds the token after each row of `aux_states`."""

    def contents(self) -> Contents:
        tables = self.memory.tables
        tensors = {} if tables is None else {f"{TABLES}.{name}": one for name, one in tables.tensors().items()}
        own = Contents(self.method, tensors, {"retrieval": tables is not None}, self._training)
        return with_network(own, self.modules.network)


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

    def paths_per_step(self, budget: DraftBudget) -> int:
        return self._drafter.paths_per_step

    def read(self, more_than: int = 0) -> None:
        """Add the target's unread states to the network's KV cache."""
        if sum(map(len, self.unread)) <= more_than:
            return
        drafter, cache = self._drafter, self.cache
        states, self.unread = drafter.match_model(torch.cat(self.unread)), []
        following = self.start_reading(len(states))
        with self.with_kernels(drafter.modules) as modules:
            for start in range(0, len(states), READ_TOGETHER):
                part = slice(start, start + READ_TOGETHER)
                cache.add(drafter.keys_values(modules.network, states[part], following[part], cache.end))
        cache.newest_aux_states = states[-1:].clone()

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
        if self._retrieval is not None:
            self._retrieval.learn(result, self.predicted)
        elif self._rates is not None:
            self._rates.learn(self.predicted, result.tokens)
        if result.aux_states is not None:
            self.unread.append(result.aux_states)
            self.max_depth = self._drafter.max_depth
        self.scratch = None
