"""Takes mask rows through the target's last layers, beside real rows or alone, by the layers' own `forward`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...networks.flexdraft import FlexDraft
from ...networks.layers import Rotation
from ...networks.target_attention import Context, attend_to_target
from ...runner.layers import decoder_layers


class Groups(NamedTuple):
    """The groups of mask rows of all texts in a pass."""

    network: FlexDraft
    contexts: Sequence[Context]
    positions: Tensor  # of each group's first slot
    masks: Callable[[Tensor], Tensor]  # [groups, slots, width], given the real rows as they enter the first layer


def upper_layers(model: Any, first: int) -> nn.ModuleList:
    """The model's layers from this one on, and its last norm."""
    layers, norm = decoder_layers(model), getattr(model.get_decoder(), "norm", None)
    if layers is None or norm is None or not all(hasattr(layer, "self_attn") for layer in layers[first:]):
        raise ValueError(
            f"FlexDraft needs last layers that are built like Llama's, and those of this {type(model).__name__} are "
            "not: use another drafter."
        )
    return nn.ModuleList([*layers[first:], norm])


class MaskLayers:
    """Mask rows share the layers' norms and MLPs with the real rows, and never reach the model's own attention."""

    def __init__(self, view: nn.ModuleList) -> None:
        """It changes `view`, which is a view of `upper_layers`."""
        *self._layers, self.norm = view
        self._groups: Groups | None = None
        self._rotation: Rotation
        self._real = 0  # rows
        self.on_enter = self.on_leave = lambda: None
        self.output = torch.empty(0)  # of the latest pass: [groups, drafts, width], before the last norm
        for index, layer in enumerate(self._layers):
            attention: Any = layer.self_attn
            vars(attention)["forward"] = partial(self._attend, index, attention.forward)
        vars(self._layers[0])["forward"] = partial(self._enter, self._layers[0].forward)
        vars(self._layers[-1])["forward"] = partial(self._leave, self._layers[-1].forward)

    @contextmanager
    def carrying(self, groups: Groups) -> Iterator[None]:
        """For a pass of the whole view."""
        self._groups = groups
        try:
            yield
        finally:
            self._groups = None

    def alone(self, network: FlexDraft, contexts: Sequence[Context], positions: Tensor, masks: Tensor) -> Tensor:
        states = masks[:1, :0]
        with self.carrying(Groups(network, contexts, positions, lambda _: masks)):
            for layer in self._layers:
                states = _first(layer(states))
        return self.output

    def _enter(self, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (groups := self._groups) is not None:
            self.on_enter()
            network, self._real = groups.network, hidden_states.shape[1]
            masks = groups.masks(hidden_states[0])
            slots = torch.arange(network.config.block_size, device=groups.positions.device)
            self._rotation = network.rotary.at(groups.positions[:, None] + slots, network.like.dtype)
            hidden_states = torch.cat([hidden_states, masks.flatten(0, 1)[None]], dim=1)
        return forward(hidden_states, *args, **kwargs)

    def _attend(self, index: int, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (groups := self._groups) is None:
            return forward(hidden_states, *args, **kwargs)
        real, network = hidden_states[:, : self._real], groups.network
        if self._real:  # first, since the mask rows attend to the keys that this stores
            real = forward(real, *args, **kwargs)[0]
        normed = hidden_states[0, self._real :].unflatten(0, (len(groups.positions), -1)).to(network.like)
        attention, layer = network.layers[index].self_attn, network.config.first_layer + index
        added = attend_to_target(attention, normed, self._rotation, groups.contexts, layer)
        return torch.cat([real, added.flatten(0, 1)[None].to(real)], dim=1), None

    def _leave(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if self._groups is None:
            return output
        real, masks = _first(output).tensor_split([self._real], dim=1)
        self.output = masks[0].unflatten(0, (len(self._groups.positions), -1))[:, 1:]
        self.on_leave()
        return (real, *output[1:]) if isinstance(output, tuple) else real


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
