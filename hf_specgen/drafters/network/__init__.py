"""Drafters with a small network that reads the target's hidden states."""

from .dels import DeLSDrafter
from .dflash import DFlashDrafter
from .eagle3 import Eagle3Drafter

__all__ = ["DFlashDrafter", "DeLSDrafter", "Eagle3Drafter"]
