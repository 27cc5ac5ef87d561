"""Vector instructions that send rows left or right of a split, by its mask of bytes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from gpugnok.arrays import BLOCK_ROWS
from gpugnok.fallback.runtime.simd import broadcast, typed_intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
AVX512, AVX2 = "+avx512bw" in _FEATURES and "+avx512dq" in _FEATURES, "+avx2" in _FEATURES
_I1, _I8, _I32, _I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
_BYTE_LANES = 64 if AVX512 else 32
_WINDOW_BYTES = 256


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def constant(element: Any, values: Any) -> Any:
    return ir.Constant(ir.VectorType(element, len(values)), list(values))


def load_vector(builder: Any, pointer: Any, at: Any, element: Any, count: int) -> Any:
    vector = ir.VectorType(element, count)
    place = builder.bitcast(builder.gep(pointer, [at]), vector.as_pointer())
    return builder.load(place, align=1, typ=vector)


def store_vector(builder: Any, pointer: Any, at: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [at]), value.type.as_pointer()), 1)


def _look_up(builder: Any, table: Any, indices: Any) -> Any:
    """Each lane's element of a table. LLVM makes this one permutation where the CPU has it."""
    result = ir.Constant(ir.VectorType(table.type.element, indices.type.count), ir.Undefined)
    for lane in map(_I32, range(indices.type.count)):
        found = builder.extract_element(table, builder.extract_element(indices, lane))
        result = builder.insert_element(result, found, lane)
    return result


def _look_up_bytes(builder: Any, table: Any, indices: Any) -> Any:
    """The same for a table of 16 bytes."""
    if not AVX2:
        return _look_up(builder, table, indices)
    repeated = builder.shuffle_vector(
        table, table, constant(_I32, [*range(16)] * (_BYTE_LANES // 16))
    )
    name = "llvm.x86.avx512.pshuf.b.512" if AVX512 else "llvm.x86.avx2.pshuf.b"
    return call(builder, name, indices.type, repeated, indices)


@typed_intrinsic
def sweep_block(_: Any, places: Any, column: Any, mask: Any, node: Any, child: Any) -> Any:
    """Move those of a block's rows that are at `node` to its children. A place is one byte."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        places, column, mask = values[:3]
        node, child = (broadcast(builder, builder.trunc(v, _I8), _BYTE_LANES) for v in values[3:])
        halves = [load_vector(builder, mask, _I64(at), _I8, 16) for at in (0, 16)]
        powers = constant(_I8, [1 << bit % 8 for bit in range(16)])
        zero, three, fifteen = (constant(_I8, [value] * _BYTE_LANES) for value in (0, 3, 15))
        with cgutils.for_range_slice(builder, _I64(0), _I64(BLOCK_ROWS), _I64(_BYTE_LANES)) as (
            i,
            _,
        ):
            at, found = (load_vector(builder, p, i, _I8, _BYTE_LANES) for p in (places, column))
            index = builder.and_(builder.lshr(found, three), fifteen)
            low, high = (_look_up_bytes(builder, half, index) for half in halves)
            bits = builder.select(builder.icmp_signed("<", found, zero), high, low)
            bit = _look_up_bytes(builder, powers, builder.and_(found, fifteen))
            right = builder.icmp_unsigned("!=", builder.and_(bits, bit), zero)
            moved = builder.add(child, builder.zext(right, child.type))
            here = builder.icmp_unsigned("==", at, node)
            store_vector(builder, places, i, builder.select(here, moved, at))

    return types.void(places, column, mask, types.int64, types.int64), emit


def _words_at(builder: Any, tiles: Any, offsets: Any, size: Any) -> Any:
    """The aligned word that holds the byte at each of 16 offsets, which ascend or descend.

    A gather is slow. In a large node the bytes are close together, and a few loads hold them all.
    """

    def each(value: int) -> Any:
        return constant(_I32, [value] * 16)

    one, other = (builder.zext(builder.extract_element(offsets, _I32(k)), _I64) for k in (0, 15))
    ascending = builder.icmp_signed("<", one, other)
    first = builder.and_(builder.select(ascending, one, other), _I64(-4))
    stop = builder.add(first, _I64(_WINDOW_BYTES))
    close = builder.icmp_signed("<", builder.select(ascending, other, one), stop)
    found = cgutils.alloca_once(builder, offsets.type)
    with builder.if_else(builder.and_(close, builder.icmp_signed("<=", stop, size))) as (near, far):
        with near:
            inside = builder.sub(offsets, broadcast(builder, builder.trunc(first, _I32), 16))
            lines = [
                load_vector(builder, tiles, builder.add(first, _I64(at)), _I32, 16)
                for at in range(0, _WINDOW_BYTES, 64)
            ]
            name, places = "llvm.x86.avx512.vpermi2var.d.512", builder.lshr(inside, each(2))
            for part, (low, high) in enumerate(zip(lines[::2], lines[1::2], strict=True)):
                words = call(builder, name, offsets.type, low, places, high)
                if part:
                    reached = builder.icmp_signed(">=", inside, each(128 * part))
                    words = builder.select(reached, words, builder.load(found))
                builder.store(words, found)
        with far:  # reading the aligned word that holds a byte never passes the end of a page
            gather = each(0), tiles, builder.and_(offsets, each(-4)), constant(_I1, [1] * 16)
            name = "llvm.x86.avx512.mask.gather.dpi.512"
            builder.store(call(builder, name, offsets.type, *gather, _I32(1)), found)
    return builder.load(found)


@typed_intrinsic
def partition_vectors(
    _: Any, rows: Any, out: Any, start: Any, stop: Any, mask: Any, tiling: Any
) -> Any:
    """Partition the first rows of a list, 16 at a time, where the CPU can compress a vector.

    Returns the first row that is left to do, and the start and stop of the gap that is left in
    `out`. `tiling` is the tiles, their bytes, their groups less one, the rows in whole blocks, and
    the column's offset in a whole block and in the last.
    """
    result = types.UniTuple(types.int64, 3)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows, out, start, stop, mask, tiling = values
        if not AVX512:
            return context.make_tuple(builder, result, [start, start, stop])
        tiles, size, *numbers = cgutils.unpack_tuple(builder, tiling)
        # Offsets are 32 bits, and a store of 16 rows at each end of the gap must stay inside it.
        fits = builder.icmp_signed("<", numbers[0], _I64(2048))
        end = builder.select(fits, builder.sub(stop, _I64(31)), start)
        done, left, right = (cgutils.alloca_once_value(builder, v) for v in (start, start, stop))
        others, whole, column, last = (
            broadcast(builder, builder.trunc(n, _I32), 16) for n in numbers
        )
        words = load_vector(builder, mask, _I64(0), _I32, 8)
        words = builder.shuffle_vector(words, words, constant(_I32, [*range(8)] * 2))
        backwards = constant(_I32, range(15, -1, -1))

        def each(value: int) -> Any:
            return constant(_I32, [value] * 16)

        def compress(vector: Any, chosen: Any) -> Any:
            name = "llvm.x86.avx512.mask.compress.v16i32"
            return call(builder, name, vector.type, vector, vector, chosen)

        with cgutils.for_range_slice(builder, start, end, _I64(16)) as (k, _):
            row = load_vector(builder, rows, k, _I32, 16)
            at = builder.add(row, builder.mul(builder.and_(row, each(-BLOCK_ROWS)), others))
            at = builder.add(at, builder.select(builder.icmp_signed("<", row, whole), column, last))
            found = _words_at(builder, tiles, at, size)
            found = builder.lshr(found, builder.shl(builder.and_(at, each(3)), each(3)))
            index = builder.and_(builder.lshr(found, each(5)), each(7))
            word = call(builder, "llvm.x86.avx512.permvar.si.512", row.type, words, index)
            bit = builder.lshr(word, builder.and_(found, each(31)))
            goes_right = builder.trunc(bit, ir.VectorType(_I1, 16))
            moved = builder.ctpop(builder.zext(builder.bitcast(goes_right, ir.IntType(16)), _I64))
            low, high = builder.load(left), builder.load(right)
            store_vector(builder, out, low, compress(row, builder.not_(goes_right)))
            rights = compress(row, goes_right)
            rights = builder.shuffle_vector(rights, rights, backwards)
            store_vector(builder, out, builder.sub(high, _I64(16)), rights)
            builder.store(builder.add(low, builder.sub(_I64(16), moved)), left)
            builder.store(builder.sub(high, moved), right)
            builder.store(builder.add(k, _I64(16)), done)
        return context.make_tuple(builder, result, [builder.load(v) for v in (done, left, right)])

    return result(rows, out, types.int64, types.int64, mask, tiling), emit
