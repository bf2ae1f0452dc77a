"""Explicit vectors for Numba kernels, whose auto-vectoriser will not keep a tile in registers.

Memory is addressed by plain integers, because handing Numba an array costs more than a small
product does. Storage kinds and lengths must be compile-time constants.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from .vectors import F32, I8, I32, I64, Storage, Vectors


class Vector(types.Type):
    """The Numba type of `count` float32 numbers. LLVM spreads it over as many registers as needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(name=f"Vector{count}")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.count))


def emits(signature: Any, emit: Any) -> tuple[Any, Any]:
    """An intrinsic's result, from `emit(vectors, *arguments)`."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> Any:
        value = emit(Vectors(builder), *arguments)
        return context.get_dummy_value() if value is None else value

    return signature, generate


@intrinsic(prefer_literal=True)
def load(_: Any, address: Any, storage: Any, count: Any) -> Any:
    kind, size = Storage(storage.literal_value), count.literal_value
    return emits(Vector(size)(types.int64, storage, count), lambda v, at, *_: v.load(at, kind, size))


@intrinsic(prefer_literal=True)
def load_half(_: Any, address: Any, storage: Any, lanes: Any, half: Any) -> Any:
    kind, size, part = Storage(storage.literal_value), lanes.literal_value, half.literal_value
    return emits(
        Vector(size)(types.int64, storage, lanes, half),
        lambda v, at, *_: v.load_half(at, kind, size, part),
    )


@intrinsic(prefer_literal=True)
def store(_: Any, address: Any, value: Any, storage: Any) -> Any:
    kind = Storage(storage.literal_value)
    return emits(types.void(types.int64, value, storage), lambda v, at, x, _: v.store(at, x, kind))


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, count: Any) -> Any:
    size = count.literal_value
    return emits(Vector(size)(types.float32, count), lambda v, x, _: v.splat(x, size))


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return emits(left(left, right, addend), lambda v, *operands: v.call("fma", *operands))


@intrinsic(prefer_literal=True)
def load_sums(_: Any, address: Any, lanes: Any) -> Any:
    """The row sums of a `lanes` by `lanes` float32 matrix."""
    size = lanes.literal_value

    def emit(v: Vectors, at: ir.Value, _: Any) -> ir.Value:
        return v.sums([v.read(v.offset(at, row * size * 4), F32, size) for row in range(size)])

    return emits(Vector(size)(types.int64, lanes), emit)


@intrinsic
def add(_: Any, left: Any, right: Any) -> Any:
    return emits(left(left, right), lambda v, a, b: v.builder.fadd(a, b))


@intrinsic
def multiply(_: Any, left: Any, right: Any) -> Any:
    return emits(left(left, right), lambda v, a, b: v.builder.fmul(a, b))


@intrinsic
def subtract(_: Any, left: Any, right: Any) -> Any:
    return emits(left(left, right), lambda v, a, b: v.builder.fsub(a, b))


@intrinsic
def divide(_: Any, left: Any, right: Any) -> Any:
    return emits(left(left, right), lambda v, a, b: v.builder.fdiv(a, b))


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    return emits(vector(vector), lambda v, x: v.call("fabs", x))


@intrinsic
def rounded(_: Any, vector: Any) -> Any:
    return emits(vector(vector), lambda v, x: v.call("rint", x))


@intrinsic
def where_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return emits(
        left(left, right, then, otherwise),
        lambda v, a, b, x, y: v.builder.select(v.builder.fcmp_ordered("<", a, b), x, y),
    )


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    return emits(left(left, right), lambda v, a, b: v.builder.select(v.builder.fcmp_ordered("<", a, b), a, b))


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    return emits(left(left, right), lambda v, a, b: v.larger(a, b))


@intrinsic
def total(_: Any, vector: Any) -> Any:
    return emits(types.float32(vector), lambda v, x: v.fold(x, v.builder.fadd))


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    return emits(types.float32(vector), lambda v, x: v.fold(x, v.larger))


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    return emits(vector(vector), lambda v, x: v.exp(x))


@intrinsic(prefer_literal=True)
def load_unordered(_: Any, address: Any, storage: Any, lanes: Any, count: Any) -> Any:
    """`count` numbers in the order of `load_half`. `reorder` puts such a vector straight."""
    kind, width, size = Storage(storage.literal_value), lanes.literal_value, count.literal_value

    def emit(v: Vectors, at: ir.Value, *_: Any) -> ir.Value:
        starts = [v.offset(at, first * kind.itemsize) for first in range(0, size, 2 * width)]
        return v.join([v.load_half(start, kind, width, half) for start in starts for half in (0, 1)])

    return emits(Vector(size)(types.int64, storage, lanes, count), emit)


@intrinsic(prefer_literal=True)
def reorder(_: Any, vector: Any, storage: Any, lanes: Any) -> Any:
    order, width = list(range(vector.count)), lanes.literal_value
    if storage.literal_value == Storage.BFLOAT16:
        order = [i - i % (2 * width) + i % 2 * width + i % (2 * width) // 2 for i in order]
    return emits(vector(vector, storage, lanes), lambda v, x, *_: v.pick(x, x, order))


@intrinsic
def even_first(_: Any, vector: Any) -> Any:
    order = [*range(0, vector.count, 2), *range(1, vector.count, 2)]
    return emits(vector(vector), lambda v, x: v.pick(x, x, order))


@intrinsic(prefer_literal=True)
def dot(_: Any, left: Any, right: Any, lanes: Any) -> Any:
    """`lanes` partial sums of a dot product. `load_sums` finishes `lanes` such products at once."""
    width = lanes.literal_value

    def emit(v: Vectors, a: ir.Value, b: ir.Value, _: Any) -> ir.Value:
        chains = [v.constant(F32, 0, width)] * 2  # two, to hide the latency of each step
        for index, first in enumerate(range(0, left.count, width)):
            part = list(range(first, first + width))
            chains[index % 2] = v.call("fma", v.pick(a, a, part), v.pick(b, b, part), chains[index % 2])
        return v.builder.fadd(*chains)

    return emits(Vector(width)(left, right, lanes), emit)


@intrinsic
def is_set(_: Any, address: Any) -> Any:
    def emit(v: Vectors, at: ir.Value) -> ir.Value:
        byte = v.builder.load(v.builder.inttoptr(at, I8.as_pointer()))
        return v.builder.icmp_unsigned("!=", byte, I8(0))

    return emits(types.boolean(types.int64), emit)


@intrinsic
def load_int(_: Any, address: Any) -> Any:
    """The int32 at `address`."""

    def emit(v: Vectors, at: ir.Value) -> ir.Value:
        return v.builder.sext(v.builder.load(v.builder.inttoptr(at, I32.as_pointer())), I64)

    return emits(types.int64(types.int64), emit)


@intrinsic
def load_byte(_: Any, address: Any) -> Any:
    def emit(v: Vectors, at: ir.Value) -> ir.Value:
        return v.builder.zext(v.builder.load(v.builder.inttoptr(at, I8.as_pointer())), I64)

    return emits(types.int64(types.int64), emit)


@intrinsic(prefer_literal=True)
def load_repeated(_: Any, address: Any, count: Any) -> Any:
    """The float32 at `address`, `count` times."""
    size = count.literal_value
    return emits(Vector(size)(types.int64, count), lambda v, at, _: v.broadcast(at, F32, size))


@intrinsic
def store_bytes(_: Any, address: Any, vector: Any) -> Any:
    """Whole numbers from -128 to 255, one byte for each."""

    def emit(v: Vectors, at: ir.Value, values: ir.Value) -> None:
        integers = v.builder.fptosi(values, ir.VectorType(I32, vector.count))
        v.write(at, v.builder.trunc(integers, ir.VectorType(I8, vector.count)))

    return emits(types.void(types.int64, vector), emit)


@intrinsic
def store_interleaved_bytes(_: Any, address: Any, vectors: Any) -> Any:
    """Four vectors of whole numbers from 0 to 255. The four bytes of each lane go side by side."""
    count = vectors.dtype.count

    def emit(v: Vectors, at: ir.Value, four: ir.Value) -> None:
        word = v.constant(I32, 0, count)
        for index in range(4):
            integers = v.builder.fptosi(v.builder.extract_value(four, index), word.type)
            word = v.builder.or_(word, v.builder.shl(integers, v.constant(I32, 8 * index, count)))
        v.write(at, word)

    return emits(types.void(types.int64, vectors), emit)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return emits(types.void(types.int64), lambda v, at: v.prefetch(at))
