"""Retrieval drafts for a draft model, which drafts for the target."""

from .drafter import CascadeDrafter

__all__ = ["CascadeDrafter"]
