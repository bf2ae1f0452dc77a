"""The insides of models, caches and `generate`, kept from the loop and the methods."""

from .capabilities import Unsupported, position_limit
from .layers import layer_count
from .placement import input_device
from .stock import text_config
from .target import Target

__all__ = ["Target", "Unsupported", "input_device", "layer_count", "position_limit", "text_config"]
