"""The CPU kernel of a boosting round's pass. It takes a block in several short vector loops, in
float64 whatever the rows' type, so that it is compiled once."""

import struct
import threading
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numba import types
from numpy import float64, int64, uint64

from gpugnok.arrays import BLOCK_ROWS, Array, DType, round_up
from gpugnok.config import current_config
from gpugnok.draws import upper_hashes
from gpugnok.fallback.common.accumulators import add_exact
from gpugnok.fallback.common.exponentials import exp, log1p
from gpugnok.fallback.common.hashing import mix
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, Whole, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.fallback.runtime.simd import (
    add,
    advance,
    bits_of,
    fma,
    lanes,
    load,
    prefetch,
    splat,
    store,
    total,
    typed_intrinsic,
)
from gpugnok.fallback.runtime.structs import (
    Bytes,
    Doubles,
    Indices,
    Words,
    address_of,
    as_bytes,
    as_doubles,
    as_floats,
    as_indices,
    as_unsigned,
    as_words,
    clear_words,
)
from gpugnok.fallback.runtime.team import PLAN, StepState, team_of
from gpugnok.fallback.tree.routing import sweep_block
from gpugnok.fallback.tree.state import GOES_RIGHT, GROUP, LEFT_CHILD, sharing_threads
from gpugnok.fixedpoint import EXACT_DIGITS
from gpugnok.ops.tree.gradients import (
    EXACT_SUMS,
    FIRST_MAGNITUDE,
    MAGNITUDE_OF_ONE,
    MAGNITUDES,
    PROBABILITY_BITS,
    SQUARED_GRADIENTS,
    WEIGHT,
    ComputeGradients,
    LossKind,
    MarkValidationRows,
    TreeObjective,
)
from gpugnok.ops.tree.growth import GRADIENT, HESSIAN_BITS, SPLIT_WORDS

_CLASSES, _SQUARED, _QUANTILE, _HUBER, _POISSON, _TWEEDIE, _LOGISTIC, _SOFTMAX = map(int, LossKind)
# Adding this to a number below 2^51 leaves its nearest integer in the low bits.
_ROUNDER = 1.5 * 2.0**52
_NODE_WORDS = SPLIT_WORDS + GRADIENT + 1
# A thread's scratch is its accumulators, and then these lines of a value for each row of a block.
_ACCUMULATOR_WORDS = round_up(FIRST_MAGNITUDE + MAGNITUDES + 1, 8)
_TARGETS, _WEIGHTS, _HELD, _SUMS, _LOSSES, _GRADIENTS, _HESSIANS, _NORMALISERS, _SPARE = range(9)
_LINE_WORDS = BLOCK_ROWS + 8
# A power of two, of tallies of all the magnitudes that fit in one line.
_TALLIES = 4
_SCRATCH_WORDS = _ACCUMULATOR_WORDS + (_SPARE + 1) * _LINE_WORDS


class _Pass(StepState):
    """Addresses are 0 where there is no such array. Those typed `int` are of the rows' type."""

    first_row: int
    n_rows: int
    is_double: int
    targets: int
    weights: int
    sums: int
    pairs: int
    scratch: Words
    kind: int
    n_outputs: int
    base: Doubles
    class_weights: int
    held_threshold: int
    has_offsets: int
    n_groups: int
    tiles: int
    extents: Words
    nodes: Words
    values: int
    held_key: int
    unit: float
    quantile: float
    parameter: float
    gradient_scale: float
    hessian_scale: float
    max_gradient: float
    max_hessian: float


_as_pass, _FIELDS = _Pass.caster(), struct.Struct("20q Q 7d")
_own = threading.local()
#: An objective's base and class weights in float64, and their addresses, for all its rounds.
_constants: WeakKeyDictionary[TreeObjective, tuple[list[Array], list[int]]] = WeakKeyDictionary()


class _Workspace:
    """The state of one calling thread's passes, and the scratch of each thread in its team."""

    def __init__(self, threads: int) -> None:
        scratch = aligned_zeros((threads, _SCRATCH_WORDS), np.uint64)
        state = np.zeros(_FIELDS.size // 8, np.int64)
        self.accumulators, self.state = scratch[:, : FIRST_MAGNITUDE + MAGNITUDES], state.data
        self.scratch_address, self.state_address = address_of(scratch), address_of(state)


@cpu_kernel.register
def _(op: ComputeGradients, width: int, dtype: DType) -> CpuKernel:
    objective, update = op.objective, op.update
    if objective not in _constants:
        arrays = [np.array(own, float64) for own in (objective.base, objective.class_weights)]
        _constants.setdefault(objective, (arrays, [*map(_address, arrays)]))
    base, class_weights = _constants[objective][1]
    n_groups = update.layout.n_groups if update else 0
    step = gradient_step(loss_group(objective.kind))
    trees = (*update.trees, update.values) if update else (None,) * 3

    def run(chunk: Chunk) -> int:
        threads = sharing_threads(current_config().thread_count, chunk.count * (n_groups or 8))
        own: _Workspace | None = getattr(_own, "workspace", None)
        if own is None or len(own.accumulators) != threads:
            own = _own.workspace = _Workspace(threads)
        accumulators, find = own.accumulators, chunk.row_buffers.get
        accumulators.fill(0)
        rows = chunk.targets, chunk.weights, find(objective.sums), find(objective.pairs)
        _FIELDS.pack_into(
            own.state,
            0,
            *(0, chunk.first_row, chunk.count, dtype.itemsize == 8, *map(_address, rows)),
            *(own.scratch_address, objective.kind, len(objective.base), base, class_weights),
            *(objective.held_threshold, objective.has_offsets, n_groups),
            *map(_address, (find(update.layout.tiles) if update else None, *trees)),
            *(objective.held_key, objective.unit, objective.quantile, objective.parameter),
            *(op.quantization or (0.0,) * 4),
        )
        team_of(threads).run(step, own.state_address)
        for thread in range(threads):
            chunk.accumulators += accumulators[thread]
        return int(update is not None)

    return Whole(run)


@cpu_kernel.register
def _(op: MarkValidationRows, width: int, dtype: DType) -> CpuKernel:
    key, threshold = op.objective.held_key, op.objective.held_threshold

    def run(chunk: Chunk) -> int:
        targets, weights = (chunk.row_buffers[row_buffer] for row_buffer in op.writes)
        targets[:], weights[:] = chunk.targets[:, 0], chunk.weights if chunk.weights.size else 1
        if threshold:
            weights *= upper_hashes(key, chunk.first_row, chunk.count) < threshold
        return 0

    return run


def _address(array: Array | None) -> int:
    return 0 if array is None or not array.size else address_of(array)


@typed_intrinsic
def _line(_: Any, scratch: Any, number: Any) -> Any:
    """An intrinsic, as Numba would compile a function anew for each constant number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = values[1].type
        at = builder.add(builder.mul(values[1], word(_LINE_WORDS)), word(_ACCUMULATOR_WORDS))
        line = builder.gep(values[0], [at])
        return builder.bitcast(line, context.get_value_type(signature.return_type))

    return types.CPointer(types.float64)(scratch, types.int64), emit


@inner
def _read(job: _Pass, source: int, first: int, pitch: int, count: int, out: Doubles) -> None:
    """Values of the rows' type that are `pitch` apart, with zeros to fill the block."""
    if job.is_double:
        for i in range(count):
            out[i] = as_doubles(source)[first + i * pitch]
    else:
        for i in range(count):
            out[i] = as_floats(source)[first + i * pitch]
    clear_words(advance(out, count), BLOCK_ROWS - count)


@inner
def _dot(a: Doubles, b: Doubles, count: int) -> float:
    """Over whole runs of four vectors. Both must be zero or finite past the count."""
    first = second = third = fourth = splat(0.0, load(a, 0))
    step = lanes(a)
    for i in range(0, count, 4 * step):
        first = fma(load(a, i), load(b, i), first)
        second = fma(load(a, i + step), load(b, i + step), second)
        third = fma(load(a, i + 2 * step), load(b, i + 2 * step), third)
        fourth = fma(load(a, i + 3 * step), load(b, i + 3 * step), fourth)
    return total(add(add(first, second), add(third, fourth)))


@inner
def _exponentiate(values: Doubles, count: int) -> None:
    for i in range(0, count, lanes(values)):
        store(values, i, exp(load(values, i)))


@inner
def _log_of_one_more(values: Doubles, out: Doubles, count: int) -> None:
    for i in range(0, count, lanes(values)):
        store(out, i, log1p(load(values, i)))


@inner
def _nearest(value: float) -> int64:
    """Rounds as rint does, in instructions that vectorise."""
    return int64(bits_of(value + _ROUNDER)) - int64(bits_of(_ROUNDER))


def loss_group(kind: int) -> int:
    """The regression losses share a step, which is `SQUARED`'s."""
    return int(kind) if kind in (_CLASSES, _LOGISTIC, _SOFTMAX) else _SQUARED


@cache
def gradient_step(group: int) -> Any:
    """Each group of losses has its own, so that a fit does not wait for the others to compile."""
    by_class, logistic, softmax = (group == kind for kind in (_CLASSES, _LOGISTIC, _SOFTMAX))

    def step(state: int, task: int, thread: int) -> int:
        """A task is a block. It has no function of its own, which Numba would optimise twice."""
        job, top = _as_pass(state), task * BLOCK_ROWS
        if task == PLAN:
            job.cycles = 15 * job.n_rows * job.n_outputs
            return -(-job.n_rows // BLOCK_ROWS)
        scratch, count = (
            advance(job.scratch, thread * _SCRATCH_WORDS),
            min(BLOCK_ROWS, job.n_rows - top),
        )
        y, weights, held = _line(scratch, _TARGETS), _line(scratch, _WEIGHTS), _line(scratch, _HELD)
        losses, spare, outputs = _line(scratch, _LOSSES), _line(scratch, _SPARE), job.n_outputs
        gradients, hessians = _line(scratch, _GRADIENTS), _line(scratch, _HESSIANS)
        for line in range(_SPARE + 1 if count < BLOCK_ROWS else 0):
            clear_words(_line(scratch, line), BLOCK_ROWS)
        _weigh(job, top, count, y, weights, held)
        if by_class:
            pairs, scale, most = (
                advance(as_words(job.pairs), top),
                job.hessian_scale,
                job.max_hessian,
            )
            for i in range(count):
                weight = _nearest(min(max(weights[i] * scale, 1.0), most))
                pairs[i] = (_nearest(y[i]) << HESSIAN_BITS | weight) & -int64(weights[i] > 0)
            return 0

        for output in range(outputs if job.tiles else 0):
            _add_tree(job, output, top, count, as_bytes(spare), as_indices(losses))
        if softmax:
            _normalise(job, scratch, top, count)
        squares = curvature = 0.0
        n_weighted = count if job.weights | job.class_weights | job.held_threshold else 0
        for output in range(outputs):
            sums = _line(scratch, _SUMS)
            _read(job, job.sums, top * outputs + output, outputs, count, sums)
            if job.has_offsets:
                _read(job, job.targets, 2 * top + 1, int64(2), count, spare)
                for i in range(count):
                    sums[i] += spare[i]
            if logistic:
                _differentiate_logistic(job, scratch, count)
            elif softmax:
                _differentiate_softmax(job, scratch, output, count)
            else:
                _differentiate(job, scratch, output, count)
                if job.kind != _QUANTILE:
                    _count_magnitudes(scratch, count)
            if job.pairs:
                _quantize(job, scratch, advance(as_words(job.pairs), top * outputs + output), count)
            for i in range(n_weighted):  # a row of no weight may hold anything
                gradients[i] = gradients[i] * weights[i] if weights[i] > 0 else 0.0
                hessians[i] = hessians[i] if weights[i] > 0 else 0.0
            squares += _dot(gradients, gradients, count)
            curvature += _dot(hessians, weights, count)

        for i in range(n_weighted):
            losses[i], spare[i] = losses[i] if weights[i] + held[i] > 0 else 0.0, 1.0
        for which in range(EXACT_SUMS):
            if which >= SQUARED_GRADIENTS:
                value = squares if which == SQUARED_GRADIENTS else curvature
            elif which == WEIGHT and not n_weighted:
                value = float64(count)
            elif which < 2 or job.held_threshold:
                value = _dot(spare if which & 1 else losses, held if which & 2 else weights, count)
            else:
                continue
            add_exact(as_unsigned(scratch), 1 + which * EXACT_DIGITS, value)
        return 0

    step.__qualname__ = f"gradient_step_{group}"
    return compiled(step)


@inner
def _weigh(job: _Pass, top: int, count: int, y: Doubles, weights: Doubles, held: Doubles) -> None:
    """Read a block's targets, and its rows' weights for training and for validation."""
    _read(job, job.targets, top << job.has_offsets, 1 + job.has_offsets, count, y)
    if job.weights:
        _read(job, job.weights, top, int64(1), count, weights)
    for i in range(0 if job.weights else count):
        weights[i] = 1.0
    for i in range(count if job.class_weights else 0):
        weights[i] *= as_doubles(job.class_weights)[int64(y[i])]
    key, first, threshold = uint64(job.held_key), job.first_row + top, job.held_threshold
    clear_words(held, count)
    for i in range(count if threshold else 0):
        is_held = int64(mix(key, uint64(first + i)) >> uint64(32)) < threshold
        held[i], weights[i] = weights[i] * is_held, weights[i] * (not is_held)


@inner
def _add_tree(job: _Pass, output: int, top: int, count: int, near: Bytes, places: Indices) -> None:
    """The first nodes each move the block's rows with vector instructions, while a row's place fits
    a byte. From there on the rows take each step together, so none waits for its own loads."""
    first, n_nodes, depth = (
        job.extents[3 * output],
        job.extents[3 * output + 1],
        job.extents[3 * output + 2],
    )
    nodes, tile = advance(job.nodes, first * _NODE_WORDS), as_bytes(job.tiles + top * job.n_groups)
    clear_words(near, BLOCK_ROWS // 8)
    number, level_end, fetched = 0, int64(1), 0
    last_child = int64(0)
    while count == BLOCK_ROWS and number < n_nodes:
        node = advance(nodes, number * _NODE_WORDS)
        child, group = int64(as_indices(node)[LEFT_CHILD]), as_indices(node)[GROUP]
        if child >= 255:
            break
        if child:
            mask, last_child = as_bytes(advance(node, GOES_RIGHT)), child + 1
            column, bit = advance(tile, group * BLOCK_ROWS), 1 << (group & 63)
            sweep_block(near, column, mask, number, child)
            for at in range(0, 0 if fetched & bit else BLOCK_ROWS, 64):
                prefetch(column, job.n_groups * BLOCK_ROWS + at)  # for the next block
            fetched |= bit
        number += 1
        if number == level_end:
            depth, level_end = depth - 1, last_child + 1
    for i in range(count):
        places[i] = near[i]
    for _ in range(depth):
        for i in range(count):
            split = as_indices(advance(nodes, int64(places[i]) * _NODE_WORDS))
            found = tile[split[GROUP] * count + i]
            right = split[2 * GOES_RIGHT + (found >> 5)] >> (found & 31) & 1
            places[i] = split[LEFT_CHILD] + right + places[i] * (split[LEFT_CHILD] == 0)
    at, outputs = top * job.n_outputs + output, job.n_outputs
    if job.is_double:
        wide_sums, wide = advance(as_doubles(job.sums), at), advance(as_doubles(job.values), first)
        for i in range(count):
            wide_sums[i * outputs] += wide[places[i]]
    else:
        sums, values = advance(as_floats(job.sums), at), advance(as_floats(job.values), first)
        for i in range(count):
            sums[i * outputs] += values[places[i]]


@inner
def _normalise(job: _Pass, scratch: Words, top: int, count: int) -> None:
    """The logarithm of each row's softmax denominator."""
    sums, best, rest = _line(scratch, _SUMS), _line(scratch, _NORMALISERS), _line(scratch, _SPARE)
    outputs = job.n_outputs
    for i in range(count):
        best[i], rest[i] = -np.inf, -1.0
    for turn in range(2 * outputs):
        output, origin = turn % outputs, job.base[turn % outputs]
        _read(job, job.sums, top * outputs + output, outputs, count, sums)
        if turn < outputs:
            for i in range(count):
                best[i] = max(best[i], origin + sums[i])
            continue
        for i in range(count):
            sums[i] += origin - best[i]
        _exponentiate(sums, count)
        for i in range(count):
            rest[i] += sums[i]
    _log_of_one_more(rest, rest, count)
    for i in range(count):
        best[i] += rest[i]


@inner
def _differentiate_logistic(job: _Pass, scratch: Words, count: int) -> None:
    y, sums, losses = _line(scratch, _TARGETS), _line(scratch, _SUMS), _line(scratch, _LOSSES)
    gradients, hessians = _line(scratch, _GRADIENTS), _line(scratch, _HESSIANS)
    spare, origin = _line(scratch, _SPARE), job.base[0]
    for i in range(count):
        sums[i] = (origin + sums[i]) * (2 * y[i] - 1)  # the margin
        spare[i] = -abs(sums[i])
    _exponentiate(spare, count)
    _log_of_one_more(spare, losses, count)
    for i in range(count):
        more = 1 / (1.0 + spare[i])
        less = spare[i] * more
        losses[i] += max(-sums[i], 0.0)
        gradients[i], hessians[i] = (
            (2 * y[i] - 1) * (less if sums[i] > 0 else more),
            less * more,
        )
    _round_hessians(hessians, count)


@inner
def _differentiate_softmax(job: _Pass, scratch: Words, output: int, count: int) -> None:
    y, sums, losses = _line(scratch, _TARGETS), _line(scratch, _SUMS), _line(scratch, _LOSSES)
    gradients, hessians = _line(scratch, _GRADIENTS), _line(scratch, _HESSIANS)
    spare, normalisers = _line(scratch, _SPARE), _line(scratch, _NORMALISERS)
    origin = job.base[output]
    for i in range(count):
        spare[i] = min(origin + sums[i] - normalisers[i], 0.0)
        losses[i] = -spare[i] if y[i] == output else losses[i]
    _exponentiate(spare, count)
    for i in range(count):
        gradients[i], hessians[i] = (y[i] == output) - spare[i], spare[i] * (1 - spare[i])
    _round_hessians(hessians, count)


@inner
def _round_hessians(hessians: Doubles, count: int) -> None:
    for i in range(count):
        hessians[i] = (
            max(np.rint(hessians[i] * 2.0**PROBABILITY_BITS), 1.0) * 2.0**-PROBABILITY_BITS
        )


@inner
def _differentiate(job: _Pass, scratch: Words, output: int, count: int) -> None:
    """Each row's regression loss, negative gradient and hessian, for a weight of one."""
    y, sums, losses = _line(scratch, _TARGETS), _line(scratch, _SUMS), _line(scratch, _LOSSES)
    gradients, hessians = _line(scratch, _GRADIENTS), _line(scratch, _HESSIANS)
    spare = _line(scratch, _SPARE)
    kind, origin, unit, quantile = job.kind, job.base[output], job.unit, job.quantile
    if kind == _POISSON:
        for i in range(count):
            mean = np.exp(origin + sums[i])
            losses[i], spare[i] = mean - y[i] * (origin + sums[i]), max(mean, y[i]) * unit
            gradients[i], hessians[i] = (y[i] - mean) * unit, mean * unit
    elif kind == _TWEEDIE:
        rising, falling = 2 - job.parameter, job.parameter - 1
        for i in range(count):
            score = origin + sums[i]
            seen = y[i] * np.exp(-falling * score)
            expected = np.exp(rising * score) if rising else 1.0
            losses[i] = seen / falling + (expected / rising if rising else score)
            gradients[i], spare[i] = (seen - expected) * unit, max(seen, expected) * unit
            hessians[i] = (falling * seen + rising * expected) * unit
    elif kind == _QUANTILE:
        for i in range(count):
            residual = (y[i] - origin - sums[i]) * unit
            gradients[i] = (quantile - (residual < 0)) * (residual != 0)
            losses[i], hessians[i] = residual * gradients[i], 1.0
    else:
        delta = job.parameter if kind == _HUBER else np.inf
        for i in range(count):
            residual = (y[i] - origin - sums[i]) * unit
            gradients[i] = spare[i] = slope = min(max(residual, -delta), delta)
            losses[i], hessians[i] = slope * (residual - slope / 2), 1.0


@inner
def _count_magnitudes(scratch: Words, count: int) -> None:
    """Of the sizes in the spare line. Those that do not count go to a word past the last.

    Neighbouring rows add to different tallies, in the sums' line, so that none waits for the last.
    """
    sizes, weights = _line(scratch, _SPARE), _line(scratch, _WEIGHTS)
    places, counts = as_words(_line(scratch, _NORMALISERS)), advance(scratch, FIRST_MAGNITUDE)
    for i in range(count):
        magnitude = (int64(bits_of(sizes[i])) >> 52 & 0x7FF) - 1023 + MAGNITUDE_OF_ONE
        counted = (weights[i] > 0) & (sizes[i] != 0)
        place: Any = min(max(magnitude, 0), MAGNITUDES - 1) if counted else MAGNITUDES
        places[i] = place + (i & _TALLIES - 1) * (MAGNITUDES + 1)
    tallies = as_words(_line(scratch, _SUMS))
    clear_words(tallies, _TALLIES * (MAGNITUDES + 1))
    for i in range(count):
        tallies[places[i]] += 1
    for tally in range(_TALLIES):
        for at in range(MAGNITUDES):
            counts[at] += tallies[tally * (MAGNITUDES + 1) + at]


@inner
def _quantize(job: _Pass, scratch: Words, out: Words, count: int) -> None:
    gradients, hessians = _line(scratch, _GRADIENTS), _line(scratch, _HESSIANS)
    weights, outputs = _line(scratch, _WEIGHTS), job.n_outputs
    pairs = out if outputs == 1 else as_words(_line(scratch, _SPARE))
    gradient_scale, hessian_scale = job.gradient_scale, job.hessian_scale
    most, most_hessian, ratio = job.max_gradient, job.max_hessian, gradient_scale / hessian_scale
    # Against the rounded weight, a leaf's value stays a true mean of its rows'.
    is_mean = job.kind < _POISSON
    for i in range(count):
        hessian = np.rint(min(max(weights[i] * hessians[i] * hessian_scale, 1.0), most_hessian))
        gradient = gradients[i] * (hessian * ratio if is_mean else weights[i] * gradient_scale)
        pair = _nearest(min(max(gradient, -most), most)) << HESSIAN_BITS | _nearest(hessian)
        pairs[i] = pair & -int64(weights[i] > 0)
    for i in range(count if outputs > 1 else 0):
        out[i * outputs] = pairs[i]
