"""Lets objects be pickled and copied while they are in use, and lets those of release 0.1 load."""

from typing import Any

_RENAMED = {
    "_borrowed": "_shared",
    "_buffer": "max_steps",
    "_first_share": "_relative_cost",
    "_pace": "policy",
    "_paced": "is_measured",
    "_trials": "_attempts",
    "_width": "width",
    "borrowed": "shared",
    "draws": "distributions",
    "lift": "gain",
    "share": "relative_cost",
    "state_width": "hidden_size",
    "taps": "aux_layers",
    "trust": "weights",
}


def copy_attributes(self: Any) -> dict[str, Any]:
    """A `__getstate__` for objects that threads share, since a dict must not grow while it is being pickled."""
    return {name: one.copy() if isinstance(one, dict | set) else one for name, one in vars(self).copy().items()}


def restore_attributes(self: Any, state: dict[str, Any]) -> None:
    """A `__setstate__` for the classes that had one of the old names."""
    vars(self).update({_RENAMED.get(name, name): value for name, value in state.items()})
