"""Rules that turn the target's scores for a tree into emitted tokens."""

from .base import Verdict, Verifier
from .match import MatchVerifier

__all__ = ["Verdict", "Verifier", "resolve_verifier"]

_BY_NAME = {"match": MatchVerifier}


def resolve_verifier(choice: object) -> Verifier:
    if isinstance(choice, Verifier):
        return choice
    name = "match" if choice is None else choice
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"Unknown verifier {choice!r}: use one of {sorted(_BY_NAME)}, or leave it out.")
    return _BY_NAME[name]()
