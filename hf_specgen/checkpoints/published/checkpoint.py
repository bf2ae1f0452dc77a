"""The files of a published checkpoint."""

import json
import pickle
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ...utils.configs import read_config

_REQUIRED: Any = object()


class Checkpoint:
    def __init__(self, name: str, find: Callable[[str], Path | None]) -> None:
        self.name, self.find = name, find

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_config(self.find("config.json"))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        if path := self.find("model.safetensors"):
            return load_file(path)
        if path := self.find("model.safetensors.index.json"):
            names = set(self.setting(read_config(path), "weight_map", dict).values())
            return {key: one for name in sorted(names) for key, one in load_file(self._shard(name)).items()}
        if path := self.find("pytorch_model.bin"):
            return tensors_in(load_file(path), self.name)
        raise FileNotFoundError(f"{self.name!r} has no model.safetensors or pytorch_model.bin: download it again.")

    def _shard(self, name: str) -> Path:
        if Path(name).name != name or (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.name!r} lacks the file {name!r} that its index names: download it again.")
        return path

    def setting(self, settings: Mapping[str, Any], key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """`settings[key]`, checked to be of type `kind`. An int must be at least 0, and a list must hold only ints."""
        value: Any = settings.get(key)
        if value is None and default is not _REQUIRED:
            return default
        is_valid = type(value) is kind or (kind is float and type(value) is int)
        if is_valid and kind is list:
            is_valid = bool(value) and all(type(one) is int for one in value)
        if not is_valid or (kind is int and value < 0):
            found = "is missing" if value is None else f"cannot be {json.dumps(value, default=repr)}"
            raise self.invalid(f"`{key}` {found}")
        return value

    def invalid(self, fault: str) -> ValueError:
        return ValueError(f"The configuration of {self.name!r} is not valid ({fault}): restore the published file.")

    def unsupported(self, what: str) -> ValueError:
        return ValueError(
            f"{self.name!r} uses {what}, which hf_specgen cannot run: choose a plain DFlash or EAGLE-3 checkpoint."
        )


def load_file(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise ValueError(
            f"{str(path)!r} is damaged, or holds more than tensors and plain values and so is not safe to open: "
            "download it again."
        ) from error


def tensors_in(content: Any, name: str) -> dict[str, Tensor]:
    if not isinstance(content, dict) or not all(isinstance(one, Tensor) for one in content.values()):
        raise ValueError(f"The weights of {name!r} are not a table of tensors: download them again.")
    return dict(content)
