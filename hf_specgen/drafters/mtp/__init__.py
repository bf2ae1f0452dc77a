from .drafter import MtpDrafter

__all__ = ["MtpDrafter"]
