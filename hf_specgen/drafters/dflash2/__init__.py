from .drafter import DFlash2Drafter

__all__ = ["DFlash2Drafter"]
