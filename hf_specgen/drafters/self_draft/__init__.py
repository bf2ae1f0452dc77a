from .drafter import SelfDrafter

__all__ = ["SelfDrafter"]
