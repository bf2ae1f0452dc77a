"""What every drafter is: shared weights and memory, and one state for each request."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation.candidate_generator import CandidateGenerator

from ..checkpoints import Contents, Savable, TargetIdentity
from ..core.cost import PassCost
from ..core.stats import Totals
from ..core.top_k import TOP, TopK, top_k_of
from ..core.tree import MAX_NODES, DraftBudget, TokenPath, Tree
from ..engine.scheduler import Budget, Experience, MeasuredBudget
from ..runner.batch import Batch
from .acceptance import RankRates

Memory = TypeVar("Memory")
_counting = threading.Lock()  # not on the drafter, which must stay picklable


@dataclass(frozen=True)
class Settings:
    """The options that all drafters take."""

    budget: int | None = None
    shape: str = "tree"
    kernels: bool = True
    prepack: bool = False
    remember: bool = True

    def __post_init__(self) -> None:
        budget = self.budget
        if budget is not None and (
            isinstance(budget, bool) or not isinstance(budget, Integral) or not 1 <= budget <= MAX_NODES
        ):
            raise ValueError(
                f"`budget` must be a whole number from 1 to {MAX_NODES}, or None to choose it each round, "
                f"not {budget!r}."
            )
        if self.shape not in ("tree", "chain"):
            raise ValueError(f"`shape` must be 'tree' or 'chain', not {self.shape!r}.")
        for name in ("kernels", "prepack", "remember"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")
        if self.prepack and not self.kernels:
            raise ValueError("`prepack=True` replaces the model's operators, so it cannot go with `kernels=False`.")


@dataclass(frozen=True)
class DraftRequest:
    """One row of a `generate` call."""

    prompt: list[int]  # empty if the call was given embeddings
    encoder_inputs: dict[str, Tensor] | None = None
    beside: Callable[[Any], AbstractContextManager[Any]] = nullcontext  # runs a module on the target's kernels


@dataclass(frozen=True)
class VerifyResult:
    """What became of a draft."""

    tree: Tree  # as scored, which may be less than was proposed
    path: list[int]  # accepted nodes, root first
    tokens: list[int]  # the token emitted after each of them
    logits: Tensor  # [nodes, vocabulary]: the target's, before any processor
    features: Tensor | None = None  # [tokens, taps × width]: the tapped states of the path, or at first of the prompt
    glanced: list[TopK] | None = None  # the `predictions`, if they have been fetched from the device

    @property
    def predictions(self) -> list[TopK]:
        """The target's likeliest tokens after each node."""
        return top_k_of(self.logits, TOP) if self.glanced is None else self.glanced


class DraftState(CandidateGenerator, ABC):
    """Drafts for one request. It is a real `CandidateGenerator`, so the stock assisted loop can run it too."""

    num_drafting_tokens = 8  # the length of a chain under the stock loop

    def __init__(self, request: DraftRequest) -> None:
        self.tokens = list(request.prompt)
        self._chain: Tree | None = None

    def catch_up(self) -> None:
        """Work that piles up while no drafts are asked for. It is not held against the next draft."""

    @abstractmethod
    def propose(self, allowance: DraftBudget) -> Tree:
        """A tree rooted at the last of `self.tokens`, with its likeliest nodes first."""

    def learn(self, outcome: VerifyResult) -> None:
        """Called after every pass, while `self.tokens` still ends at the root."""

    def observe(self, outcome: VerifyResult) -> None:
        self.learn(outcome)
        self.tokens += outcome.tokens

    def get_candidates(self, input_ids: Any, **kwargs: Any) -> Any:
        self.catch_up()
        self._chain = self.propose(DraftBudget.pinned(self.num_drafting_tokens + 1, branches=False))
        return torch.cat([input_ids, input_ids.new_tensor([self._chain.tokens[1:]])], dim=-1), None

    def update_candidate_strategy(self, input_ids: Any, scores: Tensor, num_matches: int) -> None:
        assert self._chain is not None
        count = int(num_matches) + 1
        self.observe(VerifyResult(self._chain, list(range(count)), input_ids[0, -count:].tolist(), scores[0]))


@dataclass(frozen=True)
class Turn:
    """One round's drafting for the whole batch. Each mapping is keyed by row."""

    session: Batch
    roots: Mapping[int, int]  # the newest token of every running row
    states: Mapping[int, DraftState]  # of the rows that want drafts
    allowances: Mapping[int, DraftBudget]


class Reading(NamedTuple):
    """A drafter's whole prediction after some paths."""

    logits: Tensor  # [paths, tokens of the target]
    states: Tensor | None  # [paths, width]: what its output head read


class Outlook(Protocol):
    """One round's predictions for some rows."""

    depth: int  # the most drafts in a row
    branches: bool

    def read(self, paths: Sequence[list[TokenPath]]) -> list[Reading | None]:
        """For each row's paths, whose parents have been read before. None where there is nothing to say."""


class Proposer(Protocol):
    """What the loop needs of a drafter."""

    @property
    def branches(self) -> bool: ...

    def begin(self, request: DraftRequest) -> DraftState: ...

    def catch_up(self, states: Sequence[DraftState]) -> None: ...

    def propose(self, turn: Turn) -> dict[int, Tree]: ...


class Drafter(Savable, Generic[Memory]):
    """Pass it to `generate` as `assistant_model`. Made by `load_drafter`; to write one, see `NextTokenDrafter`."""

    exit_layer: int | None = None  # how many of the target's layers it wants to run ahead of the others
    taps: tuple[int, ...] = ()  # which of the target's `hidden_states` it wants to read
    # Why it has no `outlook`, if it has none.
    lacks_distribution: str | None = "its drafts are looked up, not drawn from a distribution"
    hidden_size: int | None = None  # of the states in its readings

    def __init__(self, model: Any, settings: Settings) -> None:
        self.settings = settings
        # `pipeline` reads an assistant's `config`, and Whisper writes to its `generation_config`.
        self.config, self.generation_config = model.config, GenerationConfig()
        self.made_for = TargetIdentity.of(model)
        self._warned: set[str] = set()
        self.reset()

    @abstractmethod
    def loaded_memory(self) -> Memory:
        """A fresh copy of what the drafter knows before any call."""

    @abstractmethod
    def begin(self, request: DraftRequest) -> DraftState: ...

    def catch_up(self, states: Sequence[DraftState]) -> None:
        for state in states:
            state.catch_up()

    def outlook(self, states: Sequence[DraftState], with_states: bool) -> AbstractContextManager[Outlook]:
        """In place of `propose`, for verifiers that need the drafter's distribution."""
        raise NotImplementedError(self.lacks_distribution)

    def propose(self, turn: Turn) -> dict[int, Tree]:
        return {row: state.propose(turn.allowances[row]) for row, state in turn.states.items()}

    def contents(self) -> Contents:
        raise ValueError(
            "This drafter holds nothing of its own to save: save the draft model with its own `save_pretrained`."
        )

    def _to_save(self) -> tuple[Contents, TargetIdentity]:
        return self.contents(), self.made_for

    def reset(self) -> None:
        """Forget all that was learned in calls, and zero `stats`."""
        self.stats = Totals()
        self._memory, self._experience = self.loaded_memory(), Experience()
        self._rank_rates: dict[Hashable, RankRates] = {}

    @property
    def memory(self) -> Memory:
        """What a new request starts from and adds to."""
        return self._memory if self.settings.remember else self.loaded_memory()

    @property
    def branches(self) -> bool:
        return self.settings.shape == "tree"

    def new_budget(self, pass_cost: Callable[[], PassCost]) -> Budget:
        if self.settings.budget is not None:
            return Budget(int(self.settings.budget))
        return MeasuredBudget(pass_cost(), self._experience if self.settings.remember else Experience())

    def rank_rates(self, rule: Hashable) -> RankRates:
        return self._rank_rates.setdefault(rule, RankRates()) if self.settings.remember else RankRates()

    def check_target(self, model: Any) -> None:
        if (shape := TargetIdentity.shape_of(model)) != self.made_for.shape:
            raise ValueError(
                f"This drafter was made for {self.made_for.shape}, not for {shape}: "
                "call `hf_specgen.load_drafter` with this model."
            )

    def count(self, call: Totals) -> None:
        with _counting:
            self.stats.add(call)

    def first_fallback_for(self, reason: str) -> bool:
        is_new = reason not in self._warned
        self._warned.add(reason)
        return is_new

    def __repr__(self) -> str:
        return f"{type(self).__name__}(for {self.made_for.shape}, {self.settings})"
