"""Writing and reading the files of a drafter."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch

from ..utils.configs import read_config
from ..utils.staging import write_all_atomically
from .card import CARD, drafter_card, read_card
from .contents import Contents, TargetIdentity
from .destination import CONFIG, MODEL_TYPE, WEIGHTS, check_destination

FORMAT_VERSION = 1
METHODS = (
    "retrieval",
    "echo",
    "self",
    "mtp",
    "dflash",
    "dels",
    "eagle3",
    "specblock",
    "hspec",
    "flexdraft",
    "diversed",
)
_FINGERPRINT = "target.fingerprint"


def drafter_files(contents: Contents, target: TargetIdentity, source: str, old_card: bytes | None) -> dict[str, bytes]:
    """The content of each file, by name. `source` is the folder or Hub id in the model card's usage example."""
    tensors = {**contents.tensors, _FINGERPRINT: target.fingerprint}
    weights = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    config = {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "method": contents.method,
        "options": contents.options,
        "networks": contents.networks,
        "target_model": target.name,
        "target_shape": target.shape,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
        "training": contents.training,
    }
    if draft_model := (contents.training or {}).get("draft_model"):
        config["draft_model"] = draft_model
    return {
        WEIGHTS: weights,
        CARD: drafter_card(contents, target.name, source, old_card),
        CONFIG: (json.dumps(config, indent=2) + "\n").encode(),
    }


def save_drafter(contents: Contents, target: TargetIdentity, path: str | os.PathLike[str], overwrite: bool) -> None:
    folder = Path(path).expanduser()
    check_destination(folder, overwrite)
    write_all_atomically(folder, drafter_files(contents, target, "FOLDER_OR_HUB_ID", read_card(folder)))


def read_drafter(name: str, find: Callable[[str], Path | None], model: Any) -> Contents | None:
    """Reads a saved drafter and checks that it fits `model`. Returns None if the files are not in our format."""
    if (saved := read_saved(name, find)) is None:
        return None
    contents, made_for = saved
    check_made_for(made_for, model, name, contents.method)
    return contents


def read_saved(name: str, find: Callable[[str], Path | None]) -> tuple[Contents, TargetIdentity] | None:
    config = read_config(path := find(CONFIG))
    damaged = f"The drafter in {name.replace('%', '%%')!r} is damaged (%s): copy, download or train it again."
    if config.get("model_type") != MODEL_TYPE:
        if not config and ((path and MODEL_TYPE.encode() in path.read_bytes()) or find(WEIGHTS) is not None):
            raise ValueError(damaged % f"its {CONFIG} is missing or incomplete")
        return None
    version = config.get("format_version")
    if type(version) is int and (version > FORMAT_VERSION or config.get("method", METHODS[0]) not in METHODS):
        raise ValueError(f"The drafter in {name!r} was saved in a newer format: upgrade hf_specgen to load it.")
    kinds = {"format_version": int, "method": str, "options": dict, "target_model": str, "target_shape": str}
    if bad := [key for key, kind in kinds.items() if not isinstance(config.get(key), kind)]:
        raise ValueError(damaged % f"its {CONFIG} has no valid {bad[0]}")
    if not isinstance(networks := config.get("networks", {}), dict):
        raise ValueError(damaged % f"its {CONFIG} has no valid networks")
    if not isinstance(config.get("training"), dict | None):
        raise ValueError(damaged % f"its {CONFIG} has no valid training")
    if (path := find(WEIGHTS)) is None:
        raise ValueError(damaged % f"{WEIGHTS} is missing, or could not be fetched")
    if hashlib.sha256(weights := path.read_bytes()).hexdigest() != config.get("weights_sha256"):
        raise ValueError(damaged % f"{WEIGHTS} is truncated or changed")
    tensors = safetensors.torch.load(weights)
    made_for = TargetIdentity(config["target_model"], config["target_shape"], tensors.pop(_FINGERPRINT))
    return Contents(config["method"], tensors, config["options"], config.get("training"), networks), made_for


def check_made_for(made_for: TargetIdentity, model: Any, name: str, method: str) -> None:
    if not made_for.is_same_base_model(own := TargetIdentity.of(model)):
        this = "one with other weights" if own.shape == made_for.shape else own.shape
        remedies = {"self": "use the source 'self'", "mtp": "use the source 'mtp'"}
        remedy = remedies.get(method, f"run `hf-specgen train {method}`")
        raise ValueError(
            f"The {'head' if method == 'diversed' else 'drafter'} in {name!r} was made for "
            f"{made_for.name or 'another model'}, {made_for.shape}, and this is {this}: "
            f"load that model, or {remedy} for this one."
        )
