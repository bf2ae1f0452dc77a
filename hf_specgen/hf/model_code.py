"""Finds the code that really runs in a pass of a model, and whose it is.

A probe shows what code does on a few made-up tokens. That is enough for a model's published code, but a patch or a
wrapper may act only later, or only once it is switched on. So those are found by their origin, before any draft.
"""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FunctionType, NoneType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .config import attention_backend, text_config

PLAIN_VALUES = (bool, int, float, str, NoneType)
CORE = frozenset({"torch", "transformers", "hf_specgen", *sys.stdlib_module_names}) - {"unittest"}
QUANTISERS = frozenset(
    "aqlm auto_round awq bitsandbytes compressed_tensors eetq fbgemm_gpu gptqmodel hqq optimum torchao".split()
)
_KERNELS = "causal_conv1d einops fla flash_attn flash_attn_interface kernels liger_kernel mamba_ssm triton".split()
LIBRARIES = CORE | QUANTISERS | {"accelerate", "peft", *_KERNELS}
_MODULE_METHODS = ("__call__", "forward", "prepare_inputs_for_generation", "_prefill", "_sample")
_OPERATORS = frozenset(dir(torch._C._VariableFunctions))
_UNUSED = frozenset({"loss_function", "generate", "__init__"})  # named by code that runs, but no part of our passes


class ModelCode(NamedTuple):
    digest: str  # of the functions that run, and of the settings that they read
    is_stock: bool  # whether they are all PyTorch's and Transformers'
    obstacle: str | None  # names the first one that we cannot vouch for

    @classmethod
    def of(cls, model: Any) -> "ModelCode":
        reader, settings = _Reader(model), [repr(vars(text_config(model)))]
        for path, module in model.named_modules():
            used = reader.methods(type(module), _MODULE_METHODS, path)
            for name, value in vars(module).items():
                if isinstance(value, PLAIN_VALUES) and name[0] != "_":
                    settings.append(f"{path}.{name}={value}")
                elif callable(value) and (name in used or name == "_old_forward"):
                    reader.read(value, f"{path or 'model'}.{name}")
            if (hook := vars(module).get("_hf_hook")) is not None:  # accelerate's, or a user's built on it
                for one in getattr(hook, "hooks", [hook]):
                    reader.methods(type(one), ("pre_forward", "post_forward"), path)
        reader.attention(attention_backend(model))
        reader.functional()
        digest = hashlib.sha256("\n".join([*sorted(reader.found), *settings]).encode()).hexdigest()
        return cls(digest, reader.packages <= CORE | {"kernels"}, reader.obstacle)


def cache_obstacle(model: Any, cache: Any) -> str | None:
    reader = _Reader(model)
    for part in [cache, *getattr(getattr(cache, "self_attention_cache", cache), "layers", ())]:
        reader.methods(type(part), ("update", "get_seq_length", "get_mask_sizes"))
    return reader.obstacle


class _Reader:
    """Follows the names that functions use, from methods to other methods and to the functions of their files."""

    def __init__(self, model: Any) -> None:
        # A model that brings its own architecture, as remote code does, keeps it beside its configuration class.
        kind = next(one for one in type(model.config).__mro__ if "model_type" in vars(one))
        self._home = kind.__module__.rpartition(".")[0] or kind.__module__
        self.found: set[str] = set()
        self.packages: set[str] = set()
        self.obstacle: str | None = None
        self._classes: dict[type, set[str]] = {}
        self._names: dict[Any, frozenset[str]] = {}

    def methods(self, kind: type, first: Iterable[str], path: str = "") -> set[str]:
        """Read these methods and all that they call. Returns every name that they use."""
        if kind not in self._classes:
            used, new = set(_UNUSED), set(first)
            while new:
                used |= new
                methods = [(base, name) for base in kind.__mro__ for name in sorted(new & vars(base).keys())]
                new = {
                    name
                    for base, method in methods
                    for name in self.read(vars(base)[method], f"{base.__name__}.{method}", path)
                } - used
            self._classes[kind] = used - _UNUSED
        return self._classes[kind]

    def read(self, value: Any, label: str, path: str = "", judged: bool = True) -> set[str]:
        """Read a function with its decorators, and its file's functions that it calls. Returns the names it uses."""
        used: set[str] = set()
        for part in _unwrapped(value):
            if (inner := behind_trl(part)) is not None:
                return used | self.read(inner, label, path, judged)
            origin = _origin(part)
            self.packages.add(package := origin.partition(".")[0])
            if judged and package not in LIBRARIES and not f"{origin}.".startswith(f"{self._home}."):
                self.obstacle = self.obstacle or (
                    f"`{label}`{f' (in `{path}`)' if path else ''} comes from `{origin}` and not from the model's own "
                    "code, so it may expect one pass for each token: remove that patch or wrapper"
                )
                break
            if isinstance(part, FunctionType):
                self.found.add(f"{label} {_summary(part.__code__)[0]}")
                used |= self._function(part, package, judged)
            elif isinstance(part, nn.Module):  # Transformers wraps the functions that a Hub kernel can replace
                for inner in reached_by(type(part).forward).values():  # type: ignore[arg-type]
                    self.read(inner if isinstance(inner, FunctionType) else None, label, path, judged)
        return used

    def _function(self, function: FunctionType, package: str, judged: bool) -> frozenset[str]:
        if function not in self._names:
            names = self._names[function] = _summary(function.__code__)[1]
            if package not in LIBRARIES:  # a switch may lie in its closure or its file
                values = reached_by(function).items()
                self.found.update(f"{name} {_switches(value)}" for name, value in values if not callable(value))
            if package == "transformers" or package not in LIBRARIES:
                for name in names & function.__globals__.keys():  # other models' files may import from anywhere
                    self.read(function.__globals__[name], name, judged=judged and package == "transformers")
        return self._names[function]

    def attention(self, name: str) -> None:
        """A backend with a name of its own is how Transformers is meant to be extended, so the probe decides."""
        for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
            judged = name in ("sdpa", "eager") or name.startswith(("flash_attention", "flex_attention"))
            self.read(table.get(name), f"{name} attention", judged=judged)

    def functional(self) -> None:
        used = frozenset().union(*self._names.values())
        for name in vars(nn.functional).keys() & used:
            self.read(vars(nn.functional)[name], f"torch.nn.functional.{name}")
        for name in used.intersection(_OPERATORS):
            self.read(vars(torch).get(name), f"torch.{name}")
            self.read(vars(torch.Tensor).get(name), f"Tensor.{name}")


def behind_trl(function: Any) -> Any:
    """TRL's trainers wrap `forward`, and pass on every call that does not ask for their loss. Gives what they wrap."""
    is_trls = isinstance(function, FunctionType) and _origin(function) == "trl.trainer.utils"
    return (
        reached_by(function).get("original_forward")
        if is_trls and function.__code__.co_name == "_fused_forward"
        else None
    )


def package_of(function: Any) -> str:
    return _origin(getattr(function, "__func__", function)).partition(".")[0]


def reached_by(function: FunctionType) -> dict[str, Any]:
    """The values of a function's closure, and of the global names that it reads."""
    scope = function.__builtins__ | function.__globals__
    found = {name: scope.get(name) for name in _global_names(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            found[name] = cell
    return found


def _origin(value: Any) -> str:
    """The file that defines it. `functools.wraps` copies `__module__`, so that would name the wrapped function's."""
    return (value.__globals__.get("__name__") if isinstance(value, FunctionType) else type(value).__module__) or "?"


def _unwrapped(value: Any) -> Iterator[Any]:
    """A function and all that it wraps, outermost first. There is nothing for a class, or for data."""
    for _ in range(20):  # a mock has every attribute
        if not (callable(value) or inspect.ismethoddescriptor(value) or isinstance(value, property)):
            return
        if isinstance(value, type):
            return
        yield value
        inner = (getattr(value, name, None) for name in ("__func__", "fget", "func", "__wrapped__"))
        value = next((one for one in inner if one is not None), None)


def _switches(value: Any) -> Any:
    if isinstance(value, dict):
        return [one if isinstance(one, PLAIN_VALUES) else id(one) for one in value.values()]
    return value if isinstance(value, PLAIN_VALUES) else id(value)


@cache
def _summary(code: CodeType) -> tuple[str, frozenset[str]]:
    """A digest of the code, and the names that it uses, both with those of the functions defined inside it."""
    inner = [_summary(one) for one in code.co_consts if isinstance(one, CodeType)]
    constants = [one for one in code.co_consts if isinstance(one, PLAIN_VALUES)]
    text = repr([code.co_code, code.co_names, constants, [digest for digest, _ in inner]])
    return hashlib.sha256(text.encode()).hexdigest()[:16], frozenset(code.co_names).union(*(own for _, own in inner))


@cache
def _global_names(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
