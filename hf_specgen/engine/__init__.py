"""The speculation loop. It imports no drafter and no verifier."""

from .engine import Engine
from .sampler import Sampler
from .sequence import Sequence

__all__ = ["Engine", "Sampler", "Sequence"]
