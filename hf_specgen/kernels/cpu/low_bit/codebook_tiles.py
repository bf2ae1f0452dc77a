"""The inner loops for bitsandbytes' NF4 and FP4 weights, in which four bits choose one of 16 numbers."""

from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..simd import emits
from ..vectors import F32, I8, I32, I64, Storage, Vectors

BLOCK, PANEL = 64, 32  # weights that share a scale, and outputs that are processed together
TILE_ROWS = 4


class Operands(NamedTuple):
    codes: ir.Value  # address of the 16 numbers
    weights: ir.Value  # of the panel
    scales: ir.Value  # of the panel's first one
    scale_step: ir.Value  # bytes between the scales of two outputs or, if repacked, of two blocks
    features: ir.Value
    inputs: ir.Value  # address of float32 [rows, features]
    sums: ir.Value  # address of float32 [rows, PANEL]
    ahead: ir.Value  # bytes between a weight and the one to prefetch


def _look_up(v: Vectors, table: list[ir.Value], indices: ir.Value) -> ir.Value:
    """Only the low four bits of each index count. On AVX2 the table is in two halves."""
    if len(table) == 1:
        return v.instruction("llvm.x86.avx512.permvar.sf.512", table[0].type, table[0], indices)
    low, high = (v.instruction("llvm.x86.avx2.permps", half.type, half, indices) for half in table)
    is_high = v.builder.icmp_signed("<", v.builder.shl(indices, v.constant(I32, 28, 8)), v.constant(I32, 0, 8))
    return v.builder.select(is_high, high, low)


def _halves(v: Vectors, address: ir.Value, lanes: int) -> tuple[ir.Value, ir.Value]:
    """The high and the low halves of so many bytes, as indices for `_look_up`."""
    low = v.builder.zext(v.read(address, I8, lanes), ir.VectorType(I32, lanes))
    return v.builder.lshr(low, v.constant(I32, 4, lanes)), low


def _at(v: Vectors, start: ir.Value, *steps: tuple[Any, Any]) -> ir.Value:
    for pair in steps:
        start = v.builder.add(start, v.builder.mul(*(I64(one) if isinstance(one, int) else one for one in pair)))
    return start


def _emit_rows(v: Vectors, lanes: int, rows: int, at: Operands) -> None:
    """Each output's weights lie in a row. Of every `2 * lanes` inputs, the even ones have been put first."""
    build, width = v.builder, lanes // 4
    stride, row_bytes = build.udiv(at.features, I64(2)), build.mul(at.features, I64(4))
    codes = [v.read(v.offset(at.codes, first * 4), F32, lanes) for first in range(0, 16, lanes)]
    sums = {cell: cgutils.alloca_once(build, codes[0].type) for cell in product(range(rows), range(width))}
    with cgutils.for_range(build, I64(PANEL // width)) as tile:
        outputs = [_at(v, I64(column), (tile.index, width)) for column in range(width)]
        for one in sums.values():
            build.store(v.constant(F32, 0, lanes), one)
        with cgutils.for_range(build, build.udiv(at.features, I64(BLOCK))) as block:
            starts = [_at(v, at.weights, (output, stride), (block.index, BLOCK // 2)) for output in outputs]
            scales = [_at(v, at.scales, (output, at.scale_step), (block.index, 4)) for output in outputs]
            tables = [[build.fmul(part, v.broadcast(scale, F32, lanes)) for part in codes] for scale in scales]
            for start in starts:
                v.prefetch(build.add(start, at.ahead))
            for first, half in product(range(0, BLOCK, 2 * lanes), (0, 1)):
                indices = [_halves(v, v.offset(start, first // 2), lanes)[half] for start in starts]
                weights = [_look_up(v, *pair) for pair in zip(tables, indices, strict=True)]
                for row in range(rows):
                    place = _at(v, at.inputs, (row, row_bytes), (block.index, BLOCK * 4), (first + half * lanes, 4))
                    values = v.read(place, F32, lanes)
                    for column, weight in enumerate(weights):
                        build.store(v.call("fma", weight, values, build.load(sums[row, column])), sums[row, column])
        for (row, column), one in sums.items():
            v.write(_at(v, at.sums, (row, PANEL * 4), (outputs[column], 4)), v.fold(build.load(one), build.fadd))


def _emit_repacked(v: Vectors, rows: int, at: Operands) -> None:
    """As bitsandbytes repacks them for AVX512-BF16.

    For each two inputs there are 32 bytes. Their low halves hold both weights of outputs 0 to 15, and their high halves
    those of outputs 16 to 31. The scales are bfloat16 [blocks, outputs].
    """
    build, zero, codes = v.builder, v.constant(F32, 0, 16), [v.read(at.codes, F32, 16)]
    cells, row_bytes = list(product(range(rows), range(4))), build.mul(at.features, I64(4))
    sums, totals = ({cell: cgutils.alloca_once_value(build, zero) for cell in cells} for _ in range(2))
    with cgutils.for_range(build, build.udiv(at.features, I64(BLOCK))) as block:
        with cgutils.for_range(build, I64(BLOCK // 2)) as step:
            pair = _at(v, step.index, (block.index, BLOCK // 2))
            start = _at(v, at.weights, (pair, PANEL))
            v.prefetch(build.add(start, at.ahead))
            highs, lows = zip(*(_halves(v, v.offset(start, first), 16) for first in (0, 16)), strict=True)
            weights = [_look_up(v, codes, indices) for indices in (*lows, *highs)]
            for row in range(rows):
                both = build.bitcast(v.broadcast(_at(v, at.inputs, (row, row_bytes), (pair, 8)), I64, 8), zero.type)
                for part, weight in enumerate(weights):
                    build.store(v.call("fma", weight, both, build.load(sums[row, part])), sums[row, part])
        for row, part in cells:
            scales = v.load(_at(v, at.scales, (block.index, at.scale_step), (part, 16)), Storage.BFLOAT16, 8)
            twice = v.pick(scales, scales, [lane // 2 for lane in range(16)])
            build.store(
                v.call("fma", twice, build.load(sums[row, part]), build.load(totals[row, part])), totals[row, part]
            )
            build.store(zero, sums[row, part])
    for row, part in cells:
        total = build.load(totals[row, part])
        even, odd = (v.pick(total, total, [*range(first, 16, 2)]) for first in (0, 1))
        v.write(v.offset(at.sums, (row * PANEL + part * 8) * 4), build.fadd(even, odd))


@intrinsic(prefer_literal=True)
def multiply_panel(_: Any, lanes: Any, repacked: Any, rows: Any, operands: Any) -> Any:
    """`operands` is laid out as `Operands`."""
    size, is_repacked = lanes.literal_value, repacked.literal_value

    def emit(v: Vectors, _lanes: Any, _repacked: Any, rows: ir.Value, operands: ir.Value) -> None:
        at = Operands(*cgutils.unpack_tuple(v.builder, operands))
        for height in range(1, TILE_ROWS + 1):
            with v.builder.if_then(v.builder.icmp_signed("==", rows, I64(height))):
                if is_repacked:
                    _emit_repacked(v, height, at)
                else:
                    _emit_rows(v, size, height, at)

    return emits(types.void(lanes, repacked, types.int64, operands), emit)
