"""A tree mask in a few numbers for each query, however long the context."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def pack_layout(visible: NDArray[np.bool_], starts: Sequence[int]) -> NDArray[np.int32] | None:
    """[rows, queries, 2 + words]: the first column seen, the tree's first column, then a bit for each node.

    None if some query does not see all of the context from its first column on.
    """
    rows, queries, columns = visible.shape
    nodes = columns - max(starts)
    bits = np.zeros((rows, queries, -(-nodes // 32) * 32), dtype=bool)
    bounds = np.empty((rows, queries, 2), dtype=np.int32)
    for row, start in enumerate(starts):
        context = visible[row, :, :start]
        firsts = start - np.count_nonzero(context, axis=1)
        if start and ((context.argmax(axis=1) != firsts) & (firsts < start)).any():
            return None
        bounds[row, :, 0], bounds[row, :, 1] = firsts, start
        bits[row, :, :nodes] = visible[row, :, start : start + nodes]
    return np.concatenate([bounds, np.packbits(bits, axis=2, bitorder="little").view("<i4")], axis=2)
