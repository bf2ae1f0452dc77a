"""LLVM instructions on vectors. All arithmetic is in float32, and a `Storage` gives the type in memory."""

import math
from collections.abc import Callable
from enum import IntEnum

from llvmlite import ir
from numba.core import cgutils

F32, I8, I16, I32, I64 = ir.FloatType(), *(ir.IntType(bits) for bits in (8, 16, 32, 64))


class _BrainFloat(ir.Type):
    """LLVM's `bfloat`, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BrainFloat()


class Storage(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2

    @property
    def itemsize(self) -> int:
        return 4 if self is Storage.FLOAT32 else 2


class Locality(IntEnum):
    """Where a prefetched line goes. The values are LLVM's."""

    ONE_USE = 0
    LEVEL_2 = 2
    LEVEL_1 = 3


class Vectors:
    """Emits LLVM instructions on float32 vectors of any length."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    @staticmethod
    def constant(element: ir.Type, value: float, count: int) -> ir.Constant:
        return ir.Constant(ir.VectorType(element, count), [value] * count)

    def read(self, address: ir.Value, element: ir.Type, count: int) -> ir.Value:
        kind = ir.VectorType(element, count)
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def write(self, address: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def offset(self, address: ir.Value, size: int) -> ir.Value:
        return self.builder.add(address, I64(size))

    def pick(self, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
        indices = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return self.builder.shuffle_vector(first, second, indices)

    def call(self, name: str, *arguments: ir.Value) -> ir.Value:
        kind = arguments[0].type
        signature = ir.FunctionType(kind, [kind] * len(arguments))
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.v{kind.count}f32")
        return self.builder.call(function, arguments)

    def instruction(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """One of a processor's own instructions, by its name in LLVM."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def dot_pairs(self, sums: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
        """Adds to each of 16 sums the products of two neighbouring bfloat16 numbers. It needs AVX512-BF16."""
        return self.instruction("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, left, right)

    def load_bytes(self, address: ir.Value, count: int) -> ir.Value:
        """Unsigned bytes, as float32."""
        wide = self.builder.zext(self.read(address, I8, count), ir.VectorType(I32, count))
        return self.builder.sitofp(wide, ir.VectorType(F32, count))

    def broadcast(self, address: ir.Value, element: ir.Type, count: int) -> ir.Value:
        value = self.read(address, element, 1)
        return self.pick(value, value, [0] * count)

    def load(self, address: ir.Value, storage: Storage, count: int) -> ir.Value:
        floats = ir.VectorType(F32, count)
        if storage is Storage.FLOAT32:
            return self.read(address, F32, count)
        if storage is Storage.FLOAT16:
            return self.builder.fpext(self.read(address, ir.HalfType(), count), floats)
        bits = self.builder.zext(self.read(address, I16, count), ir.VectorType(I32, count))
        return self.builder.bitcast(self.builder.shl(bits, self.constant(I32, 16, count)), floats)

    def load_half(self, address: ir.Value, storage: Storage, lanes: int, half: int) -> ir.Value:
        """Half of the `2 * lanes` numbers at `address`, in the order that is cheapest to widen.

        For bfloat16 the halves are the even and the odd numbers, one instruction each. A dot
        product does not mind, as long as both sides are loaded this way.
        """
        if storage is not Storage.BFLOAT16:
            return self.load(self.offset(address, half * lanes * storage.itemsize), storage, lanes)
        pairs = self.read(address, I32, lanes)
        if half:
            bits = self.builder.and_(pairs, self.constant(I32, -(1 << 16), lanes))
        else:
            bits = self.builder.shl(pairs, self.constant(I32, 16, lanes))
        return self.builder.bitcast(bits, ir.VectorType(F32, lanes))

    def store(self, address: ir.Value, value: ir.Value, storage: Storage) -> None:
        build, count = self.builder, value.type.count
        if storage is Storage.FLOAT16:
            value = build.fptrunc(value, ir.VectorType(ir.HalfType(), count))
        elif storage is Storage.BFLOAT16:  # round to nearest, ties to even
            bits = build.bitcast(value, ir.VectorType(I32, count))
            sixteen = self.constant(I32, 16, count)
            odd = build.and_(build.lshr(bits, sixteen), self.constant(I32, 1, count))
            rounded = build.add(build.add(bits, odd), self.constant(I32, 0x7FFF, count))
            is_nan = build.fcmp_unordered("uno", value, value)
            rounded = build.select(is_nan, self.constant(I32, 0x7FC00000, count), rounded)
            value = build.trunc(build.lshr(rounded, sixteen), ir.VectorType(I16, count))
        self.write(address, value)

    def sums(self, vectors: list[ir.Value]) -> ir.Value:
        """Lane i of the result is the sum of `vectors[i]`. Takes as many vectors as lanes."""
        count = len(vectors)
        span = 1
        while len(vectors) > 1:
            # Pair up inside 128-bit groups first: x86 does that in one instruction.
            if span < 4:
                low = [(i & ~3) + (i & 1) * 2 + (i >> 1 & 1) * count for i in range(count)]
                high = [i + 1 for i in low]
            else:
                low = [i + count - span if i & span else i for i in range(count)]
                high = [i + span for i in low]
            vectors = [
                self.builder.fadd(self.pick(a, b, low), self.pick(a, b, high))
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
            span *= 2
        return vectors[0]

    def splat(self, value: ir.Value, count: int) -> ir.Value:
        blank = ir.Constant(ir.VectorType(F32, count), ir.Undefined)
        return self.pick(self.builder.insert_element(blank, value, I32(0)), blank, [0] * count)

    def join(self, vectors: list[ir.Value]) -> ir.Value:
        width = vectors[0].type.count
        count = width * len(vectors)
        whole = ir.Constant(ir.VectorType(F32, count), ir.Undefined)
        for index, part in enumerate(vectors):
            spread = self.pick(part, part, [lane % width for lane in range(count)])
            lanes = [lane + count if lane // width == index else lane for lane in range(count)]
            whole = self.pick(whole, spread, lanes)
        return whole

    def larger(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.fcmp_ordered(">", first, second), first, second)

    def fold(self, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        while (count := vector.type.count) > 1:
            low, high = list(range(count // 2)), list(range(count // 2, count))
            vector = combine(self.pick(vector, vector, low), self.pick(vector, vector, high))
        return self.builder.extract_element(vector, I32(0))

    def exp(self, power: ir.Value) -> ir.Value:
        """e to a power of at most 0, to float32 precision; exactly 0 where that would underflow."""
        build, count = self.builder, power.type.count

        def number(value: float) -> ir.Constant:
            return self.constant(F32, value, count)

        twos = self.call("rint", build.fmul(power, number(1 / math.log(2))))
        coarse_log_two = 355 / 512  # exact in float32, even when multiplied
        rest = self.call("fma", twos, number(-coarse_log_two), power)
        rest = self.call("fma", twos, number(coarse_log_two - math.log(2)), rest)
        series = number(1 / math.factorial(7))
        for order in reversed(range(7)):
            series = self.call("fma", series, rest, number(1 / math.factorial(order)))
        exponent = build.fptosi(self.larger(twos, number(-126)), ir.VectorType(I32, count))
        scale = build.shl(build.add(exponent, self.constant(I32, 127, count)), self.constant(I32, 23, count))
        result = build.fmul(series, build.bitcast(scale, power.type))
        return build.select(build.fcmp_ordered("<", power, number(-80)), number(0), result)

    def fence(self) -> None:
        """Stop the compiler from hoisting loads past this point, which would spill registers."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def prefetch(self, address: ir.Value, locality: Locality = Locality.LEVEL_2) -> None:
        """Prefetches one cache line. An invalid address does not fault."""
        signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        pointer = self.builder.inttoptr(address, I8.as_pointer())
        self.builder.call(function, [pointer, I32(0), I32(int(locality)), I32(1)])
