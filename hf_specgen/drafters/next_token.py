"""The base class for drafters that users write."""

from abc import abstractmethod
from collections.abc import Mapping
from operator import index
from typing import Any

from ..target import Target
from ..target.placement import checked_model
from ..tree import Allowance, Children, Path, Tree, grow_tree
from .acceptance import AcceptanceRates, Offers
from .base import Drafter, DraftState, Outcome, Request, Settings


class NextTokenDrafter(Drafter[AcceptanceRates]):
    """Subclass it, write `suggest`, and pass an instance as `assistant_model`. Lossless, whatever it suggests.

    It takes the options that all drafters take: `budget`, `shape`, `kernels`, `prepack` and `remember`.
    """

    def __init__(self, model: Any, *, budget: int | None = None, **options: Any) -> None:
        model, settings = checked_model(model), Settings(budget, **options)
        super().__init__(model, settings)
        Target(model, settings.kernels, settings.prepack).warm_up(timed=budget is None)

    @abstractmethod
    def suggest(self, tokens: list[int]) -> Mapping[int, float]:
        """Tokens that may follow `tokens`, each with its probability. Rough ones are corrected by what is accepted.

        `tokens` are the prompt, the answer so far, and the drafts on one branch of the tree.
        """

    def loaded_memory(self) -> AcceptanceRates:
        return AcceptanceRates()

    def begin(self, request: Request) -> DraftState:
        return _State(request, self)


class _State(DraftState):
    def __init__(self, request: Request, drafter: NextTokenDrafter) -> None:
        super().__init__(request)
        self._drafter, self._rates = drafter, drafter.memory
        self._offers: dict[Path, Offers] = {}  # this round's

    def propose(self, allowance: Allowance) -> Tree:
        return grow_tree(self.tokens[-1], lambda tree, nodes: map(self._children, map(tree.path_to, nodes)), allowance)

    def _children(self, path: Path) -> Children:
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

    def learn(self, outcome: Outcome) -> None:
        self._rates.learn_along(self._offers, outcome.tokens)
        self._offers = {}
