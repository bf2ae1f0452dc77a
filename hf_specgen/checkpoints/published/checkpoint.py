"""The files of a published checkpoint."""

import argparse
import json
import pickle
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...utils.configs import read_config

_REQUIRED: Any = object()


class Checkpoint:
    def __init__(self, name: str, find: Callable[[str], Path | None], ignored: Collection[str] = ()) -> None:
        """`ignored` are keys of its config that the user has declared harmless."""
        self.name, self.find, self.ignored = name, find, ignored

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
        raise FileNotFoundError(
            f"{self.name!r} has no model.safetensors or pytorch_model.bin: give the folder that holds its weights."
        )

    @cached_property
    def files_by_tensor(self) -> dict[str, str]:
        """Found without reading any tensor. It is empty unless the weights are safetensors."""
        if path := self.find("model.safetensors.index.json"):
            return self.setting(read_config(path), "weight_map", dict)
        if (path := self.find("model.safetensors")) is None:
            return {}
        with _explained(path), safe_open(path, "pt") as file:
            return dict.fromkeys(file.keys(), "model.safetensors")

    def read_only(self, names: Collection[str]) -> dict[str, Tensor]:
        """Only the files that hold these tensors are fetched."""
        tensors: dict[str, Tensor] = {}
        for name in sorted({self.files_by_tensor[one] for one in names}):
            with _explained(path := self._shard(name)), safe_open(path, "pt") as file:
                tensors |= {one: file.get_tensor(one) for one in names if self.files_by_tensor[one] == name}
        return tensors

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
        return ValueError(f"{self.name!r} uses {what}, which hf_specgen cannot run: choose another drafter.")


def load_file(path: Path) -> Any:
    with _explained(path):
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # trainers save their options in one
            return torch.load(path, map_location="cpu", weights_only=True)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"{str(path)!r} holds a `{found[1]}`, so it is not safe to open: use a file of only tensors and plain "
                "values."
            ) from error
        raise ValueError(f"{str(path)!r} is damaged, or is no file of tensors: copy or download it again.") from error


def tensors_in(content: Any, name: str) -> dict[str, Tensor]:
    if not isinstance(content, dict) or not all(isinstance(one, Tensor) for one in content.values()):
        raise ValueError(f"The weights of {name!r} are not a table of tensors: give a file that holds a state dict.")
    return dict(content)
