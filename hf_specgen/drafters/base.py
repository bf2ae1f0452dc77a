"""The one drafting interface: a `Drafter` that the user keeps, and a `DraftState` for each sequence.

A method says what may follow a path of draft tokens, in up to two stages:

1. `Drafter.next_logits` runs a network on the paths of all sequences at once. Methods without one leave it out.
2. `DraftState.candidates` gives each path's likely next tokens, with the probability that each is accepted.

The `Proposer` grows trees from those answers, and decides when another step of the network is worth its time.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Generic, Self, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from transformers import GenerationConfig

from ..checkpoints import Contents, Savable, TargetIdentity
from ..core.draft_budget import Candidates, DraftBudget
from ..core.history import History
from ..core.protocols import DraftRequest, VerifyResult
from ..core.stats import Totals
from ..core.top_k import TopK
from ..core.tree import MAX_NODES, TokenPath
from ..hf.config import shallow_copy
from ..hf.generate_call import Call
from ..hf.token_ids import as_texts, token_ids
from ..runner import Batch, ModelRunner
from ..utils.pickles import copy_attributes, restore_attributes
from .acceptance import RankRates
from .copying import Documents, MatchRates
from .copying.documents import MOST_TOKENS as MOST_DOCUMENT_TOKENS
from .device.rates import TreeRates
from .proposer import Proposer

Memory = TypeVar("Memory")
# These are not kept on the drafter, because it must stay picklable.
_counting, _adding = threading.Lock(), threading.Lock()
_runners: WeakKeyDictionary["Drafter[Any]", WeakSet[ModelRunner]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Settings:
    """The options that all drafters take."""

    budget: int | None = None
    shape: str = "tree"
    kernels: bool = True
    prepack: bool = False
    remember: bool = True
    graphs: bool = True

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
        for name in ("kernels", "prepack", "remember", "graphs"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")
        if self.prepack and not self.kernels:
            raise ValueError("`prepack=True` replaces the model's operators, so it cannot go with `kernels=False`.")


class DraftOutput(ABC):
    """What a network predicts after some paths of one sequence."""

    hidden_states: Tensor | None  # [paths, hidden size]: the input of its output head

    @abstractmethod
    def top_k(self, count: int) -> list[TopK]:
        """For each path, about so many of the target's tokens."""

    @abstractmethod
    def target_logits(self) -> Tensor:
        """[paths, tokens of the target], for verifiers that need drafts to be sampled."""


class DraftState(ABC):
    """What a drafter knows of one sequence."""

    max_depth = 0  # of the nodes that its network can predict; 0 if it has no network, or none that can run now
    branches = True  # whether its network can follow several paths in one round

    def __init__(self, request: DraftRequest) -> None:
        self.request, self.tokens = request, list(request.prompt)
        self.predicted: dict[TokenPath, TopK] = {}  # the network's answers in this round
        self.network_seconds = 0.0  # its share of the time that those took
        self.min_prob = 0.0  # below which no draft was worth scoring, the last time that drafts were asked for
        self.with_kernels: Callable[[Any], AbstractContextManager[Any]] = nullcontext  # see `Batch.with_kernels`
        self.place: tuple[Batch, int] | None = None  # the target's batch, and this sequence's key in it

    def wants_network(self, budget: DraftBudget) -> bool:
        """Whether its network should run in the round that starts now."""
        return self.max_depth > 0

    def paths_per_step(self, budget: DraftBudget) -> int:
        """How many paths are worth giving to the network at once."""
        return 1

    def note(self, paths: list[TokenPath], output: DraftOutput, budget: DraftBudget) -> None:
        """Called after each step of its network."""
        return

    @abstractmethod
    def candidates(self, path: TokenPath) -> Candidates:
        """What may follow `self.tokens` and then `path`, likeliest first."""

    @abstractmethod
    def learn(self, result: VerifyResult) -> None:
        """Called after every pass, while `self.tokens` still ends with the root of the tree."""

    def observe(self, result: VerifyResult) -> None:
        self.learn(result)
        self.tokens += result.tokens
        self.predicted, self.network_seconds = {}, 0.0

    def close(self) -> None:
        """Called when the sequence has ended."""
        return


class Drafter(Savable, Generic[Memory]):
    """Pass it to `generate` as `assistant_model`. Made by `load_drafter`; to write one, see `NextTokenDrafter`."""

    aux_layers: tuple[int, ...] = ()  # which of the target's `hidden_states` it reads
    # Why its drafts cannot be sampled, if they cannot.
    lacks_distribution: str | None = "its drafts are looked up, not drawn from a distribution"
    hidden_size: int | None = None  # of the `hidden_states` in its outputs

    documents: Documents
    loaded_documents = Documents()  # those that it was saved with

    def __init__(self, model: Any, settings: Settings) -> None:
        self.settings = settings
        # `pipeline` reads an assistant's `config`, and Whisper writes to its `generation_config`.
        self.config, self.generation_config = model.config, GenerationConfig()
        self.made_for = TargetIdentity.of(model)
        self._warned: set[str] = set()
        self.reset()

    @property
    def has_retrieval(self) -> bool:
        """Whether it drafts from a sequence's own text."""
        return False

    @abstractmethod
    def loaded_memory(self) -> Memory:
        """A fresh copy of what the drafter knows before any call."""

    @abstractmethod
    def begin(self, request: DraftRequest) -> DraftState: ...

    def catch_up(self, states: Sequence[Any]) -> None:
        """Read what piled up while no drafts were asked for, such as prompts. This is timed apart from drafting."""
        return

    def next_logits(self, paths: Mapping[Any, list[TokenPath]]) -> Mapping[Any, DraftOutput]:
        """One step of its network, for some states. A round starts with the empty path, and parents come first."""
        return {}

    def prepare(self, model: Any) -> None:
        """Do now what the first call would, and refuse a model that this drafter cannot work with."""
        runner = self.runner_for(model)
        runner.warm_up(timed=self.settings.budget is None)
        if self.aux_layers and not runner.returns_hidden_states(self.aux_layers):
            raise ValueError(
                f"This {type(model).__name__} does not return the hidden states that the drafter reads: "
                "use the default drafter."
            )

    def open_batch(self, runner: ModelRunner, call: Call | None) -> Batch:
        """The target's batch for a `generate` call or, given None, for sequences that will be added later."""
        return runner.open_empty() if call is None else runner.open(call)

    def proposer(self, target: Batch | None) -> Proposer:
        return Proposer(self, target)

    def runner_for(self, model: Any) -> ModelRunner:
        runner = ModelRunner.of(model, self.settings.kernels, self.settings.prepack, self.settings.graphs)
        with _counting:
            _runners.setdefault(self, WeakSet()).add(runner)
        return runner

    def release(self) -> None:
        """Free the memory that is kept between calls for speed. The drafter goes on working, and forgets nothing."""
        with _counting:
            runners = list(_runners.get(self, ()))
        for runner in runners:
            runner.release()

    def add_documents(self, texts: Any, tokenizer: Any = None) -> None:
        """Draft from these texts too, until `reset()`. They are saved with the drafter.

        Args:
            texts: Strings, or lists of token ids. A drafter holds up to 20 million tokens of them.
            tokenizer: For strings. By default it is loaded from where the model was.
        """
        new = token_ids(as_texts(texts), self.config, tokenizer, "document", MOST_DOCUMENT_TOKENS)
        with _adding:
            self.documents = self.documents.plus(new)

    def contents(self) -> Contents:
        raise ValueError(
            "This drafter holds nothing of its own to save: save the draft model with its own `save_pretrained`"
            + (", and add the documents again after loading it." if self.documents else ".")
        )

    def _to_save(self) -> tuple[Contents, TargetIdentity]:
        own = self.contents()
        return replace(own, tensors=own.tensors | self.documents.tensors()), self.made_for

    def reset(self) -> None:
        """Forget all that was learned in calls, and the documents added since loading. Zero `stats`."""
        self.stats, self.documents, self._match_rates = Totals(), self.loaded_documents, MatchRates()
        self._memory, self._history, self._tree_rates = self.loaded_memory(), History(), TreeRates()
        self._rank_rates: dict[Hashable, RankRates] = {}
        self._users: dict[Hashable, Any] = {}

    @property
    def memory(self) -> Memory:
        """What a new sequence starts from and adds to."""
        return self._memory if self.settings.remember else self.loaded_memory()

    @property
    def history(self) -> History:
        return self._history if self.settings.remember else History()

    def rank_rates(self, rule: Hashable) -> RankRates:
        return self._rank_rates.setdefault(rule, RankRates()) if self.settings.remember else RankRates()

    def tree_rates(self) -> TreeRates:
        return self._tree_rates if self.settings.remember else TreeRates()

    def for_user(self, user: Hashable) -> Self:
        """A twin that shares the weights and documents but learns apart, so that no user's text speeds up another's."""
        if user is None:
            return self
        if user not in self._users:
            twin = shallow_copy(self, loaded_documents=self.documents)
            twin.reset()
            self._users[user] = twin
        return self._users[user]

    def match_rates(self) -> MatchRates:
        return self._match_rates if self.settings.remember else MatchRates()

    def check_target(self, model: Any) -> None:
        if (shape := TargetIdentity.shape_of(model)) == self.made_for.shape:
            return
        if model.config is not self.config or self.aux_layers:
            raise ValueError(
                f"This drafter was made for {self.made_for.shape}, not for {shape}: "
                "call `hf_specgen.load_drafter` with this model."
            )
        self.made_for = TargetIdentity.of(model)  # it is the same model, as after `resize_token_embeddings`

    def check_can_sample(self) -> None:
        if self.lacks_distribution:
            raise ValueError(
                f"This verifier weighs each draft by its probability, and cannot go with this drafter, since "
                f"{self.lacks_distribution}: use a draft model or a drafting network without retrieval, "
                "or the match rule."
            )

    def count(self, call: Totals) -> None:
        with _counting:
            self.stats.add(call)

    def first_fallback_for(self, reason: str) -> bool:
        is_new = reason not in self._warned
        self._warned.add(reason)
        return is_new

    __getstate__ = copy_attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1 kept other estimates of speed. They are learned again within a few passes.
        estimates = {"_history": History(), "_tree_rates": TreeRates(), "_match_rates": MatchRates()}
        restore_attributes(self, {**estimates, "documents": Documents(), "_users": {}, **state})
        vars(self).pop("_experience", None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(for {self.made_for.shape}, {self.settings})"
