"""Whole rounds as CUDA graphs: drafting, the model's pass, the choice of tokens, and the commit."""

from .batch import MOST_TOKENS, WIDTHS, ReplayBatch
from .refusals import Refusals

__all__ = ["MOST_TOKENS", "WIDTHS", "Refusals", "ReplayBatch"]
