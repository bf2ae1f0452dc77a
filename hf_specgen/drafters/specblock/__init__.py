from .drafter import SpecBlockDrafter

__all__ = ["SpecBlockDrafter"]
