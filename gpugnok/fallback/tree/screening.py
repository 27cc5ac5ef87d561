"""Vector instructions that spare the search for a split most of its bins and features."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpugnok.fallback.runtime.simd import broadcast, typed_intrinsic
from gpugnok.fallback.tree.routing import AVX512, call, constant, load_vector, store_vector
from gpugnok.ops.tree.growth import COUNT, GRADIENT, HESSIAN

#: Cells are read this many at a time, so as many must be readable after any histogram.
READ_CELLS = 16
_LANES = 8 if AVX512 else 4
# Far more than the roundings by which a product can differ from the quotient that it stands for.
_MARGIN = 1 - 2.0**-40
_I32, _I64, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()


@typed_intrinsic
def list_occupied(_: Any, counts: Any, n_bins: Any, out: Any) -> Any:
    """List the bins whose count is not zero, and return their number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counts, n_bins, out = values
        listed = cgutils.alloca_once_value(builder, _I64(0))
        with cgutils.for_range_slice(builder, _I64(0), n_bins, _I64(_LANES)) as (first, _):
            cells = load_vector(builder, counts, first, _I64, _LANES)
            bins = builder.add(broadcast(builder, first, _LANES), constant(_I64, range(_LANES)))
            inside = builder.icmp_signed("<", bins, broadcast(builder, n_bins, _LANES))
            used = builder.and_(inside, builder.icmp_signed("!=", cells, cells.type(None)))
            at = builder.load(listed)
            if AVX512:
                name = "llvm.x86.avx512.mask.compress.v8i64"
                store_vector(builder, out, at, call(builder, name, bins.type, bins, bins, used))
                bits = builder.zext(builder.bitcast(used, ir.IntType(_LANES)), _I64)
                at = builder.add(at, builder.ctpop(bits))
            else:
                for lane in range(_LANES):
                    builder.store(builder.add(first, _I64(lane)), builder.gep(out, [at]))
                    at = builder.add(
                        at, builder.zext(builder.extract_element(used, _I32(lane)), _I64)
                    )
            builder.store(at, listed)
        return builder.load(listed)

    return types.int64(counts, types.int64, out), emit


def _running_sums(builder: Any, vector: Any, carried: Any) -> Any:
    """The sums of the lanes up to each, added to those that are carried from earlier vectors."""
    for gap in (1 << power for power in range(_LANES.bit_length() - 1)):
        order = constant(_I32, range(_LANES - gap, 2 * _LANES - gap))
        vector = builder.add(vector, builder.shuffle_vector(vector.type(None), vector, order))
    before = builder.load(carried)
    total = builder.shuffle_vector(vector, vector, constant(_I32, [_LANES - 1] * _LANES))
    builder.store(builder.add(before, total), carried)
    return builder.add(before, vector)


def _to_doubles(builder: Any, words: Any) -> Any:
    """Rounded once, as a cast does. Without AVX-512 a cast would take each lane by itself."""
    doubles = ir.VectorType(_DOUBLE, _LANES)
    if AVX512:
        return builder.sitofp(words, doubles)

    def each(value: int) -> Any:
        return constant(_I64, [value] * _LANES)

    # The halves become the low bits of the mantissas of 2^84 + 2^63 and of 2^52.
    high = builder.xor(builder.lshr(words, each(32)), each(0x4530000080000000))
    low = builder.or_(builder.and_(words, each(0xFFFFFFFF)), each(0x4330000000000000))
    offset = constant(_DOUBLE, [2.0**84 + 2.0**63 + 2.0**52] * _LANES)
    high = builder.fsub(builder.bitcast(high, doubles), offset)
    return builder.fadd(high, builder.bitcast(low, doubles))


@typed_intrinsic
def may_beat(
    _: Any, cells: Any, pitch: Any, n_bins: Any, sums: Any, min_rows: Any, l2: Any, score: Any
) -> Any:
    """Whether a cut after one of these bins may have a higher score. It never wrongly says no.

    `cells` has channels that are `pitch` apart, and `sums` are the node's.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cells, pitch, n_bins, sums, min_rows, l2, score = values
        channels = COUNT, HESSIAN, GRADIENT

        def each(value: Any) -> Any:
            return broadcast(builder, value, _LANES)

        starts = [builder.gep(cells, [builder.mul(pitch, _I64(c))]) for c in channels]
        totals = [each(builder.load(builder.gep(sums, [_I64(c)]))) for c in channels]
        carried = [
            cgutils.alloca_once_value(builder, constant(_I64, [0] * _LANES)) for _ in channels
        ]
        found = cgutils.alloca_once_value(builder, constant(ir.IntType(1), [0] * _LANES))
        bar, least, l2 = each(builder.fmul(score, _DOUBLE(_MARGIN))), each(min_rows), each(l2)
        with cgutils.for_range_slice(builder, _I64(0), n_bins, _I64(_LANES)) as (first, _):
            # Past the last bin, no rows are left on the right, or else this errs towards yes.
            left = [
                _running_sums(builder, load_vector(builder, start, first, _I64, _LANES), carry)
                for start, carry in zip(starts, carried, strict=True)
            ]
            right = [builder.sub(total, own) for total, own in zip(totals, left, strict=True)]
            a, b = (builder.fadd(_to_doubles(builder, s[HESSIAN]), l2) for s in (left, right))
            g, h = (_to_doubles(builder, side[GRADIENT]) for side in (left, right))
            gap = builder.fsub(builder.fmul(g, b), builder.fmul(h, a))
            needed = builder.fmul(bar, builder.fmul(a, b))
            beats = builder.fcmp_ordered(">=", builder.fmul(gap, gap), needed)
            for side in (left, right):
                beats = builder.and_(beats, builder.icmp_signed(">=", side[COUNT], least))
            builder.store(builder.or_(builder.load(found), beats), found)
        bits = builder.bitcast(builder.load(found), ir.IntType(_LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    number, real = types.int64, types.float64
    return types.boolean(cells, number, number, sums, number, real, real), emit


@typed_intrinsic
def rank_among(_: Any, values: Any, count: Any, at: Any) -> Any:
    """The place of `values[at]` in a stable sort. Counting has no branch to mispredict."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, count, at = arguments
        own = broadcast(builder, builder.load(builder.gep(values, [at])), _LANES)
        own_place, end = (broadcast(builder, number, _LANES) for number in (at, count))
        before = cgutils.alloca_once_value(builder, constant(_I64, [0] * _LANES))
        with cgutils.for_range_slice(builder, _I64(0), count, _I64(_LANES)) as (first, _):
            others = load_vector(builder, values, first, _DOUBLE, _LANES)
            places = builder.add(broadcast(builder, first, _LANES), constant(_I64, range(_LANES)))
            lower, tied = (builder.fcmp_ordered(test, others, own) for test in ("<", "=="))
            lower = builder.and_(lower, builder.icmp_signed("<", places, end))
            tied = builder.and_(tied, builder.icmp_signed("<", places, own_place))
            found = builder.zext(builder.or_(lower, tied), places.type)
            builder.store(builder.add(builder.load(before), found), before)
        return call(builder, f"llvm.vector.reduce.add.v{_LANES}i64", _I64, builder.load(before))

    return types.int64(values, types.int64, types.int64), emit
