from .drafter import SpectreDrafter

__all__ = ["SpectreDrafter"]
