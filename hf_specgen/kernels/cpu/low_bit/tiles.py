"""The inner loop of the low-bit kernel: integer dot products of one panel with a few input rows."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..simd import emits
from ..vectors import F32, I8, I16, I32, I64, Vectors
from .format import GROUP, INPUT_BYTES, LINE, PANEL, SCALE_BYTES

TILE_ROWS = {4: 4, 8: 4, 16: 8}  # for each number of lanes, as many as leave their sums in registers


class Operands(NamedTuple):
    panel: ir.Value
    groups: ir.Value
    inputs: ir.Value  # address of [groups, all rows, INPUT_BYTES], at this tile's first row
    input_step: ir.Value  # bytes from one group of the inputs to the next
    sums: ir.Value  # address of float32 [rows, PANEL]
    ahead: ir.Value  # address of weights that will be needed soon
    pace: ir.Value  # how many bytes of them to prefetch for each group


class ByteDots:
    """Adds up the products of four unsigned levels and four signed inputs in each lane."""

    def __init__(self, v: Vectors, lanes: int, bits: int, has_dot: bool) -> None:
        self._v, self._lanes, self._has_dot = v, lanes, has_dot
        self._words = ir.VectorType(I32, lanes)
        self._is_narrow = lanes > 4 and bits == 4 and not has_dot  # a whole group's sum then fits in 16 bits
        self.is_signed = lanes == 4 and bits == 8 and has_dot  # ARM takes only signed bytes, so 128 is subtracted

    def add(self, sums: ir.Value | None, levels: ir.Value, inputs: ir.Value) -> ir.Value:
        v, lanes, width = self._v, self._lanes, 32 * self._lanes
        left, right = (v.builder.bitcast(one, ir.VectorType(I8, 4 * lanes)) for one in (levels, inputs))
        if self._has_dot:
            start = v.constant(I32, 0, lanes) if sums is None else sums
            if lanes > 4:  # LLVM's older signature, which later releases still accept
                return v.instruction(f"llvm.x86.avx512.vpdpbusd.{width}", self._words, start, levels, inputs)
            left = v.builder.xor(left, v.constant(I8, -128, 16)) if self.is_signed else left
            return v.instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", self._words, start, left, right)
        if lanes == 4:
            wide = ir.VectorType(I16, 16)
            products = v.builder.mul(v.builder.zext(left, wide), v.builder.sext(right, wide))
            more = self._widened(v.builder.add(*(v.pick(products, products, [*range(at, 16, 2)]) for at in (0, 1))))
        else:
            name = "llvm.x86.avx512.pmaddubs.w.512" if lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
            more = v.instruction(name, ir.VectorType(I16, 2 * lanes), left, right)
            more = more if self._is_narrow else self._widened(more)
        return more if sums is None else v.builder.add(sums, more)

    def as_floats(self, sums: ir.Value) -> ir.Value:
        return self._v.builder.sitofp(self._widened(sums) if self._is_narrow else sums, ir.VectorType(F32, self._lanes))

    def _widened(self, halves: ir.Value) -> ir.Value:
        """The 32-bit sums of neighbouring 16-bit numbers."""
        v, lanes = self._v, self._lanes
        if lanes == 4:
            return v.instruction("llvm.aarch64.neon.saddlp.v4i32.v8i16", self._words, halves)
        name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return v.instruction(name, self._words, halves, v.constant(I16, 1, 2 * lanes))


def emit_tile(v: Vectors, lanes: int, bits: int, has_dot: bool, rows: int, at: Operands) -> None:
    build, dots, parts = v.builder, ByteDots(v, lanes, bits, has_dot), range(0, PANEL, lanes)
    totals = {(r, p): cgutils.alloca_once_value(build, v.constant(F32, 0, lanes)) for r in range(rows) for p in parts}
    all_scales = build.add(at.panel, build.mul(at.groups, I64(bits * LINE)))
    with cgutils.for_range(build, at.groups) as group:
        lines, scales, inputs, ahead = (
            build.add(start, build.mul(group.index, step))
            for start, step in (
                (at.panel, I64(bits * LINE)),
                (all_scales, I64(SCALE_BYTES)),
                (at.inputs, at.input_step),
                (at.ahead, at.pace),
            )
        )
        for line in range(bits + 1):
            v.prefetch(v.offset(ahead, line * LINE))
        for part in parts:
            sums: list[Any] = [None] * rows
            for index in range(GROUP // 4):
                levels = v.read(v.offset(lines, index * bits // 8 * LINE + part * 4), I32, lanes)
                if bits == 4:
                    levels = build.lshr(levels, v.constant(I32, 4, lanes)) if index % 2 else levels
                    levels = build.and_(levels, v.constant(I32, 0x0F0F0F0F, lanes))
                for row in range(rows):
                    four = v.broadcast(v.offset(inputs, row * INPUT_BYTES + index * 4), I32, lanes)
                    sums[row] = dots.add(sums[row], levels, four)
            steps, offsets = (v.load_bytes(v.offset(scales, first + part), lanes) for first in (0, PANEL))
            offsets = build.fsub(offsets, steps) if dots.is_signed else offsets
            for row in range(rows):
                place = v.offset(inputs, row * INPUT_BYTES + GROUP)
                scale, per_offset = v.broadcast(place, F32, lanes), v.broadcast(v.offset(place, 4), F32, lanes)
                total = v.call("fma", offsets, per_offset, build.load(totals[row, part]))
                total = v.call("fma", dots.as_floats(sums[row]), build.fmul(steps, scale), total)
                build.store(total, totals[row, part])
            v.fence()
    for (row, part), total in totals.items():
        v.write(v.offset(at.sums, (row * PANEL + part) * 4), build.load(total))


@intrinsic(prefer_literal=True)
def multiply_panel(_: Any, lanes: Any, bits: Any, has_dot: Any, rows: Any, operands: Any) -> Any:
    """`operands` is laid out as `Operands`."""
    variant = lanes.literal_value, bits.literal_value, bool(has_dot.literal_value)

    def emit(v: Vectors, _lanes: Any, _bits: Any, _has_dot: Any, rows: ir.Value, operands: ir.Value) -> None:
        at = Operands(*cgutils.unpack_tuple(v.builder, operands))
        for height in range(1, TILE_ROWS[variant[0]] + 1):
            with v.builder.if_then(v.builder.icmp_signed("==", rows, I64(height))):
                emit_tile(v, *variant, height, at)

    return emits(types.void(lanes, bits, has_dot, types.int64, operands), emit)
