"""Launchers for the steps that grow trees.

Every decision is made on the device. The host knows only upper bounds, and a launch with nothing
left to do returns at once.
"""

import struct
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from gpugnok.arrays import Array, ceil_div
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import C_TYPES, WARP, Kernel
from gpugnok.kernels.runtime.launching import Piece
from gpugnok.kernels.runtime.programs import DeviceProgram, Replay, device_program
from gpugnok.kernels.runtime.stream import Argument, Stream
from gpugnok.kernels.tree.ensemble import ANY_TYPE, tree_kernel
from gpugnok.kernels.tree.workspace import Bounds, NodeTables, Status, Workspace
from gpugnok.ops.base import OnRowBuffers, Op, RowBuffer
from gpugnok.ops.common.programs import Step
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.growth import (
    SPLIT_WORDS,
    TREE_EXTENT,
    TREE_SEED,
    ApplySplits,
    BuildHistograms,
    FindSplits,
    GrowTrees,
    StartAtRoot,
    SubtractHistograms,
)

_ROUTED_ROWS = 2048
_HISTOGRAM_ROWS, _HISTOGRAM_BATCH, _HISTOGRAM_GROUPS = 4096, 4, 16
_SEARCH_WARPS = 4
# `WarpRoom` in column_scan.cuh, and a score.
_WARP_BYTES = 8 * (BINS + WARP) + 12 * BINS + 8
_CLEARED_WORDS = 8192

#: A tree that can have more nodes gets no fixed room in the result, which would be mostly unused.
_MOST_FIXED_NODES = 1 << 13
#: Turns that a lone device takes between waits, where their number is not known.
_TURNS_A_WAIT = 8
#: The same best first, where a turn makes one leaf.
_LEAVES_A_WAIT = 64

_SETTINGS = struct.Struct("19q5d3q")


@cache
def small_kernel(name: str) -> Kernel:
    return tree_kernel(name, ANY_TYPE, shared_bytes=256, resident_blocks=1)


@cache
def route_kernel(node_type: str) -> Kernel:
    return tree_kernel(
        "route_rows",
        ANY_TYPE,
        shared_bytes=4 * (_ROUTED_ROWS + 3 * 256 + 8),
        resident_blocks=4,
        SOURCE=C_TYPES[node_type],
    )


@cache
def histograms_kernel(classes: bool) -> Kernel:
    return tree_kernel(
        "build_histograms",
        ANY_TYPE,
        threads=512,
        shared_bytes=2 * 4 * BINS * WARP,
        resident_blocks=2,
        BATCH=_HISTOGRAM_BATCH,
        CLASSES=int(classes),
    )


@cache
def splits_kernel(general: bool = False) -> Kernel:
    shared = _SEARCH_WARPS * _WARP_BYTES + BINS // 8
    return tree_kernel(
        "find_splits",
        ANY_TYPE,
        threads=_SEARCH_WARPS * WARP,
        shared_bytes=shared,
        GENERAL=int(general),
    )


def growth_kernels(classes: bool) -> Iterator[Kernel]:
    yield from map(small_kernel, ("start_tree", "subtract_histograms", "apply_splits"))
    yield from (histograms_kernel(classes), route_kernel("uint8"), splits_kernel())


@dataclass(frozen=True, eq=False)
class _Visit(OnRowBuffers):
    """The row buffers that one pass of the program needs."""

    read: tuple[RowBuffer, ...]
    written: tuple[RowBuffer, ...] = ()

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return self.read

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return self.written


def _shape(op: GrowTrees) -> Hashable:
    """All that the workspace and the launches depend on. A worker gets new objects with each op."""
    growth, split = op.growth, op.parameters
    sizes = growth.n_rows, growth.n_outputs, growth.n_classes, len(growth.draw_thresholds)
    limits = split.max_depth, split.min_samples_leaf, split.max_features, split.max_leaves
    controls = split.entropy, growth.constraints.tobytes()
    return growth.layout.digest, sizes, limits, controls, op.exchange


@device_program.register
def _(op: GrowTrees, stream: Stream, rank: int) -> DeviceProgram[GrowTrees]:
    return _Grower(op, stream, rank)


class _Grower(DeviceProgram[GrowTrees]):
    """Rows are moved to their children by the pass that lists them for the next histograms, so
    `PartitionRows` has no launch of its own, and the last level needs none."""

    def __init__(self, op: GrowTrees, stream: Stream, rank: int) -> None:
        self._op, self._stream, self._rank = op, stream, rank
        self._bounds = bounds = Bounds.of(op)
        layout = op.growth.layout
        self._used_bins = int(np.diff(layout.group_cells).max())
        searches_all = op.parameters.max_features >= len(layout.features)
        self._most_parts = ceil_div(len(layout.features), _SEARCH_WARPS) if searches_all else 1
        self._search = splits_kernel(op.parameters.entropy or len(op.growth.constraints) > 0)
        self._searches = stream.grid(self._search, bounds.open_nodes * self._most_parts)
        self._space = Workspace.allocate(stream, op, bounds, max(bounds.open_nodes, self._searches))
        self._capacity = min(bounds.nodes, _MOST_FIXED_NODES)
        self._tables = NodeTables.allocate(stream, self._capacity, op.growth.channels)
        # Where levels take a turn each, rows never move to the last. One number means "not drawn".
        reached = bounds.nodes
        if bounds.level_a_turn:
            reached = min(reached, (1 << min(op.parameters.max_depth, 32)) - 1)
        self._row_nodes = RowBuffer("nodes", np.min_scalar_type(reached).name)
        self._order: Buffer | None = None
        self._record_words = SPLIT_WORDS + op.growth.channels

    def serves(self, op: GrowTrees) -> bool:
        return _shape(op) == _shape(self._op)

    def parameters(self, op: GrowTrees) -> Sequence[Array]:
        growth, layout, thresholds = op.growth, op.growth.layout, op.growth.draw_thresholds
        settings = _SETTINGS.pack(
            *(growth.n_rows, growth.n_outputs, growth.n_classes, growth.channels),
            *(len(layout.features), layout.n_groups, layout.n_cells, growth.entry_words),
            *(len(thresholds), *op.exchange, *op.parameters),
        )
        arrays = [np.frombuffer(settings, np.int64), op.seeds.view(np.int64)]
        return [*arrays, thresholds.astype(np.uint64)] if len(thresholds) else arrays

    def replay(self, op: GrowTrees) -> Replay | None:
        bounds = self._bounds
        if not bounds.level_a_turn or bounds.nodes > _MOST_FIXED_NODES:
            return None
        size = op.n_accumulators + op.n_runs * bounds.nodes * self._record_words
        turns = max(min(op.parameters.max_depth, bounds.nodes // 2), 1)
        return Replay((self, op.n_runs), size, turns)

    def begin(self, op: GrowTrees, parameters: Sequence[Buffer], result: Buffer | None) -> None:
        self._op, self._result = op, None if result is None else result.view(np.int64)
        self._settings, self._seeds, *thresholds = parameters
        self._thresholds = thresholds[0] if thresholds else None
        #: Without a fixed room in the result: each finished tree's last status, and its nodes.
        self._finished: list[tuple[Status, Buffer]] = []

    def begin_run(self, run: int) -> None:
        self._run, self._turn = run, 0

    @property
    def status(self) -> Buffer:
        return self._space.status

    def observe(self, status: Array, alone: bool) -> int:
        self._status = now = Status(*status.tolist())
        if not now.n_jobs:
            self._finish(now)
            return 0
        turns, depth = _TURNS_A_WAIT if alone else 1, self._op.parameters.max_depth
        if leaves := self._op.parameters.max_leaves:
            turns = min(leaves - now.n_leaves, _LEAVES_A_WAIT) if alone else 1
        elif depth >= 0:
            turns = max(min(turns, depth - self._turn), 1)
        grown = now.n_nodes + 2 * self._bounds.open_nodes * turns
        self._reserve(min(grown, (now.n_nodes + 1) << turns, self._bounds.nodes))
        return turns

    def _finish(self, now: Status) -> None:
        tables, best_first = self._tables, self._op.parameters.max_leaves > 0
        if best_first:
            now = now._replace(n_nodes=2 * now.n_leaves - 1)
        nodes = self._stream.device.allocate(now.n_nodes * self._record_words, np.int64)
        if best_first:
            kernel = small_kernel("copy_by_depth")
            self._queue(kernel, 1, 1, self._settings, tables.records, tables.states, nodes)
        else:
            self._stream.copy(nodes, tables.records.part(0, nodes.size))
        self._finished.append((now, nodes))

    def _reserve(self, n_nodes: int) -> None:
        if n_nodes > self._capacity:
            self._capacity = min(max(n_nodes, 2 * self._capacity), self._bounds.nodes)
            larger = NodeTables.allocate(self._stream, self._capacity, self._op.growth.channels)
            for new, old in zip(larger, self._tables, strict=True):
                self._stream.copy(new.part(0, old.size), old)
            self._tables = larger

    @property
    def exchange(self) -> Buffer:
        return self._space.exchange.part(0, self._status.words).view(np.uint64)

    def result(self) -> Buffer:
        stream, trees = self._stream, self._finished
        extents = np.array([(0, now.n_nodes, now.depth) for now, _ in trees], TREE_EXTENT)
        extents["first_node"] = np.cumsum(extents["n_nodes"]) - extents["n_nodes"]
        parts = [stream.send(extents.view(np.int64)), *(nodes for _, nodes in trees)]
        self._finished = []
        return stream.concatenate(parts).view(np.uint64)

    def visit(self, step: type[Step]) -> Op | None:
        if step is not BuildHistograms:
            return None
        bins, tiles, pairs = self._op.reads
        if self._sums_all_rows:
            return _Visit((bins, pairs))
        earlier = (self._row_nodes,) if self._turn > 1 else ()
        return _Visit((bins, tiles, pairs, *earlier), (self._row_nodes,))

    @property
    def _sums_all_rows(self) -> bool:
        """The root's histogram needs no list of rows."""
        return self._turn == 0 and self._op.growth.n_rows > self._op.exchange.small_rows

    def launch(self, step: type[Step], piece: Piece | None) -> None:
        if step is StartAtRoot:
            self._start_at_root()
        elif step is BuildHistograms:
            assert piece is not None
            self._build_histograms(piece)
        elif step is SubtractHistograms:
            self._subtract_histograms()
        elif step is FindSplits:
            self._find_splits()
        elif step is ApplySplits:
            self._apply_splits()
            self._turn += 1

    @property
    def _seed(self) -> Buffer:
        words = TREE_SEED.itemsize // 8
        return self._seeds.part(self._run * words, (self._run + 1) * words)

    @property
    def _nodes(self) -> Buffer:
        if self._result is None:
            return self._tables.records
        room = self._bounds.nodes * self._record_words
        first = self._op.n_accumulators + self._run * room
        return self._result.part(first, first + room)

    @property
    def _open_nodes(self) -> int:
        return min(1 << min(self._turn, 62), self._bounds.open_nodes)

    @property
    def _parts(self) -> int:
        """How many thread blocks share a node's features."""
        return max(min(self._searches // self._open_nodes, self._most_parts), 1)

    def _queue(self, kernel: Kernel, work: int, per_block: int, *arguments: Argument) -> None:
        self._stream.launch(kernel, self._stream.grid(kernel, work, per_block), *arguments)

    def _start_at_root(self) -> None:
        space = self._space
        self._queue(
            *(small_kernel("start_tree"), 1, 1, self._settings, self._seed, space.status),
            *(self._nodes, *self._tables[1:], space.jobs, space.built),
        )

    def _build_histograms(self, piece: Piece) -> None:
        (rows, buffers), space, growth = piece, self._space, self._op.growth
        order = None if self._sums_all_rows else self._list_rows(piece)
        if growth.n_rows <= self._op.exchange.small_rows:
            return
        bins, _, pairs = self._op.reads
        slices = ceil_div(growth.layout.n_groups, _HISTOGRAM_GROUPS)
        slices *= ceil_div(max(growth.n_classes, 1), 2 * (BINS // self._used_bins))
        shares = rows.count // _HISTOGRAM_ROWS + self._open_nodes
        self._queue(
            *(histograms_kernel(growth.n_classes > 0), slices * shares, 1),
            *(self._settings, self._seed, self._thresholds, space.status),
            *(buffers[bins], buffers[pairs], rows.count, rows.first_row),
            *(growth.entry_words - 1, growth.n_outputs, len(growth.draw_thresholds)),
            *(space.group_cells, self._used_bins, space.built, space.starts, order, space.exchange),
        )

    def _list_rows(self, piece: Piece) -> Buffer:
        (rows, buffers), space, tables = piece, self._space, self._tables
        if self._order is None or self._order.size < rows.count:
            self._order = self._stream.device.allocate(rows.count, np.uint32)

        def route(moving: bool, order: Buffer | None) -> None:
            self._queue(
                *(route_kernel(str(self._row_nodes.dtype)), rows.count, _ROUTED_ROWS),
                *(self._settings, self._seed, self._thresholds, space.status),
                *(buffers[row_buffer] for row_buffer in (*self._op.reads, self._row_nodes)),
                *(rows.count, rows.first_row, moving and self._turn <= 1, moving, self._rank),
                *(self._nodes, tables.moves, tables.targets, space.jobs),
                *(space.cursors, order, space.exchange),
            )

        if rows.count == self._op.growth.n_rows:  # the nodes' counts are the lists' lengths
            route(True, self._order)
        else:
            self._stream.zero(space.cursors)
            route(True, None)
            self._queue(
                small_kernel("start_lists"), 1, 1, space.status, space.starts, space.cursors
            )
            route(False, self._order)
        return self._order

    def _subtract_histograms(self) -> None:
        kernel, space, growth = small_kernel("subtract_histograms"), self._space, self._op.growth
        if space.kept is not None and growth.n_rows > self._op.exchange.small_rows:
            self._queue(
                *(kernel, ceil_div(self._open_nodes, 2) * growth.histogram_words, kernel.threads),
                *(self._settings, space.status, space.built, space.exchange, space.kept),
            )

    def _find_splits(self) -> None:
        space, first_cells = self._space, int(self._op.growth.layout.group_cells[1])
        self._queue(
            *(self._search, self._open_nodes * self._parts, 1, self._settings, space.status),
            *(space.jobs, space.exchange, space.kept, self._nodes, self._tables.states),
            *(space.features, first_cells, self._parts, space.candidates, space.constraints),
        )

    def _apply_splits(self) -> None:
        space, extent, words = self._space, None, TREE_EXTENT.itemsize // 8
        if self._result is not None:
            extent = self._result.part(self._run * words, (self._run + 1) * words)
        spent = min(self._open_nodes * self._op.growth.histogram_words, self._bounds.words)
        self._queue(
            *(small_kernel("apply_splits"), spent, _CLEARED_WORDS, self._settings, space.status),
            *(space.candidates, self._parts, self._nodes, *self._tables[1:], space.jobs),
            *(space.built, space.starts, space.cursors, space.exchange),
            *(extent, self._run * self._bounds.nodes, space.constraints),
        )
