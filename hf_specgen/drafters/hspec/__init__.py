from .drafter import HSpecDrafter, HSpecMarkovDrafter

__all__ = ["HSpecDrafter", "HSpecMarkovDrafter"]
