"""Saved drafters: `config.json`, `drafter.safetensors` and a model card, in a folder or on the Hub."""

from .contents import Contents, TargetIdentity
from .destination import check_destination
from .folder import check_made_for, read_drafter, read_saved, save_drafter
from .savable import Savable

__all__ = [
    "Contents",
    "Savable",
    "TargetIdentity",
    "check_destination",
    "check_made_for",
    "read_drafter",
    "read_saved",
    "save_drafter",
]
