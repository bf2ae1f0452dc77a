"""What DFlash, DeLS-Spec and EAGLE-3 share: reading the target's states, and growing a tree from a forecast."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...checkpoints import Contents
from ...checkpoints.networks import with_network
from ...core.top_k import TopK
from ...core.tree import TYPICAL_ACCEPTANCE, Children, DraftBudget, TokenPath, Tree, grow_tree
from ...hf.config import layer_count
from ...hf.versions import INDEXES_HIDDEN_STATES
from ...networks.shared_embeddings import share_embeddings
from ...runner.aux_states import joined
from ..acceptance import AcceptanceRates
from ..base import Drafter, DraftRequest, DraftState, Settings, Turn, VerifyResult
from ..retrieval.drafter import DEFAULT_CAPACITY, RetrievalState
from ..retrieval.memory import RetrievalMemory
from ..retrieval.weights import MixtureWeights
from .context import DraftKVCache
from .forecast import Forecast, NetworkOutlook
from .ranking import NOTHING, AsAccepted, AsPredicted, Ranking, WithRetrieval

BACKLOG = 32  # unread tokens that count as part of a draft's cost
READ_TOGETHER = 512
TABLES = "retrieval"


@dataclass
class NetworkMemory:
    rates: AcceptanceRates
    trust: MixtureWeights  # in the network beside retrieval
    tables: RetrievalMemory | None


class NetworkDrafter(Drafter[NetworkMemory]):
    method: str

    def __init__(
        self, model: Any, settings: Settings, network: Any, saved: Contents | None = None, retrieval: bool = False
    ) -> None:
        if not isinstance(retrieval, bool):
            raise ValueError(f"`retrieval` must be True or False, not {retrieval!r}.")
        self.shared, self.taps = share_embeddings(model), tuple(network.config.taps)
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
        vocabulary, reads = network.config.vocabulary, network.fc.in_features // len(self.taps)
        borrows = not (vocabulary.own_embedding and vocabulary.own_head)
        needs = {
            f"a vocabulary of {vocabulary.size} tokens": vocabulary.size == size,
            f"a width of {reads}": reads == width,
            f"a width of {network.fc.out_features}": network.fc.out_features == width or not borrows,
            f"the hidden states {list(self.taps)}": all(0 <= tap <= depth for tap in self.taps),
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

    def follow(self, features: Tensor) -> Tensor:
        """The model may have been cast since. Its states may also come from another of its devices."""
        network, table = self.modules.network, self.shared.embedding
        if (network.fc.weight.dtype, network.fc.weight.device) != (table.dtype, table.device):
            self._place(network, table)
        return features.to(network.fc.weight)

    def loaded_memory(self) -> NetworkMemory:
        return NetworkMemory(AcceptanceRates(), MixtureWeights(), None if self._tables is None else self._tables.fork())

    def begin(self, request: DraftRequest) -> "NetworkState":
        memory = self.memory
        ranking: Ranking = AsAccepted(memory.rates) if self.settings.budget is None else AsPredicted()
        if memory.tables is not None:
            ranking = WithRetrieval(RetrievalState(request, memory.tables), memory.trust)
        return NetworkState(request, self, ranking)

    def propose(self, turn: Turn) -> dict[int, Tree]:
        states = cast(list[NetworkState], list(turn.states.values()))
        return dict(zip(turn.states, self.trees(states, [turn.allowances[row] for row in turn.states]), strict=True))

    def trees(self, states: Sequence["NetworkState"], allowances: Sequence[DraftBudget]) -> list[Tree]:
        with self._forecasting(states) as forecasts:
            return [
                Tree.root(state.tokens[-1]) if forecast is None else state.grow(forecast, allowance)
                for state, forecast, allowance in zip(states, forecasts, allowances, strict=True)
            ]

    @contextmanager
    def outlook(self, states: Sequence[Any], with_states: bool) -> Iterator[NetworkOutlook]:
        with self._forecasting(states) as forecasts:
            yield NetworkOutlook(forecasts, self.draft_tokens, len(self.shared.head.weight))

    @contextmanager
    def _forecasting(self, states: Sequence["NetworkState"]) -> Iterator[list[Forecast | None]]:
        """None for a text of which the target has given no states yet."""
        for state in states:
            state.read()
        if not (ready := [state for state in states if len(state.context)]):
            yield [None] * len(states)
            return
        with ready[0].beside(self.modules) as modules:
            found = dict(zip(ready, self.forecasts(modules, ready), strict=True))
            yield [found.get(state) for state in states]

    @abstractmethod
    def keys_values(self, network: Any, features: Tensor, following: list[int], first: int) -> Tensor:
        """For some of a text, from position `first`. `following` holds the token after each row of `features`."""

    @abstractmethod
    def forecasts(self, modules: Any, states: Sequence["NetworkState"]) -> list[Forecast]: ...

    def contents(self) -> Contents:
        tables = self.memory.tables
        tensors = {} if tables is None else {f"{TABLES}.{name}": one for name, one in tables.tensors().items()}
        own = Contents(self.method, tensors, {"retrieval": tables is not None}, self._training)
        return with_network(own, self.modules.network)


class NetworkState(DraftState):
    requires_model_outputs = True  # the stock loop then hands over the hidden states

    def __init__(self, request: DraftRequest, drafter: NetworkDrafter, ranking: Ranking) -> None:
        super().__init__(request)
        self.context, self.beside = DraftKVCache(), request.beside
        self.model_kwargs_overrides = {"output_hidden_states": list(drafter.taps) if INDEXES_HIDDEN_STATES else True}
        self._drafter, self._ranking = drafter, ranking
        self._unread: list[Tensor] = []  # the target's states, up to the token before the root
        self._predictions: dict[TokenPath, TopK] = {}
        self._step_seconds = 0.0

    def catch_up(self) -> None:
        if sum(map(len, self._unread)) > BACKLOG:
            self.read()

    def read(self) -> None:
        if not self._unread:
            return
        features, context = self._drafter.follow(torch.cat(self._unread)), self.context
        self._unread = []
        if not len(context):  # a cache that came with the call has no states to give
            context.first = context.end = max(len(self.tokens) - 1 - len(features), 0)
        following = ([0] * len(features) + self.tokens[-len(features) :])[-len(features) :]  # embeddings have no ids
        with self.beside(self._drafter.modules) as modules:
            for start in range(0, len(features), READ_TOGETHER):
                part = slice(start, start + READ_TOGETHER)
                context.add(self._drafter.keys_values(modules.network, features[part], following[part], context.end))
        context.newest_features = features[-1:].clone()

    def propose(self, allowance: DraftBudget) -> Tree:
        return self._drafter.trees([self], [allowance])[0]

    def grow(self, forecast: Forecast, allowance: DraftBudget) -> Tree:
        paths: dict[int, TokenPath] = {0: ()}
        # The n-th child of a node cannot have a chance above 1/n.
        useful = sum(least * (rank + 1) < 1 for rank, least in enumerate(allowance.min_probs))
        count = max(8, useful * allowance.branches)

        def expand(tree: Tree, nodes: list[int]) -> list[Children]:
            for node in filter(None, nodes):
                paths[node] = (*paths[tree.parents[node]], tree.tokens[node])
            open_nodes = [
                node
                for node in nodes
                if not node or (tree.depths[node] < forecast.depth and paths[node][:-1] in self._predictions)
            ]
            hoped = TYPICAL_ACCEPTANCE * sum(tree.chances[node] for node in open_nodes)
            if open_nodes == [0] or hoped > allowance.tokens_per_second * self._step_seconds:
                asked, began = [paths[node] for node in open_nodes], perf_counter()
                self._predictions.update(zip(asked, forecast.predict(asked, count), strict=True))
                self._step_seconds = perf_counter() - began
            return [self._ranking.children(paths[node], self._predictions.get(paths[node], NOTHING)) for node in nodes]

        self._predictions = {}
        return grow_tree(self.tokens[-1], expand, allowance, forecast.width if allowance.branches else 1)

    def learn(self, outcome: VerifyResult) -> None:
        self._ranking.learn(outcome, self._predictions)
        self._predictions = {}
        if outcome.features is not None:
            self._unread.append(outcome.features)

    def get_candidates(self, input_ids: Any, **kwargs: Any) -> Any:
        outputs = kwargs.get("model_outputs")
        if outputs is not None and (features := joined(outputs.hidden_states, self._drafter.taps)) is not None:
            is_prompt = not len(self.context)
            self._unread.append(features[0, : None if is_prompt else kwargs["n_last_matches"] + 1])
        return super().get_candidates(input_ids)
