"""Drafts from a smaller language model."""

from .drafter import ModelDrafter
from .vocabulary import SharedVocabulary, TranslatedVocabulary

__all__ = ["ModelDrafter", "SharedVocabulary", "TranslatedVocabulary"]
