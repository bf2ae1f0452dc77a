from .drafter import MineDraftDrafter

__all__ = ["MineDraftDrafter"]
