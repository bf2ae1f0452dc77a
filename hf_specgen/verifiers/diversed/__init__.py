"""DIVERSED: lossy verification against a mixture of the target and the drafter."""

from .mixture import EnsembleLogitsProcessor
from .verifier import EnsembleVerifier

__all__ = ["EnsembleLogitsProcessor", "EnsembleVerifier"]
