from .drafter import Eagle3Drafter

__all__ = ["Eagle3Drafter"]
