"""The convolution and recurrent states of a hybrid model, and their way into and out of Transformers' cache."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Name(NamedTuple):
    layer: int
    is_conv: bool
    number: int = 0  # a layer can have several convolutions


# In the shapes of Transformers' cache, with rows first. Ours are replaced and never changed, so keeping one is free.
States = dict[Name, Tensor]


def states_in(layers: Mapping[int, Any]) -> States:
    """Those of these layers of a cache, by their index. They are not copied."""
    return {
        Name(index, kind == "conv_states", number): state
        for index, layer in layers.items()
        for kind in ("conv_states", "recurrent_states")
        for number, state in getattr(layer, kind, {}).items()
        if state is not None
    }


def write_states(layers: Mapping[int, Any], states: States) -> None:
    """Copies the states of these layers into them."""
    for name, state in states.items():
        if name.layer in layers and name.is_conv:
            layers[name.layer].update_conv_state(state, name.number, conv_kernel_size=state.shape[-1])
        elif name.layer in layers:
            layers[name.layer].update_recurrent_state(state, name.number)
