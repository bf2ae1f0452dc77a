"""Drafts from a smaller language model."""

from .drafter import ModelDrafter
from .vocabulary import vocabulary_between

__all__ = ["ModelDrafter", "vocabulary_between"]
