"""A vector type for Numba, and raw pointers to load it from.

Numba's own vectoriser cannot keep a tile of sums in registers. These intrinsics say outright
which vector instructions to use. A vector may span several registers: LLVM splits it. Nothing
here checks bounds.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_WIDE = "+avx512f" in _FEATURES

REGISTER_BYTES = 64 if _WIDE else 32
CACHE_LINE_BYTES = 64

#: A strip is the vector that holds one column of neighbouring rows. Four strips of running values
#: take half the registers: 16 of AVX-512's 32, or 8 of AVX2's 16.
STRIP_BYTES = REGISTER_BYTES * (4 if _WIDE else 2)

#: The side of the square of sums that `dot_square` keeps in registers, beside its operands.
SQUARE = 4 if _WIDE else 3

_I32 = ir.IntType(32)
# LLVM's numbers for where a prefetch leaves its line.
_FIRST_CACHE, _SECOND_CACHE = 3, 2


class Vector(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(name=f"Vector({dtype}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc,unused-ignore]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def typed_intrinsic(define: Callable[..., Any]) -> Any:
    """`define` takes Numba types, and gives a signature and a function that emits the code."""
    return intrinsic(define)


def _spanning(pointer: Any, nbytes: int) -> Vector:
    return Vector(pointer.dtype, 8 * nbytes // pointer.dtype.bitwidth)


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _indices(values: Any) -> Any:
    return ir.Constant(ir.VectorType(_I32, len(values)), list(values))


def broadcast(builder: Any, value: Any, count: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
    first = builder.insert_element(empty, value, _I32(0))
    return builder.shuffle_vector(first, empty, _indices([0] * count))


def fused_multiply_add(builder: Any, *terms: Any) -> Any:
    return _call(builder, f"llvm.fma.{_suffix(terms[0].type)}", terms[0].type, list(terms))


def _load(builder: Any, pointer: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1, typ=vector)


def _store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _walk(builder: Any, pointer: Any, step: Any, count: int) -> Iterator[Any]:
    """Pointers `step` apart. An empty instruction hides how each follows from the last, or LLVM
    would keep a counter for every one of them, and spill most."""
    hide = ir.InlineAsm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", side_effect=True)
    yield pointer
    for _ in range(count - 1):
        pointer = builder.gep(builder.call(hide, [pointer]), [step])
        yield pointer


def _load_lines(
    builder: Any, first: Any, step: Any, lines: int, vector: Any, count: Any
) -> list[Any]:
    """Load the first `count` lanes of each line. The rest are zero, and are not touched."""
    whole_block, part_block, end = (builder.append_basic_block() for _ in range(3))
    is_whole = builder.icmp_signed(">=", count, count.type(vector.count))
    builder.cbranch(is_whole, whole_block, part_block)

    builder.position_at_end(whole_block)
    whole = [_load(builder, pointer, vector) for pointer in _walk(builder, first, step, lines)]
    builder.branch(end)

    builder.position_at_end(part_block)
    limit = broadcast(builder, builder.trunc(count, _I32), vector.count)
    mask = builder.icmp_signed("<", _indices(range(vector.count)), limit)
    name, rest = f"llvm.masked.load.{_suffix(vector)}.p0", [_I32(1), mask, vector(None)]
    part = [
        _call(builder, name, vector, [builder.bitcast(pointer, vector.as_pointer()), *rest])
        for pointer in _walk(builder, first, step, lines)
    ]
    builder.branch(end)

    builder.position_at_end(end)
    loaded = [builder.phi(vector) for _ in range(lines)]
    for line, from_whole, from_part in zip(loaded, whole, part, strict=True):
        line.add_incoming(from_whole, whole_block)
        line.add_incoming(from_part, part_block)
    return loaded


@typed_intrinsic
def pointer_to(_: Any, array: Any) -> Any:
    """The first element of a contiguous array, which the caller must keep alive."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


@typed_intrinsic
def pointer_at(_: Any, address: Any, like: Any) -> Any:
    """An integer address, as a pointer to the element type of the array `like`."""
    result = types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, like), emit


@typed_intrinsic
def advance(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda c, builder, s, v: builder.gep(v[0], [v[1]])


def _constant(nbytes: int) -> Any:
    def define(_: Any, pointer: Any) -> Any:
        count = _spanning(pointer, nbytes).count
        return types.int64(pointer), lambda context, b, s, v: ir.IntType(64)(count)

    return typed_intrinsic(define)


def _loader(nbytes: int) -> Any:
    def define(_: Any, pointer: Any, at: Any) -> Any:
        result = _spanning(pointer, nbytes)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            vector = context.get_value_type(result)
            return _load(builder, builder.gep(values[0], [values[1]]), vector)

        return result(pointer, types.int64), emit

    return typed_intrinsic(define)


def _first_loader(nbytes: int) -> Any:
    def define(_: Any, pointer: Any, at: Any, count: Any) -> Any:
        result = _spanning(pointer, nbytes)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            first, vector = builder.gep(values[0], [values[1]]), context.get_value_type(result)
            return _load_lines(builder, first, None, 1, vector, values[2])[0]

        return result(pointer, types.int64, types.int64), emit

    return typed_intrinsic(define)


#: How many of a pointer's elements fill a register, or a strip.
lanes, strip_rows = _constant(REGISTER_BYTES), _constant(STRIP_BYTES)
#: A register, or a strip, of elements from `pointer[at]` on.
load, load_strip = _loader(REGISTER_BYTES), _loader(STRIP_BYTES)
#: A register, or two, of which at most `count` elements are read and the rest are zero.
load_first, load_first_pair = _first_loader(REGISTER_BYTES), _first_loader(2 * REGISTER_BYTES)


@typed_intrinsic
def load_like(_: Any, pointer: Any, at: Any, like: Any) -> Any:
    """As many elements as `like` has lanes."""
    result = Vector(pointer.dtype, like.count)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _load(builder, builder.gep(values[0], [values[1]]), context.get_value_type(result))

    return result(pointer, types.int64, like), emit


@typed_intrinsic
def store(_: Any, pointer: Any, at: Any, vector: Any) -> Any:
    if pointer.dtype != vector.dtype:
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _store(builder, builder.gep(values[0], [values[1]]), values[2])

    return types.void(pointer, types.int64, vector), emit


@typed_intrinsic
def splat(_: Any, value: Any, like: Any) -> Any:
    """A vector of `like`'s type with `value` in every lane."""
    return like(like.dtype, like), lambda c, builder, s, v: broadcast(builder, v[0], like.count)


@typed_intrinsic
def splat_label(_: Any, value: Any, like: Any) -> Any:
    """An int32 vector as long as `like`, with `value` in every lane."""
    signature = Vector(types.int32, like.count)(types.int32, like)
    return signature, lambda c, builder, s, v: broadcast(builder, v[0], like.count)


@typed_intrinsic
def widen(_: Any, vector: Any) -> Any:
    """The same lanes in float64."""
    result = Vector(types.float64, vector.count)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if vector == result:
            return values[0]
        return builder.fpext(values[0], context.get_value_type(result))

    return result(vector), emit


def _lanewise(instruction: str) -> Any:
    def define(_: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda c, builder, s, values: getattr(builder, instruction)(*values)

    return typed_intrinsic(define)


add, subtract, multiply, divide = map(_lanewise, ("fadd", "fsub", "fmul", "fdiv"))


@typed_intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a × b + c, rounded once."""
    return a(a, a, a), lambda c, builder, s, values: fused_multiply_add(builder, *values)


@typed_intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` where a < b. A NaN is not less."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values[:2]), *values[2:])

    return then(a, a, then, then), emit


@typed_intrinsic
def fold(_: Any, a: Any, b: Any, register: Any) -> Any:
    """`register` plus the products of two strips, taken a register at a time."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        *strips, sums = values
        for first in range(0, a.count, register.count):
            at = _indices(range(first, first + register.count))
            factors = (builder.shuffle_vector(strip, strip, at) for strip in strips)
            sums = fused_multiply_add(builder, *factors, sums)
        return sums

    return register(a, a, register), emit


def _halved(builder: Any, value: Any, count: int) -> Any:
    while (half := value.type.count // 2) >= count:
        low, high = (_indices(range(start, start + half)) for start in (0, half))
        value = builder.fadd(*(builder.shuffle_vector(value, value, at) for at in (low, high)))
    return value


@typed_intrinsic
def dot_square(
    _: Any, left: Any, right: Any, pitch: Any, length: Any, out: Any, step: Any, ahead: Any
) -> Any:
    """The dot products of `SQUARE` lines with `SQUARE` others, into rows of `out`, `step` apart.

    Lines are `pitch` apart, and their `length` is whole registers. Meanwhile `length` elements
    from `ahead` on are fetched, a line a turn: asked for all at once, they would stall the sums.
    """
    register = _spanning(left, REGISTER_BYTES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        *starts, pitch, length, out, step, ahead = values
        vector, index = context.get_value_type(register), pitch.type

        def line(start: Any, number: int, apart: Any) -> Any:
            return builder.gep(start, [builder.mul(apart, index(number))])

        lines = [[line(start, i, pitch) for i in range(SQUARE)] for start in starts]
        pairs = [(i, j) for i in range(SQUARE) for j in range(SQUARE)]
        sums = {pair: cgutils.alloca_once_value(builder, vector(None)) for pair in pairs}
        with cgutils.for_range_slice(builder, index(0), length, index(vector.count)) as (at, _):
            _prefetch(builder, builder.gep(ahead, [at]), _SECOND_CACHE)
            a, b = ([_load(builder, builder.gep(p, [at]), vector) for p in side] for side in lines)
            for (i, j), cell in sums.items():
                terms = [a[i], b[j], builder.load(cell)]
                builder.store(fused_multiply_add(builder, *terms), cell)
        for (i, j), cell in sums.items():
            result = builder.extract_element(_halved(builder, builder.load(cell), 1), _I32(0))
            builder.store(result, builder.gep(line(out, i, step), [index(j)]))

    return types.void(left, left, types.int64, types.int64, left, types.int64, left), emit


@typed_intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, by halves."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(_halved(builder, values[0], 1), _I32(0))

    return vector.dtype(vector), emit


@typed_intrinsic
def transpose(
    _: Any, source: Any, pitch: Any, count: Any, origin: Any, target: Any, target_pitch: Any
) -> Any:
    """Turn a square of lines, `pitch` apart and less `origin`, into lines `target_pitch` apart.

    Only `count` elements of each line are read, if that is less than the square's side.
    """
    side = origin.count

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first, step, columns, shift, out, out_step = values
        loaded = _load_lines(builder, first, step, side, shift.type, columns)
        lines = [builder.fsub(line, shift) for line in loaded]
        # Each round swaps the off-diagonal squares of side `gap`.
        for gap in (1 << power for power in range(side.bit_length() - 1)):
            upper = _indices([side + j - gap if j & gap else j for j in range(side)])
            lower = _indices([side + j if j & gap else j + gap for j in range(side)])
            for i in (i for i in range(side) if not i & gap):
                pair = lines[i], lines[i + gap]
                lines[i] = builder.shuffle_vector(*pair, upper)
                lines[i + gap] = builder.shuffle_vector(*pair, lower)
        for pointer, line in zip(_walk(builder, out, out_step, side), lines, strict=True):
            _store(builder, pointer, line)

    return types.void(source, types.int64, types.int64, origin, target, types.int64), emit


def _prefetch(builder: Any, pointer: Any, locality: int) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _I32(0), _I32(locality), _I32(1)])


def _prefetcher(locality: int) -> Any:
    def define(_: Any, pointer: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            _prefetch(builder, builder.gep(values[0], [values[1]]), locality)

        return types.void(pointer, types.int64), emit

    return typed_intrinsic(define)


#: Ask for the cache line of `pointer[at]`, into the first cache or the second. Any address is safe.
prefetch, prefetch_far = _prefetcher(_FIRST_CACHE), _prefetcher(_SECOND_CACHE)


@typed_intrinsic
def bits_of(_: Any, value: Any) -> Any:
    """A float64's bit pattern."""
    signature = types.uint64(types.float64)
    return signature, lambda c, builder, s, values: builder.bitcast(values[0], ir.IntType(64))
