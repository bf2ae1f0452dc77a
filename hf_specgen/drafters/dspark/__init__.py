from .drafter import DSparkDrafter

__all__ = ["DSparkDrafter"]
