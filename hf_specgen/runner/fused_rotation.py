"""Lets one kernel apply rotary embeddings and write to the KV cache, inside a model's own attention code.

In the view, an attention layer runs its class's own bytecode, in which the name `apply_rotary_pos_emb` means
`FlatAttention.rotate_later`. The model's file is not touched.
"""

import dis
from functools import cache, partial
from types import CodeType
from typing import Any

from .flat_attention import FlatAttention
from .rebinding import bare_forward, rebound, weakly_bound

ROTATE = "apply_rotary_pos_emb"


def defer_rotations(view: Any) -> None:
    for module in view.modules():
        if "forward" not in vars(module) and (forward := bare_forward(module)) and _stores_at_once(forward.__code__):
            later = partial(FlatAttention.rotate_later, forward.__globals__[ROTATE])
            vars(module)["forward"] = weakly_bound(rebound(forward, {ROTATE: later}), module)


@cache
def _stores_at_once(code: CodeType) -> bool:
    """Whether it rotates once, and computes nothing else before it hands the result to the cache."""
    if ROTATE not in code.co_names:
        return False
    steps = list(dis.get_instructions(code))
    names = [step.argval for step in steps]
    if names.count(ROTATE) != 1 or "update" not in names[names.index(ROTATE) :]:
        return False
    between = [step.opname for step in steps[names.index(ROTATE) : names.index("update", names.index(ROTATE))]]
    return sum(name.startswith(("CALL", "BINARY", "UNARY", "STORE_ATTR", "STORE_SUBSCR")) for name in between) == 1
