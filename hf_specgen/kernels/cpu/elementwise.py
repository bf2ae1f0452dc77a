"""The small steps between the linear layers of a decoder layer, on addresses, for passes that make no tensors."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from .host import STORAGE, compile_kernel
from .simd import absolute, add, divide, exp, fma, load, load_int, multiply, splat, store, subtract, where_less


@cache
def build_rotate_and_store(dtype: torch.dtype, lanes: int, size: int) -> Callable[..., None]:
    """Applies RoPE to queries and keys of [tokens, heads, size], and writes the keys and values to their slots."""
    storage, head_bytes = int(STORAGE[dtype]), size * dtype.itemsize
    half, step = head_bytes // 2, lanes * dtype.itemsize

    def rotate_and_store(
        queries: int,
        keys: int,
        values: int,
        cos: int,
        sin: int,
        key_cache: int,
        value_cache: int,
        slots: int,
        tokens: int,
        heads: int,
        key_heads: int,
        cache_slots: int,
    ) -> None:
        for token in range(tokens):
            slot = load_int(slots + token * 8)  # the low half of an int64
            for head in range(heads + key_heads):
                source = target = queries + (token * heads + head) * head_bytes
                if head >= heads:
                    new = (token * key_heads + head - heads) * head_bytes
                    stored = ((head - heads) * cache_slots + slot) * head_bytes
                    source, target = keys + new, key_cache + stored
                    store(value_cache + stored, load(values + new, storage, size), storage)
                for along in range(0, half, step):
                    c, s = (
                        load(cos + token * head_bytes + along, storage, lanes),
                        load(sin + token * head_bytes + along, storage, lanes),
                    )
                    first, second = load(source + along, storage, lanes), load(source + half + along, storage, lanes)
                    store(target + along, subtract(multiply(first, c), multiply(second, s)), storage)
                    store(target + half + along, fma(first, s, multiply(second, c)), storage)

    return compile_kernel(rotate_and_store, storage, lanes, size, parallel=False)


@cache
def build_gated_silu(dtype: torch.dtype, lanes: int) -> Callable[..., None]:
    """Replaces `gates` by `silu(gates) * values`. `count` is a multiple of `lanes`."""
    storage, itemsize = int(STORAGE[dtype]), dtype.itemsize

    def gated_silu(gates: int, values: int, count: int) -> None:
        zero, one = splat(np.float32(0), lanes), splat(np.float32(1), lanes)
        for along in range(0, count * itemsize, lanes * itemsize):
            gate = load(gates + along, storage, lanes)
            power = exp(subtract(zero, absolute(gate)))
            sigmoid = divide(where_less(gate, zero, power, one), add(one, power))
            store(gates + along, multiply(multiply(gate, sigmoid), load(values + along, storage, lanes)), storage)

    return compile_kernel(gated_silu, storage, lanes, parallel=False)
