"""Saved drafters: `config.json`, `drafter.safetensors` and a model card, in a folder or on the Hub."""

from .contents import Contents, TargetIdentity
from .folder import check_destination, check_made_for, read_drafter, read_saved, save_drafter
from .hub import push_drafter

__all__ = [
    "Contents",
    "TargetIdentity",
    "check_destination",
    "check_made_for",
    "push_drafter",
    "read_drafter",
    "read_saved",
    "save_drafter",
]
