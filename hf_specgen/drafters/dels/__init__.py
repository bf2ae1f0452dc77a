from .drafter import DeLSDrafter

__all__ = ["DeLSDrafter"]
