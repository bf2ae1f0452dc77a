from .drafter import SsdDrafter

__all__ = ["SsdDrafter"]
