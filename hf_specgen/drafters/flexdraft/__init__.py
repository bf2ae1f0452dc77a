from .drafter import FlexDraftDrafter

__all__ = ["FlexDraftDrafter"]
