"""CPU kernels for multi-layer perceptrons."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.special import logsumexp

from gpugnok.arrays import BLOCK_ROWS, Array, DType, ceil_div
from gpugnok.config import current_config
from gpugnok.fallback.common.accumulators import add_exact
from gpugnok.fallback.mlp import descent, layers
from gpugnok.fallback.mlp.batching import gather, held_rows
from gpugnok.fallback.mlp.layers import GRADIENT, TILE_ROWS, Tile, make_tile
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel, cpu_rounds
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.pool import share_out
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.fixedpoint import EXACT_DIGITS, OVERFLOW_OFFSET
from gpugnok.ops.mlp.batching import Window
from gpugnok.ops.mlp.network import HEADER_CELLS, MOST_SLICES, Epoch, Forward, MeanLoss

# Rows × parameters that take about 0.4 ms, which outweighs waking a thread.
_THREAD_WORK = 5_000_000
# Turning a slice's sums into integers costs as much as about ten of its rows.
_LEAST_SLICE_ROWS = 2 * TILE_ROWS
# Parameters whose update takes about as long.
_THREAD_PARAMETERS = 100_000


class _Trainer:
    def __init__(self, op: Epoch, chunk: Chunk) -> None:
        self._op, self._accumulators, network, dtype = op, chunk.accumulators, op.network, op.dtype
        share = op.batches.largest_share
        slices = ceil_div(share, max(_THREAD_WORK // network.size, _LEAST_SLICE_ROWS))
        terms = op.loss.classes, op.loss.terms.astype(dtype), op.batch_weight, op.factor, op.limit
        self._terms = descent.StepTerms(*terms, min(slices, MOST_SLICES))

        work = chunk.count * network.size // op.batches.steps
        most = min(work // _THREAD_WORK, self._terms.slices * (len(op.batches.cuts) - 1))
        self._threads = max(min(current_config().thread_count, most), 1)
        self._thread_sums = np.zeros((self._threads, op.round_cells), np.uint64)
        self.integers = self._thread_sums[0]
        self._scratches = []
        for integers in self._thread_sums:
            tile = make_tile(network, dtype)
            gradient = aligned_zeros((tile.plan[-1, GRADIENT] + 2,), dtype)
            picks, weights = np.zeros(TILE_ROWS, np.int64), np.zeros(TILE_ROWS, dtype)
            self._scratches.append((tile, descent.StepScratch(picks, weights, gradient, integers)))

        # The parameters, their two moments, and the gradient.
        self._state = np.empty((4, network.size), dtype)
        self._state[:3] = self._body(chunk.given[0])
        self._parameters, self._decays = self._state[0], np.zeros(network.size, dtype)
        for layer in network.layers(self._decays):
            layer[:-1] = op.alpha / op.batch_weight
        _, first, second, epsilon = op.adam
        self._rates = np.array([0, first, 1 - first, second, 1 - second, epsilon], dtype)
        self._unit = 1 / op.factor

    def add_gradient(self, step: int, page: descent.Page) -> None:
        count, shared = len(page.shares) * self._terms.slices, (page, self._terms, self._parameters)
        if self._threads == 1:
            descent.add_gradient(step, 0, count, *shared, *self._scratches[0])
            return
        scratches = self._scratches.copy()

        def work(slices: Iterator[int]) -> None:
            scratch = scratches.pop()
            for number in slices:
                descent.add_gradient(step, number, number + 1, *shared, *scratch)

        share_out(range(count), work, self._threads)
        self._in_ranges(partial(descent.merge_threads, self._thread_sums), len(self.integers))

    def descend(self, step: int) -> None:
        self._rates[0] = self._op.adam.rate(self._op.steps_done + step)
        self._in_ranges(self._adam, len(self._parameters))
        descent.close_step(self.integers, self._unit, self._accumulators)

    def finish(self) -> None:
        self._body(self._accumulators)[:] = self._state[:3]

    def _adam(self, first: int, stop: int) -> None:
        descent.adam(first, stop, self.integers, self._unit, self._state, self._decays, self._rates)

    def _in_ranges(self, run: Callable[[int, int], None], count: int) -> None:
        parts = min(self._threads, count // _THREAD_PARAMETERS)
        if parts < 2:
            run(0, count)
            return

        def work(numbers: Iterator[int]) -> None:
            for part in numbers:
                run(count * part // parts, count * (part + 1) // parts)

        share_out(range(parts), work, parts)

    def _body(self, accumulators: Array) -> Array:
        values = accumulators[HEADER_CELLS:].view(self._op.dtype)
        return values[: 3 * self._op.network.size].reshape(3, -1)


def _page(op: Epoch, chunk: Chunk, window: Window) -> descent.Page:
    """Converts or loads a window's rows, unless they can be read in place."""
    first, stop = chunk.first_row, chunk.first_row + chunk.count
    if chunk.in_place:
        arrays = [chunk.values, chunk.targets, chunk.weights]
    else:
        assert chunk.read_targets is not None
        rows, sizes = len(window.blocks) * BLOCK_ROWS, op.network.sizes
        shapes = (rows, sizes[0]), (rows, 1 if op.loss.classes else sizes[-1])
        arrays = [np.empty(shape, op.dtype) for shape in (*shapes, rows * bool(chunk.weights.size))]
        readers = chunk.read, chunk.read_targets, lambda a, b: chunk.weights[a - first : b - first]
        for read, scratch in zip(readers, arrays, strict=True):
            if scratch.size:
                gather(read, window.blocks, stop, scratch)
            scratch.flags.writeable = False
    return descent.Page(window.shares, window.blocks, first if chunk.in_place else -1, *arrays)


@cpu_rounds.register
def _(op: Epoch, chunk: Chunk) -> Iterator[Array]:
    trainer = _Trainer(op, chunk)
    for window in op.batches.windows(chunk.first_row, chunk.count):
        page = _page(op, chunk, window)
        for step in window.steps:
            trainer.add_gradient(step, page)
            yield trainer.integers
            trainer.descend(step)
        del page  # or two windows would be held while the next is read
    trainer.finish()


@cpu_kernel.register
def _(op: Forward, width: int, dtype: DType) -> CpuKernel:
    tile = make_tile(op.network, dtype)

    def run(chunk: Chunk) -> int:
        values, scores = chunk.values, chunk.row_buffers[op.output].reshape(chunk.count, -1)
        if op.needed and op.needed.held:
            rows = np.flatnonzero(held_rows(chunk.first_row, chunk.count, *op.needed))
            values, found = values[rows], np.empty((len(rows), scores.shape[1]), dtype)
            values.flags.writeable = False  # as all rows are; Numba would compile it twice
            _forward(values, op.parameters, tile, found)
            scores[rows] = found
        else:
            _forward(values, op.parameters, tile, found := scores)
        chunk.accumulators[OVERFLOW_OFFSET] += not (
            np.isfinite(values).all() and np.isfinite(found).all()
        )
        return 1

    return run


@compiled
def _forward(values: Array, parameters: Array, tile: Tile, scores: Array) -> None:
    (n, width), lines = values.shape, layers.lines_of(tile, len(tile.plan) - 1)
    for top in range(0, n, TILE_ROWS):
        count = min(TILE_ROWS, n - top)
        for i in range(count):
            layers.put_row(tile, i, simd.advance(simd.pointer_to(values), (top + i) * width), width)
        layers.forward(tile, simd.pointer_to(parameters), count)
        for i in range(count):
            for j in range(scores.shape[1]):
                scores[top + i, j] = lines[j * TILE_ROWS + i]


@cpu_kernel.register
def _(op: MeanLoss, width: int, dtype: DType) -> CpuKernel:
    terms, holdout = op.loss.terms.astype(dtype), op.holdout

    def run(chunk: Chunk) -> int:
        weights = chunk.weights if chunk.weights.size else np.ones(chunk.count, dtype)
        if holdout.held:
            weights = weights * held_rows(chunk.first_row, chunk.count, *holdout)
        rows = np.flatnonzero(weights)
        scores = chunk.row_buffers[op.scores].reshape(chunk.count, -1)[rows].astype(np.float64)
        targets, weights = chunk.targets[rows], weights[rows]
        if op.loss.classes:
            labels = targets[:, 0].astype(np.intp)
            scores = np.pad(scores, ((0, 0), (op.loss.classes - scores.shape[1], 0)))
            losses = logsumexp(scores, axis=1) - scores[np.arange(len(rows)), labels]
            weights = weights * terms[labels]
        else:
            shift, factors = terms.reshape(2, -1)
            losses = np.square(scores - (targets - shift) * factors).sum(axis=1) / 2
        for offset, values in ((1, losses * weights), (1 + EXACT_DIGITS, weights)):
            sums = np.bincount(rows // BLOCK_ROWS, values).astype(np.float64)
            _add_each(chunk.accumulators, offset, sums)
        return 0

    return run


@compiled
def _add_each(accumulators: Array, offset: int, values: Array) -> None:
    for value in values:
        add_exact(simd.pointer_to(accumulators), offset, value)
