"""Flat passes on hybrid models, some of whose layers keep a recurrent state instead of keys and values."""

from .batch import HybridBatch
from .states import States, states_in

__all__ = ["HybridBatch", "States", "states_in"]
