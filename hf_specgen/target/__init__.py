"""The only code that knows the insides of models, caches and `generate`."""

from .capabilities import Unsupported
from .target import Target

__all__ = ["Target", "Unsupported"]
