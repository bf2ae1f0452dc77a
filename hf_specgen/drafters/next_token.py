"""The base class for drafters that users write."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from operator import index
from typing import Any

from ..core.stats import Totals
from ..core.tree import Children, DraftBudget, TokenPath, Tree, grow_tree
from ..hf.placement import checked_model
from ..runner import ModelRunner
from .acceptance import AcceptanceRates, Offers
from .base import Drafter, DraftRequest, DraftState, Settings, VerifyResult


class NextTokenDrafter(ABC):
    """Subclass it, write `suggest`, and pass an instance as `assistant_model`. Lossless, whatever it suggests.

    The options are those of `load_drafter`.
    """

    def __init__(
        self,
        model: Any,
        *,
        budget: int | None = None,
        shape: str = "tree",
        kernels: bool = True,
        prepack: bool = False,
        remember: bool = True,
    ) -> None:
        model = checked_model(model)
        # It holds a `Drafter` instead of being one, so that no name in a subclass can meet one of ours.
        inner = self._hf_specgen_drafter = _Suggested(model, Settings(budget, shape, kernels, prepack, remember), self)
        self.config, self.generation_config = inner.config, inner.generation_config
        ModelRunner(model, kernels, prepack).warm_up(timed=budget is None)

    @abstractmethod
    def suggest(self, tokens: list[int]) -> Mapping[int, float]:
        """Tokens that may follow `tokens`, each with its probability. Rough ones are corrected by what is accepted.

        `tokens` are the prompt, the answer so far, and the drafts on one branch of the tree.
        """

    @property
    def stats(self) -> Totals:
        return self._hf_specgen_drafter.stats

    def reset(self) -> None:
        """Forget what was accepted, and zero `stats`."""
        self._hf_specgen_drafter.reset()


def our_drafter(assistant: Any) -> Drafter[Any] | None:
    """What `assistant_model` stands for, if it is ours."""
    if isinstance(assistant, type) and issubclass(assistant, NextTokenDrafter):
        raise TypeError(f"`assistant_model` takes an instance, not a class: pass `{assistant.__name__}(model)`.")
    if not isinstance(assistant, NextTokenDrafter):
        return assistant if isinstance(assistant, Drafter) else None
    if not hasattr(assistant, "_hf_specgen_drafter"):
        raise TypeError(f"{type(assistant).__name__}.__init__ must call `super().__init__(model)`.")
    return assistant._hf_specgen_drafter


class _Suggested(Drafter[AcceptanceRates]):
    def __init__(self, model: Any, settings: Settings, owner: NextTokenDrafter) -> None:
        self.owner = owner
        super().__init__(model, settings)

    def loaded_memory(self) -> AcceptanceRates:
        return AcceptanceRates()

    def begin(self, request: DraftRequest) -> DraftState:
        return _State(request, self)


class _State(DraftState):
    def __init__(self, request: DraftRequest, drafter: _Suggested) -> None:
        super().__init__(request)
        self._drafter, self._rates = drafter.owner, drafter.memory
        self._offers: dict[TokenPath, Offers] = {}  # this round's

    def propose(self, allowance: DraftBudget) -> Tree:
        return grow_tree(self.tokens[-1], lambda tree, nodes: map(self._children, map(tree.path_to, nodes)), allowance)

    def _children(self, path: TokenPath) -> Children:
        suggested = self._drafter.suggest([*self.tokens, *path])
        try:
            offers = [(index(token), float(probability)) for token, probability in suggested.items()]
        except (AttributeError, TypeError, ValueError):
            offers = None
        if offers is None or not all(0 <= probability <= 1 for _, probability in offers):
            raise ValueError(
                f"{type(self._drafter).__name__}.suggest must return a dict from token ids to probabilities "
                f"from 0 to 1, or an empty one, not {suggested!r:.80}."
            )
        self._offers[path] = sorted(offers, key=lambda offer: -offer[1])
        return self._rates.children(self._offers[path])

    def learn(self, outcome: VerifyResult) -> None:
        self._rates.learn_along(self._offers, outcome.tokens)
        self._offers = {}
