"""Copies keys and values between Transformers' own cache, which is padded on the left, and our pools."""

from collections.abc import Sequence
from typing import Any

from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from .kv_pool import KVPool


def read_cache(cache: Any, pools: Sequence[KVPool], padding: Sequence[int], empty: bool) -> None:
    """Row n becomes the sequence with key n, without its `padding[n]` first columns.

    `empty` frees the cache's own keys. The caller's cache must keep them, or an interruption would lose its text.
    """
    columns = int(cache.get_seq_length())
    for pool in pools:
        layers = [cache.layers[index] for index in pool.layers]
        held = min(columns, *(layer.keys.shape[2] for layer in layers))  # a sliding layer has only the last ones
        positions = {row: range(max(columns - held - pad, 0), columns - pad) for row, pad in enumerate(padding)}
        pool.reserve(positions)
        views = [pool.view(row, own) for row, own in positions.items()]
        for index, layer in enumerate(layers):
            end = min(columns, layer.keys.shape[2])
            for row, own in positions.items():
                for view, states in zip(views[row], (layer.keys, layer.values), strict=True):
                    view[index, 0] = states[row, :, end - len(own) : end]
            if empty and not isinstance(layer, StaticLayer):
                layer.keys, layer.values = (states[:, :, :0].clone() for states in (layer.keys, layer.values))
                if layer.is_sliding:
                    layer.cumulative_length = 0


def write_cache(cache: Any, pools: Sequence[KVPool], padding: Sequence[int], columns: int) -> None:
    """Fill the cache up to so many columns. Those that nothing attends to, such as padding, get zeros."""
    # A cache that was made without a config has no layers until they are written to.
    layers = [layer for index, layer in enumerate(cache.layers) if any(index in pool.layers for pool in pools)]
    lengths = [int(layer.get_seq_length()) if getattr(layer, "is_initialized", False) else 0 for layer in layers]
    # A sliding layer drops old keys as it is filled, so it cannot be cropped back.
    windows = [dict(vars(layer)) if type(layer) is DynamicSlidingWindowLayer else None for layer in layers]
    try:
        _append(cache, pools, padding, columns)
    except BaseException:  # layers of different lengths would be useless
        for layer, length, window in zip(layers, lengths, windows, strict=True):
            if window is not None:
                vars(layer).update(window)
            elif type(layer) is DynamicLayer and layer.is_initialized and layer.keys.ndim == 4:
                layer.keys, layer.values = layer.keys[:, :, :length], layer.values[..., :length, :]
        raise


def _append(cache: Any, pools: Sequence[KVPool], padding: Sequence[int], columns: int) -> None:
    for pool in pools:
        for index in pool.layers:
            first = int(cache.get_seq_length(index))
            if first >= columns:
                continue
            new = [
                one.new_zeros((len(padding), one.shape[1], columns - first, one.shape[3]))
                for one in pool.by_layer[index]
            ]
            for row, pad in enumerate(padding):
                region = pool.regions[row]
                if (count := columns - pad - max(first - pad, region.positions.start)) > 0:
                    end = region.origin + columns - pad
                    for states, stored in zip(new, pool.by_layer[index], strict=True):
                        states[row, :, -count:] = stored[0, :, end - count : end]
            cache.update(*new, index)
