"""The inner loop of the linear kernel: a tile of dot products held in registers."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import emits
from .vectors import BF16, F32, I64, Locality, Storage, Vectors

CACHE_LINE = 64
# For each number of lanes, how many weight rows a tile has when it has 1, 2, ... input rows. The sizes are chosen so
# that sums and weights fill the 16 registers of AVX2 or the 32 of AVX-512 and NEON.
TILE_WIDTHS = {4: (4, 4, 4, 4, 4, 3, 3, 3), 8: (4, 4, 3, 3, 2, 2), 16: (4, 4, 4, 4, 4, 3, 3, 3)}
PAIRED_WIDTHS = (4, 4, 4, 4, 4, 4, 3, 3)  # the bfloat16 dot instruction needs no registers for converting to float32


def panel_size(lanes: int) -> int:
    """How many weight rows are processed together (a panel): a multiple of every tile width and of `lanes`."""
    return 3 * lanes


class Operands(NamedTuple):
    weights: ir.Value  # address of the first weight
    stride: ir.Value  # bytes from one weight row to the next
    inputs: ir.Value  # address of float32 [steps, 2, rows, lanes] or, if paired, of bfloat16 [steps, rows, 2 * lanes]
    steps: ir.Value  # each covers 2 * lanes numbers of every row
    sums: ir.Value  # address of float32 [rows, panel, lanes]
    resume: ir.Value  # add to `sums` instead of starting from zero
    ahead: ir.Value  # address of weights that will be needed next
    ahead_size: ir.Value  # how many bytes of them to prefetch during this tile
    lead: ir.Value  # if not 0, prefetch this many bytes ahead in each row instead; at most `stride`
    bypass: ir.Value  # if not 0, those prefetches are non-temporal


def _emit_tile(v: Vectors, storage: Storage, lanes: int, paired: bool, rows: int, width: int, at: Operands) -> None:
    build, vector_size = v.builder, lanes * 4
    cells = [(row, column) for row in range(rows) for column in range(width)]
    homes = {(r, c): v.offset(at.sums, (r * panel_size(lanes) + c) * vector_size) for r, c in cells}
    sums = {cell: cgutils.alloca_once_value(build, v.constant(F32, 0, lanes)) for cell in cells}
    with build.if_then(at.resume):
        for cell in cells:
            build.store(v.read(homes[cell], F32, lanes), sums[cell])

    step_size = 2 * lanes * storage.itemsize
    starts = [build.add(at.weights, build.mul(at.stride, I64(column))) for column in range(width)]
    pace, other_rows = build.udiv(at.ahead_size, at.steps), build.mul(at.stride, I64(width - 1))
    with cgutils.for_range(build, at.steps) as step:
        along = build.mul(step.index, I64(step_size))
        # Prefetches are spread evenly over the steps, so that memory reads overlap with the arithmetic.
        with build.if_else(build.icmp_unsigned("!=", at.lead, I64(0))) as (streaming, cached):
            with streaming:  # past the end of a row, prefetch the matching row of the next tile
                wanted = build.add(along, at.lead)
                skip = build.select(build.icmp_unsigned("<", wanted, at.stride), I64(0), other_rows)
                firsts = [build.add(start, build.add(wanted, skip)) for start in starts]
                lines = [v.offset(first, line) for first in firsts for line in range(0, step_size, CACHE_LINE)]
                with build.if_else(build.icmp_unsigned("!=", at.bypass, I64(0))) as branches:
                    for branch, locality in zip(branches, (Locality.ONE_USE, Locality.LEVEL_1), strict=True):
                        with branch:
                            for address in lines:
                                v.prefetch(address, locality)
            with cached:
                ahead = build.add(at.ahead, build.mul(step.index, pace))
                for line in range(0, width * step_size, CACHE_LINE):
                    v.prefetch(v.offset(ahead, line))
        halves = 1 if paired else 2
        inputs = build.add(at.inputs, build.mul(step.index, I64(halves * rows * vector_size)))
        for half in range(halves):
            places = [build.add(start, along) for start in starts]
            weights = [
                v.read(to, BF16, 2 * lanes) if paired else v.load_half(to, storage, lanes, half) for to in places
            ]
            for row in range(rows):
                place = v.offset(inputs, (half * rows + row) * vector_size)
                values = v.read(place, BF16, 2 * lanes) if paired else v.read(place, F32, lanes)
                for column, weight in enumerate(weights):
                    so_far = build.load(sums[row, column])
                    more = v.dot_pairs(so_far, weight, values) if paired else v.call("fma", weight, values, so_far)
                    build.store(more, sums[row, column])
            v.fence()

    for cell in cells:
        v.write(homes[cell], build.load(sums[cell]))


@intrinsic(prefer_literal=True)
def multiply_panel(_: Any, storage: Any, lanes: Any, paired: Any, rows: Any, operands: Any) -> Any:
    """Lane-wise dot products of `rows` inputs with one panel. `operands` is laid out as `Operands`."""
    kind, size, is_paired = Storage(storage.literal_value), lanes.literal_value, bool(paired.literal_value)

    def emit(v: Vectors, _storage: Any, _lanes: Any, _paired: Any, rows: ir.Value, operands: ir.Value) -> None:
        build = v.builder
        panel = Operands(*cgutils.unpack_tuple(build, operands))
        for height, width in enumerate(PAIRED_WIDTHS if is_paired else TILE_WIDTHS[size], start=1):
            tiles = I64(panel_size(size) // width)
            with build.if_then(build.icmp_signed("==", rows, I64(height))):
                share = build.udiv(panel.ahead_size, tiles)
                with cgutils.for_range(build, tiles) as tile:
                    column = build.mul(tile.index, I64(width))
                    part = panel._replace(
                        weights=build.add(panel.weights, build.mul(column, panel.stride)),
                        sums=build.add(panel.sums, build.mul(column, I64(size * 4))),
                        ahead=build.add(panel.ahead, build.mul(tile.index, share)),
                        ahead_size=share,
                    )
                    _emit_tile(v, kind, size, is_paired, height, width, part)

    return emits(types.void(storage, lanes, paired, types.int64, operands), emit)
