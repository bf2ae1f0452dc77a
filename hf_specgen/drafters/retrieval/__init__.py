from .drafter import RetrievalDrafter

__all__ = ["RetrievalDrafter"]
