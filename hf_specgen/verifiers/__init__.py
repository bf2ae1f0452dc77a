"""Rules that turn the target's scores for a tree into emitted tokens."""

from collections.abc import Callable

from .base import Verifier
from .bound import optimal_acceptance
from .diversed.verifier import EnsembleVerifier
from .match import MatchVerifier
from .rejection import RejectionVerifier, TraversalVerifier

__all__ = ["NAMES", "EnsembleVerifier", "Verifier", "optimal_acceptance", "resolve_verifier"]

_BY_NAME: dict[str, Callable[[str], Verifier]] = {
    "match": lambda _: MatchVerifier(),
    "block": lambda name: TraversalVerifier(name, branches=False),
    "traversal": TraversalVerifier,
    "multi-draft": RejectionVerifier,
    "multi-draft-greedy": lambda name: RejectionVerifier(name, "greedy"),
}
NAMES = tuple(_BY_NAME)


def resolve_verifier(choice: object, ensemble_weight: float | None = None) -> Verifier:
    """`ensemble_weight` is Transformers' `assistant_ensemble_weight`."""
    if ensemble_weight is not None:
        if choice is not None:
            raise ValueError("`assistant_ensemble_weight` is a verifier too: set it to None, or leave `verifier` out.")
        return EnsembleVerifier(ensemble_weight)
    if isinstance(choice, Verifier):
        return choice
    name = "match" if choice is None else choice
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"Unknown verifier {choice!r}: use {', '.join(NAMES)} or an `EnsembleVerifier`.")
    return _BY_NAME[name](name)
