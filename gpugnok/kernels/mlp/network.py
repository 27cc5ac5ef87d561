"""Launchers for multi-layer perceptrons: fused kernels where the network fits, else cuBLAS.

A step takes microseconds, so its launches are checked and bound once a window.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from gpugnok.arrays import DType, ceil_div, round_up
from gpugnok.fixedpoint import EXACT_DIGITS
from gpugnok.kernels.mlp.wide_layers import Call, WideLayers, most_rows, plain_kernel
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import MAX_SHARED_BYTES, WARP, Kernel, specialise
from gpugnok.kernels.runtime.launching import (
    DevicePass,
    DeviceRows,
    launch,
    launch_rounds,
    upcoming,
)
from gpugnok.kernels.runtime.stream import Argument
from gpugnok.ops.mlp.network import HEADER_CELLS, MOST_SLICES, Epoch, Forward, MeanLoss, Network

_THREADS = 256
#: What a thread may spend on its sums, if two blocks are to share a processor's registers.
_PAIRED_SUM_REGISTERS = 32
#: Below this many rows, small tiles are quicker: they spread a step over more processors.
_LARGE_SHARE = 2048


@cache
def fused_kernel(name: str, network: Network, dtype: DType, many_rows: bool) -> Kernel | None:
    """The sizes mirror `Layer` in mlp_tile.cuh, whose build fails if they fall short."""
    pack = 16 // dtype.itemsize
    packs = [ceil_div(size + 1, pack) for size in network.sizes]
    layers = [(a, ceil_div(b, pack)) for a, b in zip(packs, network.sizes[1:], strict=False)]
    matrices = 16 * sum(a * pack * (b | 1) for a, b in layers)
    registers = 4 * pack * ceil_div(sum(a * b for a, b in layers), _THREADS)
    for tile in (32, 16, 8) if many_rows else (16, 8):
        shared = matrices + tile * (16 * sum(a | 1 for a in packs) + 8)
        if shared <= MAX_SHARED_BYTES:
            return specialise(
                name,
                dtype,
                threads=_THREADS,
                shared_bytes=shared,
                resident_blocks=2 if many_rows and registers <= _PAIRED_SUM_REGISTERS else 1,
                SIZES="".join(f"UNITS({size})" for size in network.sizes),
                LAST=len(layers),
                TILE=tile,
                ACTIVATION=network.activation_number,
            )
    return None


@cache
def loss_kernel(dtype: DType) -> Kernel:
    shared = 8 * (1 + 2 * EXACT_DIGITS)
    return specialise("mlp_loss", dtype, shared_bytes=shared, EXACT_DIGITS=EXACT_DIGITS)


class _Page(NamedTuple):
    """A window of an epoch, and its rows."""

    partitions: int
    #: The shares, the blocks, and the first row's number or -1.
    order: tuple[Argument, ...]
    rows: DeviceRows


class _StepTerms(NamedTuple):
    """The last arguments of the kernels that add to a step's sums."""

    classes: int
    loss: Buffer
    batch_weight: float
    factor: float
    limit: float
    sums: Buffer


#: Prepares a window's steps: gives the call that adds one step's gradient to its sums.
_Gradient = Callable[[_Page], Callable[[int], None]]


@launch_rounds.register
def _(op: Epoch, on: DevicePass) -> Iterator[Buffer]:
    stream, network, dtype = on.stream, op.network, op.dtype
    assert on.accumulators is not None
    state = on.accumulators.part(HEADER_CELLS, op.n_accumulators)
    stream.copy(state, on.given[0].part(HEADER_CELLS, op.n_accumulators))
    parameters, sums = state.view(dtype), stream.zeros(op.round_cells, np.uint64)
    loss = stream.send(op.loss.terms.astype(dtype))
    terms = _StepTerms(op.loss.classes, loss, op.batch_weight, op.factor, op.limit, sums)
    gradient = _fused(op, on, parameters, terms) or _wide(op, on, parameters, terms)

    kernel, (_, first, second, epsilon) = plain_kernel("mlp_adam", dtype), op.adam
    ends = np.array(network.offsets[1:], np.int64)
    adam = stream.prepare(
        kernel,
        stream.grid(kernel, network.size + 2, kernel.threads),
        *(first, 1 - first, second, 1 - second, epsilon, op.alpha / op.batch_weight),
        stream.send(np.column_stack([ends - network.sizes[1:], ends])),
        *(network.size, 1 / op.factor, sums, on.accumulators, parameters),
        varying=1,
    )
    for window in op.batches.windows(on.rows.first_row, on.rows.count):
        order = stream.send(window.shares), stream.send(window.blocks)
        rows, start = (on.page(window.blocks), -1) if on.page else (on.rows, on.rows.first_row)
        add_gradient = gradient(_Page(len(window.shares), (*order, start), rows))
        for step in window.steps:
            add_gradient(step)
            yield sums
            adam(op.adam.rate(op.steps_done + step))


def _fused(op: Epoch, on: DevicePass, parameters: Buffer, terms: _StepTerms) -> _Gradient | None:
    share = op.batches.largest_share
    kernel = fused_kernel("mlp_gradient", op.network, op.dtype, share >= _LARGE_SHARE)
    if kernel is None:
        return None
    slices = min(ceil_div(share, int(dict(kernel.shape)["TILE"])), MOST_SLICES)

    def prepare(page: _Page) -> Call:
        rows = page.rows.values, page.rows.targets, page.rows.weights
        arguments = slices, *page.order, *rows, parameters, *terms
        return on.stream.prepare(kernel, page.partitions * slices, *arguments, varying=1)

    return prepare


def _wide(op: Epoch, on: DevicePass, parameters: Buffer, terms: _StepTerms) -> _Gradient:
    stream, network, share = on.stream, op.network, op.batches.largest_share
    count = ceil_div(share, ceil_div(share, most_rows(network, op.dtype)))
    wide = WideLayers(stream, network, parameters, count)
    picks = stream.scratch(count, np.int64)
    gradient = stream.scratch(network.size, op.dtype)
    into = terms.factor, terms.limit, terms.sums
    collect = wide.prepare("mlp_collect", network.size, gradient, network.size, *into)
    forward, backward = wide.forward(), [*wide.backward(gradient), collect]
    first, kernel = wide.layers[0], plain_kernel("mlp_residuals", op.dtype)

    def prepare(page: _Page) -> Callable[[int], None]:
        rows = page.rows
        sources = *page.order, rows.values, rows.weights, network.sizes[0], first.pitch
        gather = wide.prepare(
            "mlp_gather", count * WARP, count, *sources, picks, first.buffer, varying=3
        )
        residuals = stream.prepare(
            kernel,
            ceil_div(count, kernel.threads),
            *(wide.layers[-1].buffer, picks, count, network.sizes[-1], rows.targets, rows.weights),
            *(network.size, *terms),
        )
        calls = [*forward, residuals, *backward]

        def add_gradient(step: int) -> None:
            for partition, skipped in product(range(page.partitions), range(0, share, count)):
                gather(step, partition, skipped)
                for call in calls:
                    call()

        return add_gradient

    return prepare


@launch.register
def _(op: Forward, on: DevicePass) -> int:
    stream, rows, scores = on.stream, on.rows, on.row_buffers[op.output]
    parameters = stream.send(op.parameters)
    if kernel := fused_kernel("mlp_forward", op.network, rows.dtype, True):
        blocks = stream.grid(kernel, rows.count, int(dict(kernel.shape)["TILE"]))
        stream.launch(kernel, blocks, rows.values, rows.count, parameters, scores, on.accumulators)
        return 1

    lines = min(most_rows(op.network, rows.dtype), round_up(rows.table_rows, WARP))
    wide, outputs = WideLayers(stream, op.network, parameters, lines), op.network.sizes[-1]
    forward, first, last = wide.forward(), wide.layers[0], wide.layers[-1]
    for top in range(0, rows.count, lines):
        count = min(lines, rows.count - top)
        values = rows.values.part(top * rows.width, (top + count) * rows.width)
        into = first.buffer, lines, first.pitch, on.accumulators
        wide.prepare("mlp_copy", first.buffer.size, values, count, rows.width, *into)()
        for call in forward:
            call()
        into = scores.part(top * outputs, (top + count) * outputs), count, outputs, on.accumulators
        wide.prepare("mlp_copy", count * outputs, last.buffer, count, outputs, *into)()
    return 1


@launch.register
def _(op: MeanLoss, on: DevicePass) -> int:
    stream, rows, scores = on.stream, on.rows, on.row_buffers[op.scores]
    kernel, terms = loss_kernel(rows.dtype), stream.send(op.loss.terms.astype(rows.dtype))
    stream.launch(
        kernel,
        stream.grid(kernel, rows.count, kernel.threads),
        *(scores, scores.size // rows.count, op.loss.classes, terms, rows.targets, rows.weights),
        *(rows.first_row, rows.count, *op.holdout, on.accumulators),
    )
    return 0


@upcoming.register
def _(op: Epoch, rows: DeviceRows) -> Iterator[Kernel]:
    many_rows = op.batches.largest_share >= _LARGE_SHARE
    fused = fused_kernel("mlp_gradient", op.network, op.dtype, many_rows)
    wide = "mlp_collect", "mlp_activate", "mlp_gather", "mlp_residuals"
    yield from [fused] if fused else (plain_kernel(name, op.dtype) for name in wide)
    yield plain_kernel("mlp_adam", op.dtype)
