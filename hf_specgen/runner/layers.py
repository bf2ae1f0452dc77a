"""Running some of a model's layers and not others, through the model's own `forward`.

The model still computes the embeddings, masks, positions, final norm and head, so no model class is copied.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..hf.config import layer_count

Edit = Callable[[Tensor], Tensor]


class Halt(Exception):
    """Raised by an edit to end a pass early."""


def decoder_layers(model: Any) -> nn.ModuleList | None:
    lists = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    return next((layers for layers in lists if len(layers) == layer_count(model)), None)


class LayerGate:
    """Wraps each decoder layer of a view. One whole pass must run first, to show what each layer returns."""

    def __init__(self, view: Any) -> None:
        layers = decoder_layers(view)
        if layers is None:
            raise ValueError(f"The layers of {type(view).__name__} do not form one stack.")
        self._count = len(layers)
        self._skipped: Container[int] = ()
        self._edits: Mapping[int, Edit] = {}
        self._extras: dict[int, int | None] = {}  # how many values a layer returns after its states, if a tuple
        for index, layer in enumerate(layers):
            vars(layer)["forward"] = partial(self._run, index, layer.forward)

    @property
    def is_ready(self) -> bool:
        return len(self._extras) == self._count

    @contextmanager
    def set(self, skipped: Container[int] = (), edits: Mapping[int, Edit] | None = None) -> Iterator[None]:
        """Skipped layers hand their input on. `edits[n]` replaces the states that the first n layers leave."""
        self._skipped, self._edits = skipped, edits or {}
        try:
            yield
        except Halt:
            pass
        finally:
            self._skipped, self._edits = (), {}

    def _run(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index == 0 and 0 in self._edits:
            self._edits[0](args[0] if args else kwargs["hidden_states"])  # the embeddings can be seen, not replaced
        if index in self._skipped:
            states = args[0] if args else kwargs["hidden_states"]
            output = states if (extras := self._extras[index]) is None else (states, *[None] * extras)
        else:
            output = forward(*args, **kwargs)
            self._extras[index] = len(output) - 1 if isinstance(output, tuple) else None
        if (edit := self._edits.get(index + 1)) is None:
            return output
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)
