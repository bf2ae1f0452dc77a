"""Users' forward hooks.

A hook is written for plain decoding: one pass for each token, with the newest token last in its row. One that reads
values would see rejected drafts, and one that changes them would give other text. Watching it run proves nothing,
since it may start to act at any step. So its code is read, and only a hook that cannot touch values allows drafts.
"""

import dis
import inspect
import re
import time
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from .model_code import PLAIN_VALUES, package_of, reached_by

Hook = Callable[..., Any]
_HARMLESS = (abs, float, int, len, list, max, min, next, print, sum, tuple, time, time.perf_counter, time.time)
# In the instructions of a hook, an argument that is only asked for its size, such as `output.logits.shape`,
# for which `_reads_only_sizes` writes "ARGUMENT LOAD_ATTR SIZE".
_SIZE_ONLY = re.compile(r"ARGUMENT( LOAD_ATTR| LOAD_(CONST|SMALL_INT|COMMON_CONSTANT) BINARY_SUBSCR)* SIZE")


def hook_obstacle(model: nn.Module) -> str | None:
    """Why the hooks that would run with this model rule out drafts, if they do."""
    for hook in [*torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values()]:
        return f"the global forward hook {_name(hook)} may expect one pass for each token: remove it"
    for path, hook in _hooks(model):
        if package_of(getattr(hook, "func", hook)) == "peft":
            return "PEFT treats rows or tokens apart in this call, as with `adapter_names`: use one plain adapter"
        if is_users(hook) and not only_counts(hook):
            return (
                f"the forward hook {_name(hook)} on {f'`{path}`' if path else 'the model'} could read or change "
                "values, and may expect one pass for each token: remove it"
            )
    return None


def counting_hook(model: nn.Module) -> str | None:
    """The name of a user's hook on this model. The benchmark's own need not see every pass."""
    return next((_name(hook) for _, hook in _hooks(model) if is_users(hook) and package_of(hook) != "hf_specgen"), None)


def is_users(hook: Hook) -> bool:
    """Transformers collects hidden states through hooks of its own."""
    return package_of(hook) != "transformers"


def only_counts(hook: Hook) -> bool:
    """Whether it can reach nothing but sizes, the clock and plain data, as one that counts or times passes does."""
    method = hook if inspect.isroutine(hook) else hook.__call__  # type: ignore[operator]
    function, owner = getattr(method, "__func__", method), getattr(method, "__self__", None)
    if not inspect.isfunction(function):
        return False
    if package_of(function) == "hf_specgen":  # the benchmark's own
        return True
    reached = [*reached_by(function).values(), function.__defaults__]
    if owner is not None:
        if any(hasattr(type(owner), name) for name in function.__code__.co_names):
            return False
        reached.append(getattr(owner, "__dict__", owner))
    return _reads_only_sizes(function.__code__, owner is not None) and _is_plain_data(reached)


@cache
def _reads_only_sizes(code: CodeType, is_method: bool) -> bool:
    positional, rest, options = inspect.getargs(code)
    arguments = {*positional[is_method:], rest, options}
    if code.co_cellvars or any(isinstance(constant, CodeType) for constant in code.co_consts):
        return False

    def word(step: dis.Instruction) -> str:
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "LOAD_FAST" in step.opname and arguments.intersection(names):
            is_output = names == (code.co_varnames[code.co_argcount - 1],) and rest is None
            return "ARGUMENT OUTPUT" if is_output else "ARGUMENT" if len(names) == 1 else "ARGUMENT ARGUMENT"
        is_size = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in ("shape", "size", "numel", "ndim")
        is_index = (step.opname, step.argrepr) == ("BINARY_OP", "[]")  # as Python 3.14 writes it
        return "SIZE" if is_size else "BINARY_SUBSCR" if is_index else step.opname

    words = " ".join(map(word, dis.get_instructions(code)))
    words = words.replace("ARGUMENT OUTPUT RETURN_VALUE", "").replace(" OUTPUT", "")  # handed back unchanged
    return "ARGUMENT" not in _SIZE_ONLY.sub("", words) and "IMPORT_NAME" not in words


def _is_plain_data(value: Any, depth: int = 5) -> bool:
    if isinstance(value, list | tuple | set | dict):
        parts = list(value.values() if isinstance(value, dict) else value)
        return depth > 0 and all(_is_plain_data(part, depth - 1) for part in parts)
    is_error = isinstance(value, type) and issubclass(value, BaseException) and value.__module__ == "builtins"
    return is_error or isinstance(value, PLAIN_VALUES) or any(value is one for one in _HARMLESS)


def _hooks(model: nn.Module) -> Iterator[tuple[str, Hook]]:
    for path, module in model.named_modules():
        for hook in [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
            yield path, hook


def _name(hook: Hook) -> str:
    return f"`{getattr(getattr(hook, 'func', hook), '__name__', type(hook).__name__)}`"
