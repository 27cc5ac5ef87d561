"""CPU kernels for the leaves whose values do not follow from their sums."""

import numpy as np
from numpy import int64, uint64

from gpugnok.arrays import Array, DType
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.simd import advance, pointer_to
from gpugnok.fallback.tree.row_lists import times_drawn
from gpugnok.fallback.tree.state import GOES_RIGHT, GROUP, HESSIAN_MASK, LEFT_CHILD
from gpugnok.ops.tree.leaves import (
    DIGITS,
    DRAW_BITS,
    EXCESS_BITS,
    LEAVES,
    LIMB_BITS,
    LIMBS,
    AssignLeaves,
    ClippedGradients,
    HuberGradients,
    ResidualDigits,
)

_DRAW_MASK = (1 << DRAW_BITS) - 1
_TILE_ROWS = 256


@cpu_kernel.register
def _(op: AssignLeaves, width: int, dtype: DType) -> CpuKernel:
    nodes = op.nodes.copy().view(np.uint32).reshape(len(op.nodes), -1)
    draw = int(uint64(op.row_key).view(int64)), op.draw_thresholds.astype(int64)

    def run(chunk: Chunk) -> int:
        bins, pairs = (chunk.row_buffers[row_buffer] for row_buffer in op.reads)
        _assign(bins, pairs, nodes, chunk.first_row, *draw, chunk.row_buffers[LEAVES])
        return 1

    return run


@compiled
def _assign(
    bins: Array, pairs: Array, nodes: Array, first_row: int, key: int, thresholds: Array, out: Array
) -> None:
    """A tile's rows take each step together, so none waits for its own loads."""
    places = pointer_to(out)
    for top in range(0, len(out), _TILE_ROWS):
        stop, moved = min(top + _TILE_ROWS, len(out)), 1
        for row in range(top, stop):
            places[row] = 0
        while moved:
            moved = 0
            for row in range(top, stop):
                split = advance(pointer_to(nodes), places[row] * nodes.shape[1])
                found, child = bins[row, split[GROUP]], split[LEFT_CHILD]
                right = split[2 * GOES_RIGHT + (found >> 5)] >> (found & 31) & 1
                places[row] = child + right + places[row] * (child == 0)
                moved |= child
        for row in range(top, stop):
            times = times_drawn(key, first_row + row, pointer_to(thresholds), len(thresholds))
            places[row] = places[row] << DRAW_BITS | times * (pairs[row, 0] != 0)


@cpu_kernel.register
def _(op: ResidualDigits, width: int, dtype: DType) -> CpuKernel:
    own = float(op.objective.base[0]), op.objective.unit, op.leaves, op.prefixes, op.shift

    def run(chunk: Chunk) -> int:
        inputs = (chunk.row_buffers[row_buffer] for row_buffer in op.reads)
        _digits(chunk.targets, *inputs, *own, chunk.accumulators)
        return 0

    return run


@compiled
def _digits(
    targets: Array, sums: Array, pairs: Array, places: Array, origin: float, unit: float,
    leaves: Array, prefixes: Array, shift: int, accumulators: Array,
) -> None:  # fmt: skip
    for i in range(len(places)):
        score = np.float64(sums[i, 0]) + (targets[i, 1] if targets.shape[1] > 1 else 0.0)
        residual = np.float32((targets[i, 0] - origin - score) * unit)
        bits = int64(np.float32(residual).view(np.uint32))
        key = bits ^ (0xFFFFFFFF if bits >> 31 else 0x80000000)
        leaf = leaves[places[i] >> DRAW_BITS]
        if key >> shift + 8 == prefixes[leaf]:
            weight = (pairs[i, 0] & HESSIAN_MASK) * (places[i] & _DRAW_MASK)
            accumulators[leaf * DIGITS + (key >> shift & 255)] += uint64(weight)


@cpu_kernel.register
def _(op: HuberGradients, width: int, dtype: DType) -> CpuKernel:
    objective, units = op.objective, op.quantization
    loss = float(objective.base[0]), objective.unit, objective.parameter
    scales = units.gradient_scale / units.hessian_scale, units.max_gradient

    def run(chunk: Chunk) -> int:
        inputs = (chunk.row_buffers[row_buffer] for row_buffer in op.reads)
        _huber(chunk.targets, *inputs, *loss, *scales, op.leaves, op.centres, chunk.accumulators)
        return 0

    return run


@compiled
def _huber(
    targets: Array, sums: Array, pairs: Array, places: Array, origin: float, unit: float,
    delta: float, ratio: float, most: float, leaves: Array, centres: Array, accumulators: Array,
) -> None:  # fmt: skip
    for i in range(len(places)):
        times = int64(places[i] & _DRAW_MASK)
        if times:
            score = np.float64(sums[i, 0]) + (targets[i, 1] if targets.shape[1] > 1 else 0.0)
            leaf = leaves[places[i] >> DRAW_BITS]
            slope = min(max((targets[i, 0] - origin - score) * unit - centres[leaf], -delta), delta)
            gradient = slope * ((pairs[i, 0] & HESSIAN_MASK) * ratio)
            accumulators[leaf] += uint64(times * int64(np.rint(min(max(gradient, -most), most))))


@cpu_kernel.register
def _(op: ClippedGradients, width: int, dtype: DType) -> CpuKernel:
    objective, units = op.objective, op.quantization

    def run(chunk: Chunk) -> int:
        sums, pairs, places = (chunk.row_buffers[row_buffer].ravel() for row_buffer in op.reads)
        drawn = np.flatnonzero(places & _DRAW_MASK)
        targets = chunk.targets[drawn].astype(np.float64)
        scores = sums[drawn] + targets[:, 1] if objective.has_offsets else sums[drawn]
        residuals = (targets[:, 0] - objective.base[0] - scores) * objective.unit
        factors = (pairs[drawn] & HESSIAN_MASK) * (units.gradient_scale / units.hessian_scale)
        gradients = residuals * factors
        clipped = np.abs(gradients) > units.max_gradient
        excess = (gradients - np.copysign(units.max_gradient, gradients))[clipped]
        limbs = np.clip((np.frexp(excess)[1] - 1 - EXCESS_BITS) // LIMB_BITS, 0, LIMBS - 1)
        most, places = 2.0 ** (EXCESS_BITS + LIMB_BITS), places[drawn[clipped]]
        amounts = np.rint(np.ldexp(excess, -LIMB_BITS * limbs).clip(-most, most)).astype(int64)
        cells = op.leaves[places >> DRAW_BITS] * LIMBS + limbs
        np.add.at(chunk.accumulators.view(int64), cells, amounts * (places & _DRAW_MASK))
        return 0

    return run
