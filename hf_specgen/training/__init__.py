"""Training: one shared run and trainer, and one recipe for each method."""

from .run import train

__all__ = ["train"]
