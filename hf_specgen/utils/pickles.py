"""Lets objects that were pickled by release 0.1 load, although some of their attributes have new names."""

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


def restore_attributes(self: Any, state: dict[str, Any]) -> None:
    """A `__setstate__` for the classes that had one of the old names."""
    vars(self).update({_RENAMED.get(name, name): value for name, value in state.items()})
