"""Copies keys and values between Transformers' own cache, which is padded on the left, and our pools."""

from collections.abc import Sequence
from typing import Any

from transformers.cache_utils import StaticLayer

from .kv_pool import KVPool


def read_cache(cache: Any, pools: Sequence[KVPool], padding: Sequence[int]) -> None:
    """Row n becomes the sequence with key n, without its `padding[n]` first columns."""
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
            if not isinstance(layer, StaticLayer):  # empty it, so that the prompt's keys are not held twice
                layer.keys, layer.values = (states[:, :, :0].clone() for states in (layer.keys, layer.values))
                if layer.is_sliding:
                    layer.cumulative_length = 0


def write_cache(cache: Any, pools: Sequence[KVPool], padding: Sequence[int], columns: int) -> None:
    """Fill the cache up to so many columns. Those that nothing attends to, such as padding, get zeros."""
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
