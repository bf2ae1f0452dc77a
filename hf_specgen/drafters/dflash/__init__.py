from .drafter import DFlashDrafter

__all__ = ["DFlashDrafter"]
