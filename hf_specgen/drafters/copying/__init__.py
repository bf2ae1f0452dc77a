"""Drafts that are copied: from the sequence's own text, from a prediction, and from documents."""

from .copier import Copier
from .documents import Documents
from .rates import MatchRates

__all__ = ["Copier", "Documents", "MatchRates"]
