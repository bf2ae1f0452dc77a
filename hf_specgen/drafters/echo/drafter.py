"""ECHO: the target's own early layers explore drafts, and its late layers take up their states."""

from time import perf_counter
from typing import Any, cast

from torch import Tensor

from ...checkpoints import Contents
from ...core.top_k import top_k_of
from ...core.tree import MAX_NODES, Tree
from ...hf.config import layer_count, text_config
from ...networks.exit_adapter import ExitAdapter
from ...runner.split_batch import SplitBatch
from ..base import DraftRequest, Settings, Turn
from ..retrieval.drafter import DEFAULT_CAPACITY, RetrievalDrafter
from .policy import InnerLoopPolicy
from .states import EARLY_TOP, Agreement, EchoState, PathState, RerankState

RULES = {"rerank": (RerankState, 3), "path": (PathState, 5)}  # each with its buffer under a pinned budget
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

    exit_layer: int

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
        self._state_kind, pinned_buffer = RULES[rule]
        self._paced = settings.budget is None and rule == "rerank"
        self._buffer, self._width = buffer or (MOST_STEPS if self._paced else pinned_buffer), width
        self._adapter = _saved_adapter(saved, self.exit_layer) if saved else None
        self._first_share = _share_of_weights(model, self.exit_layer)
        super().__init__(model, settings, saved, capacity)

    def reset(self) -> None:
        super().reset()
        self.agreement, self._pace = Agreement(), InnerLoopPolicy(self._first_share)

    def begin(self, request: DraftRequest) -> EchoState:
        return self._state_kind(request, self.memory, self.agreement)

    def contents(self) -> Contents:
        tensors = {} if self._adapter is None else self._adapter.rounded_weights(ADAPTER)
        return Contents("echo", self.memory.tensors() | tensors, self._options, self._training)

    def propose(self, turn: Turn) -> dict[int, Tree]:
        drafts = super().propose(turn)
        if not isinstance(turn.session, SplitBatch) or not drafts:
            return drafts
        self._pace.rest()
        for _ in range(self._buffer):
            better = self._inner_step(turn, turn.session, drafts)
            if better is None:
                break
            drafts = better
        return drafts

    def _inner_step(self, turn: Turn, session: SplitBatch, drafts: dict[int, Tree]) -> dict[int, Tree] | None:
        """The drafts after one more run of the early layers, or None if there is no room or reason for one."""
        states = cast(dict[int, EchoState], turn.states)
        allowance = next(iter(turn.allowances.values()))
        final = len(allowance.min_probs) + 1
        width = min(self._width or self.settings.budget or final, session.spare - final)
        explored = 0.0
        if self._paced and width > 0:
            chances = _mean_by_rank([_chances(states[row], tree) for row, tree in drafts.items()])
            width = self._pace.best_width(chances[:width], allowance.prices)
            explored = sum(chances[:width])
        elif self.settings.budget is None and self._width is None:
            width = min(width, 8)  # the paper's rule has no estimate of gain to set against cost
        if width < 1:
            return None

        start = perf_counter()
        trees = {row: Tree.root(root) for row, root in turn.roots.items()}
        for row, state in states.items():
            trees[row] = state.to_explore(turn.allowances[row], width, self._buffer).within(session.vocabulary_size)
        found = session.explore(trees, None if self._adapter is None else self._adapt)
        if not found:
            return None
        for row in found.keys() & states.keys():
            nodes, logits = found[row]
            states[row].take(trees[row], nodes, top_k_of(logits, EARLY_TOP))
        better = super().propose(turn)
        if self._paced:
            gained = sum(sum(better[row].chances) - sum(drafts[row].chances) for row in drafts) / len(drafts)
            spent = (perf_counter() - start) * allowance.tokens_per_second / len(turn.roots)
            self._pace.learn(explored, gained, spent / allowance.prices[width - 1])
        return better

    def _adapt(self, states: Tensor) -> Tensor:
        assert self._adapter is not None
        if self._adapter.mean.device != states.device:
            self._adapter.to(states.device)
        return self._adapter(states)


def _saved_adapter(saved: Contents, exit_layer: int) -> ExitAdapter | None:
    weights = {name.removeprefix(ADAPTER): one for name, one in saved.tensors.items() if name.startswith(ADAPTER)}
    if weights and (trained := saved.options["exit_layer"]) != exit_layer:
        raise ValueError(
            f"This drafter's adapter was trained for `exit_layer={trained}`: leave the option out, or train another."
        )
    return ExitAdapter.from_weights(weights) if weights else None


def _share_of_weights(model: Any, exit_layer: int) -> float:
    """Of all the weights that a pass reads, the share in the early layers and the head."""
    config = text_config(model)
    head = getattr(config, "vocab_size", 0) * getattr(config, "hidden_size", 0)
    layers = max(model.num_parameters() - head * (1 if getattr(config, "tie_word_embeddings", False) else 2), 1)
    return (layers * exit_layer / max(layer_count(model), exit_layer) + head) / (layers + head)


def _chances(state: EchoState, tree: Tree) -> list[float]:
    return [tree.chances[node] for node in state.unexplored(tree)]


def _mean_by_rank(rows: list[list[float]]) -> list[float]:
    return [sum(row[rank] for row in rows if rank < len(row)) / len(rows) for rank in range(max(map(len, rows)))]
