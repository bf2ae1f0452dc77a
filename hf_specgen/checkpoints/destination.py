"""Whether a result may be saved in a folder or a Hub repository."""

import os
from collections.abc import Callable
from pathlib import Path

from ..utils.configs import read_config
from ..utils.files import check_writable, writing
from ..utils.staging import finish_save
from .card import CARD, read_card

MODEL_TYPE = "hf_specgen"
CONFIG, WEIGHTS, MODEL_WEIGHTS = "config.json", "drafter.safetensors", "model.safetensors"


def check_destination(folder: Path, overwrite: bool, mark: str | None = None) -> None:
    """Raises what a save in `folder` would, so that it can be called before any long work."""
    with writing(folder):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise OSError(f"Cannot write to {str(folder)!r}: name a folder that you may create or write to.")
    finish_save(folder)
    check_writable(folder, nearest)
    for name in (CONFIG, CARD, WEIGHTS if mark is None else MODEL_WEIGHTS):
        if (folder / name).exists() and not (folder / name).is_file():
            raise FileExistsError(f"{str(folder / name)!r} is not a file: move it away, or choose another place.")
    read_card(folder)
    check_replaceable(str(folder), lambda name: folder / name if (folder / name).exists() else None, overwrite, mark)


def check_replaceable(place: str, find: Callable[[str], Path | None], overwrite: bool, mark: str | None = None) -> None:
    """Raises unless `place` holds no model, or holds an earlier result of the same kind and `overwrite` is set.

    Drafters are recognised by their `model_type`. Other results (exports, tuned models) are recognised by the key
    `mark` in their config.
    """
    path = find(CONFIG)
    try:
        config = read_config(path)
    except ValueError:  # it is past the limits, which makes it a damaged config like any other
        config = {}
    if mark is not None:
        is_ours = mark in config
    else:  # a damaged drafter may be replaced too
        is_ours = config.get("model_type") == MODEL_TYPE or (not config and find(WEIGHTS) is not None)
    holds_work = path is not None or (mark is not None and find(MODEL_WEIGHTS) is not None)
    if (holds_work and not is_ours) or find("adapter_config.json") is not None:
        raise FileExistsError(f"{place!r} holds a model or other work, which saving would break: choose another place.")
    if is_ours and not overwrite:
        raise FileExistsError(f"{place!r} holds an earlier result: choose another place, or pass `overwrite`.")
