"""Users' forward hooks.

They fire on every real pass. One that changes values was written for plain decoding, where the last token of a row
is the newest and rows keep their index, so speculation stops as soon as such a change is seen.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves

Hook = Callable[..., Any]


class HookWatch:
    """Runs hooks for a view, and notices when one changes what passes through it."""

    def __init__(self) -> None:
        self.saw_change = False
        self.has_hooks = self.has_inner_hooks = False  # an inner hook is on any module but the model itself

    def wrap(self, hook: Hook, module: nn.Module, before_forward: bool, inner: bool) -> Hook:
        self.has_hooks = True
        self.has_inner_hooks |= inner

        def watched(_twin: nn.Module, *arguments: Any) -> Any:
            if self.saw_change:
                return hook(module, *arguments)
            subject = arguments if before_forward else arguments[-1]
            before = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(subject)]
            result = hook(module, *arguments)
            after = tree_leaves(subject if result is None else result)
            self.saw_change |= len(before) != len(after) or not all(map(_same, before, after))
            return result

        return watched


def _same(before: Any, after: Any) -> bool:
    if isinstance(before, Tensor) and isinstance(after, Tensor):
        return before.device == after.device and torch.equal(before, after)
    return before is after


def is_users(hook: Hook) -> bool:
    """Transformers collects hidden states through hooks of its own."""
    return not (getattr(hook, "__module__", None) or "").startswith("transformers.")


def count_hooks(model: nn.Module) -> tuple[int, int]:
    """Users' hooks on the model itself, and on the modules inside it."""
    counts = [
        sum(map(is_users, [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]))
        for module in model.modules()
    ]
    return counts[0], sum(counts[1:])


def unwatched_hooks(model: nn.Module, viewable: bool) -> tuple[int, ...]:
    """The ids of the hooks that no view can watch or leave out. They take part in the probe instead."""
    tables = [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks]
    if not viewable:
        tables += [table for one in model.modules() for table in (one._forward_pre_hooks, one._forward_hooks)]
    return tuple(key for table in tables for key, hook in table.items() if is_users(hook))
