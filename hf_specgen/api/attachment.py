"""A drafter that serves every call on a model, whoever makes the call."""

from typing import Any
from weakref import WeakKeyDictionary

from ..drafters.base import Drafter
from ..drafters.custom import our_drafter
from ..hf.placement import checked_model
from ..utils.text import show_value
from .loading import load_drafter

_attached: WeakKeyDictionary[Any, Drafter[Any]] = WeakKeyDictionary()  # not on the model, or it would be saved with it


def attach(model: Any, drafter: Any = None) -> Any:
    """From now on, every `generate` and `generate_batch` call on this model speculates. Returns the drafter.

    A call opts out with `assistant_model=False`, or brings another assistant. Copies of the model are not attached.

    Args:
        model: It may be inside a PEFT or `torch.compile` wrapper.
        drafter: From `load_drafter`, or a `NextTokenDrafter`. By default it is `load_drafter(model)`.
    """
    target = checked_model(model)
    drafter = load_drafter(target) if drafter is None else drafter
    if (own := our_drafter(drafter)) is None:
        raise TypeError(
            f"`drafter` must come from `hf_specgen.load_drafter`, not be {show_value(drafter)}: load it so."
        )
    own.check_target(target)
    _attached[target] = own
    return drafter


def detach(model: Any) -> None:
    """Undo `attach`. It does nothing to a model without a drafter."""
    _attached.pop(checked_model(model), None)


def drafter_for_call(model: Any, assistant: Any) -> Drafter[Any] | None:
    """Ours, if the call brings one, or brings no `assistant_model` and the model has one attached."""
    return _attached.get(model) if assistant is None else our_drafter(assistant)
