"""Grammars that drafts can see: our own processor, xgrammar's, and `prefix_allowed_tokens_fn`."""

from .call import Grammars, splits_by_row
from .processor import GrammarLogitsProcessor

__all__ = ["GrammarLogitsProcessor", "Grammars", "splits_by_row"]
