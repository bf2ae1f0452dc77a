"""The base class for drafters that users write."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from operator import index
from typing import Any

from ..core.draft_budget import Candidates
from ..core.protocols import DraftRequest, VerifyResult
from ..core.stats import Totals
from ..core.tree import TokenPath
from ..hf.placement import checked_model
from .acceptance import AcceptanceRates
from .base import Drafter, DraftState, Settings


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
        graphs: bool = True,
    ) -> None:
        model = checked_model(model)
        # It holds a `Drafter` instead of being one, so that no name in a subclass can clash with one of ours.
        inner = self._hf_specgen_drafter = CustomDrafter(
            model, Settings(budget, shape, kernels, prepack, remember, graphs), self
        )
        self.config, self.generation_config = inner.config, inner.generation_config
        inner.prepare(model)

    @abstractmethod
    def suggest(self, tokens: list[int]) -> Mapping[int, float]:
        """Tokens that may follow `tokens`, each with its probability. Rough ones are corrected by what is accepted.

        `tokens` are the prompt, the answer so far, and the drafts on one branch of the tree.
        """

    @property
    def stats(self) -> Totals:
        return self._hf_specgen_drafter.stats

    def add_documents(self, texts: Any, tokenizer: Any = None) -> None:
        """Draft from these strings or lists of token ids too, until `reset()`."""
        self._hf_specgen_drafter.add_documents(texts, tokenizer)

    def reset(self) -> None:
        """Forget what was accepted and the documents, and zero `stats`."""
        self._hf_specgen_drafter.reset()

    def release(self) -> None:
        """Free the memory that is kept between calls for speed."""
        self._hf_specgen_drafter.release()


def our_drafter(assistant: Any) -> Drafter[Any] | None:
    """What `assistant_model` stands for, if it is ours."""
    if isinstance(assistant, type) and issubclass(assistant, NextTokenDrafter):
        raise TypeError(f"`assistant_model` takes an instance, not a class: pass `{assistant.__name__}(model)`.")
    if not isinstance(assistant, NextTokenDrafter):
        return assistant if isinstance(assistant, Drafter) else None
    if not hasattr(assistant, "_hf_specgen_drafter"):
        raise TypeError(f"{type(assistant).__name__}.__init__ must call `super().__init__(model)`.")
    return assistant._hf_specgen_drafter


class CustomDrafter(Drafter[AcceptanceRates]):
    def __init__(self, model: Any, settings: Settings, owner: NextTokenDrafter) -> None:
        self.owner = owner
        super().__init__(model, settings)

    def loaded_memory(self) -> AcceptanceRates:
        return AcceptanceRates()

    def begin(self, request: DraftRequest) -> DraftState:
        return _CustomState(request, self)


class _CustomState(DraftState):
    def __init__(self, request: DraftRequest, drafter: CustomDrafter) -> None:
        super().__init__(request)
        self._drafter, self._rates = drafter.owner, drafter.memory

    def candidates(self, path: TokenPath) -> Candidates:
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
        offers.sort(key=lambda offer: -offer[1])
        self.predicted[path] = (tuple(token for token, _ in offers), tuple(share for _, share in offers))
        return self._rates.candidates(self.predicted[path])

    def learn(self, result: VerifyResult) -> None:
        self._rates.learn(self.predicted, result.tokens)
