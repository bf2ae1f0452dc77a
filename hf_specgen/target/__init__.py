"""The only code that knows the insides of models, caches and `generate`."""

from .capabilities import Unsupported, position_limit
from .layers import layer_count
from .placement import input_device
from .stock import text_config
from .target import Target

__all__ = ["Target", "Unsupported", "input_device", "layer_count", "position_limit", "text_config"]
