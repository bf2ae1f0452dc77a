from .drafter import RemoteDrafter

__all__ = ["RemoteDrafter"]
