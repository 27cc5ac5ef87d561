"""Growing trees on the CPU: how threads share the work, and the memory that the steps use."""

import struct
from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, ceil_div, round_up
from gpugnok.fallback.runtime import shares
from gpugnok.fallback.runtime.programs import CpuProgram, Site, cpu_program
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.fallback.runtime.structs import address_of, fill
from gpugnok.fallback.tree.histograms import (
    MOST_PASS_GROUPS,
    build_histograms,
    subtract_histograms,
)
from gpugnok.fallback.tree.nodes import apply_splits, copy_by_depth
from gpugnok.fallback.tree.row_lists import partition_rows, start_at_root
from gpugnok.fallback.tree.screening import READ_CELLS
from gpugnok.fallback.tree.splits import find_splits
from gpugnok.fallback.tree.state import (
    AHEAD,
    CANDIDATE_FIELDS,
    GROUP_PITCH,
    MOST_SLICE_ROWS,
    OPEN_FIELDS,
    PATH_WORDS,
    Feature,
    Panel,
    Scratch,
    Slice,
    Tree,
    sharing_threads,
)
from gpugnok.ops.tree import growth as steps
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.growth import SPLIT_WORDS, TREE_EXTENT, ExchangePlan, Growth, GrowTrees

_LEAST_SLICE_ROWS = 2048
# Trees that grow side by side each have row lists of their own, up to this many rows in all.
_MOST_LANE_ROWS = 1 << 21
# A pass's cells fit the first cache, and a panel's the second.
_PASS_BYTES, _PANEL_GROUPS, _PANEL_BYTES = 34 << 10, 64, 4 << 20
# With several threads, a turn has this many pairs of siblings, and about this much of histograms.
_TURN_PAIRS, _TURN_BYTES = 32, 1 << 19
# Alone, so many histograms may wait for their nodes' children, if they fit in these bytes.
_KEPT_HISTOGRAMS, _KEPT_BYTES = 10, 256 << 20
_MOST_SMALL_ROWS = 1 << 15
# A node's features are shared among threads from this many cells on.
_LEAST_PARTED_CELLS = 2048
# The room for nodes grows from so many, and is kept for the next tree up to these bytes.
_FIRST_NODES, _KEPT_NODE_BYTES = 512, 4 << 20
_EXTENT_WORDS = TREE_EXTENT.itemsize // 8

# The fields that begin a `Tree`: those of every program, the split parameters, and the seed.
_RUN_FIELDS = struct.Struct("4q 5q5d3q 3Q")


@cpu_program.register
def _(op: GrowTrees, site: Site, threads: int) -> CpuProgram:
    """Independent trees grow side by side, each in its own thread's cache. Otherwise the threads
    share each step of one tree."""
    growth, rows = op.growth, sum(span.rows for span in site.spans)
    lanes = min(threads, op.n_runs)
    sharing = sharing_threads(threads, rows * growth.layout.n_groups)
    idle = -op.n_runs % threads  # in the last turn of the lanes
    if site.shared or rows * lanes > _MOST_LANE_ROWS or (sharing > 1 and 4 * idle > op.n_runs):
        lanes = 1
    threads = sharing if lanes == 1 else 1
    limits = op.parameters.max_depth, op.parameters.max_features, op.parameters.max_leaves
    sizes = growth.n_outputs, growth.n_classes, growth.draw_thresholds.tobytes()
    key = (
        growth.layout.digest,
        sizes,
        limits,
        op.exchange,
        growth.constraints.tobytes(),
        threads,
        site.shared,
    )
    general = len(growth.constraints) > 0 or op.parameters.entropy
    kernels = {
        steps.StartAtRoot: start_at_root,
        steps.BuildHistograms: build_histograms,
        steps.SubtractHistograms: subtract_histograms,
        steps.FindSplits: find_splits(general),
        steps.ApplySplits: apply_splits(general or op.parameters.max_leaves > 0),
        steps.PartitionRows: partition_rows,
    }
    return CpuProgram(
        kernels, lanes, threads, key, lambda: _Workspace(op, site, threads), _assemble
    )


def _assemble(trees: list[Array]) -> Array:
    """From each tree's own accumulators: its extent, and then its nodes."""
    if len(trees) == 1:
        return trees[0]
    sizes = (len(tree) - _EXTENT_WORDS for tree in trees)
    starts = [*accumulate(sizes, initial=len(trees) * _EXTENT_WORDS)]
    joined = np.empty(starts[-1], np.uint64)
    np.concatenate([tree[:_EXTENT_WORDS] for tree in trees], out=joined[: starts[0]])
    extents = joined[: starts[0]].view(TREE_EXTENT)
    extents["first_node"][1:] = extents["n_nodes"][:-1].cumsum()

    def copy(_: int, first: int, stop: int) -> None:
        parts = [tree[_EXTENT_WORDS:] for tree in trees[first:stop]]
        np.concatenate(parts, out=joined[starts[first] : starts[stop]])

    shares.each(shares.cut(len(trees), nanoseconds=len(joined)), copy)
    return joined


def _plan_alone(op: GrowTrees, threads: int) -> ExchangePlan:
    """With nothing to exchange, the limits are those that suit the caches."""
    growth, layout = op.growth, op.growth.layout
    # The cycles that a node costs with a histogram, and that each of its rows costs more without.
    fixed = 1.5 * growth.histogram_words
    each = 4.0 * min(op.parameters.max_features, layout.n_groups) - 0.6 * layout.n_groups
    small_rows = min(int(fixed / max(each, 1e-3)), _MOST_SMALL_ROWS)
    pairs, words = (
        (_TURN_PAIRS, _TURN_BYTES // 8) if threads > 1 and not op.parameters.max_leaves else (1, 0)
    )
    return ExchangePlan(1, small_rows, growth.n_rows, pairs, words)


class _Workspace:
    def __init__(self, op: GrowTrees, site: Site, threads: int) -> None:
        growth, layout = op.growth, op.growth.layout
        plan = op.exchange if site.shared else _plan_alone(op, threads)
        self._state = np.zeros(1, Tree.dtype)
        self._record, self._bytes = self._state[0], self._state.view(np.uint8).data
        self.address = address_of(self._state)
        #: The arrays that the state points to, by their fields.
        self._arrays: dict[str, Array] = {}
        self._kept: list[object] = []
        self._inputs: list[Array] = []
        self._node_words = SPLIT_WORDS + growth.channels

        self._slices = list(_cut_slices(site, threads))
        panels = np.array(list(_cut_panels(growth)), Panel.dtype)
        self._open_words = OPEN_FIELDS + 2 * len(self._slices) + len(panels)
        self._open_words += PATH_WORDS * (constrained := len(growth.constraints) > 0)
        all_features = op.parameters.max_features >= len(layout.features)
        parts = threads if all_features and layout.n_cells >= _LEAST_PARTED_CELLS else 1
        pairs = min(plan.max_pairs, growth.n_rows)
        self._set(
            **plan._replace(max_pairs=pairs)._asdict(),
            shared=site.shared,
            rank=site.rank,
            n_rows=growth.n_rows,
            n_outputs=growth.n_outputs,
            n_classes=growth.n_classes,
            channels=growth.channels,
            n_thresholds=len(growth.draw_thresholds),
            draw_thresholds=growth.draw_thresholds.astype(np.int64),
            n_features=len(layout.features),
            constrained=constrained,
            constraints=growth.constraints.copy(),
            n_groups=layout.n_groups,
            group_cells=layout.group_cells.astype(np.int64),
            n_cells=layout.n_cells,
            row_bytes=layout.bins.shape[0],
            n_panels=len(panels),
            panels=panels,
            open_words=self._open_words,
            open=np.empty((2 * pairs + 2, self._open_words), np.int64),
            parents=np.empty((pairs, self._open_words), np.int64),
            queue=np.empty((_FIRST_NODES, self._open_words), np.int64),
            queue_room=_FIRST_NODES,
            nodes=np.empty((_FIRST_NODES, self._node_words), np.int64),
            node_room=_FIRST_NODES,
            n_parts=parts,
            candidates=np.empty((2 * pairs * parts, CANDIDATE_FIELDS + growth.channels), np.int64),
        )
        self._make_row_lists(growth, site)
        self._make_histograms(growth, plan, site, op.parameters.max_leaves)
        self._make_scratch(growth, plan, panels, threads)

    def _set(self, **fields: object) -> None:
        fill(self._state, **fields)
        self._arrays |= {name: own for name, own in fields.items() if isinstance(own, np.ndarray)}

    def _keep(self, array: Array) -> int:
        self._kept.append(array)
        return address_of(array)

    def _allocate(self, site: Site, size: int, kind: type) -> int:
        self._kept.append(room := site.allocate((size,), np.dtype(kind)))
        return address_of(room.values)

    def _make_row_lists(self, growth: Growth, site: Site) -> None:
        slices = np.zeros(len(self._slices), Slice.dtype)
        self._draws = growth.n_outputs > 1 or len(growth.draw_thresholds) > 0
        for own, (span, start, stop) in zip(slices, self._slices, strict=True):
            own["first_row"], own["n_rows"] = site.spans[span].first_row + start, stop - start
            own["order"] = self._allocate(site, 2 * (stop - start) + AHEAD, np.uint32)
            if self._draws:
                own["drawn"] = self._allocate(site, stop - start, np.int64)
        self._set(slices=slices, n_slices=len(slices))

    def _make_histograms(
        self, growth: Growth, plan: ExchangePlan, site: Site, max_leaves: int
    ) -> None:
        words = round_up(growth.histogram_words + READ_CELLS, 8)
        reserved = 0 if site.shared else plan.max_words // words + 3
        if growth.n_rows <= plan.small_rows:
            slots = 0
        elif site.shared:
            slots = min(1 << plan.keep_depth, (max_leaves or growth.n_rows) + 2)
        else:
            slots = 2 * reserved + min(max_leaves or _KEPT_HISTOGRAMS, _KEPT_BYTES // (8 * words))
        first = self._keep(np.empty((slots, words), np.int64))
        self._slots = first + 8 * words * np.arange(slots, -1, -1)[1:]
        largest = max(words, plan.ranks * plan.small_rows * growth.entry_words)
        exchange = (max(plan.max_words, 2 * largest) + READ_CELLS) * site.shared
        self._set(
            free=np.zeros(slots + 1, np.int64),
            n_reserved=reserved,
            exchange=np.empty(exchange, np.uint64),
        )

    def _make_scratch(
        self, growth: Growth, plan: ExchangePlan, panels: Array, threads: int
    ) -> None:
        layout = growth.layout
        features = np.zeros(len(layout.features), Feature.dtype)
        for name in set(Feature.dtype.names or ()) - {"scratch_cell"}:
            features[name] = layout.features[name]
        bundle_cells = np.diff(layout.group_cells) * (np.bincount(features["group"]) > 1)
        starts = np.where(bundle_cells, BINS + np.cumsum(bundle_cells) - bundle_cells, 0)
        features["scratch_cell"] = starts[features["group"]]
        small_pitch = round_up(BINS + int(bundle_cells.sum()) + READ_CELLS, 16) + 8
        class_pitch = (
            2 * GROUP_PITCH * int((panels["stop_group"] - panels["first_group"]).max()) + 8
        )
        small_rows = min(plan.small_rows, growth.n_rows) + 1
        builds = growth.n_rows > plan.small_rows
        sizes = {
            "build_cells": class_pitch * max(growth.n_classes, 1) * builds,
            "small_cells": small_pitch * growth.channels,
            **dict.fromkeys(("small_pairs", "small_bins"), small_rows),
            **dict.fromkeys(("filled", "is_filled"), layout.n_groups + 1),
            **dict.fromkeys(("channels", "running"), growth.channels + 8),
            **dict.fromkeys(("occupied", "ordered", "means"), BINS + READ_CELLS),
        }
        offsets = np.cumsum([0, *(round_up(size, 8) for size in sizes.values())])
        scratch = np.zeros(threads, Scratch.dtype)
        first = self._keep(aligned_zeros((threads, int(offsets[-1])), np.int64))
        for name, offset in zip(sizes, offsets, strict=False):
            scratch[name] = first + 8 * (offset + offsets[-1] * np.arange(threads))
        self._set(
            features=features,
            scratch=scratch,
            small_pitch=small_pitch,
            class_pitch=class_pitch * (growth.n_classes > 0),
        )

    def begin(self, op: GrowTrees, run: int, site: Site) -> None:
        inputs = [values for span in site.spans for values in span.row_buffers.values()]
        if [id(values.base) for values in inputs] != [id(own.base) for own in self._inputs]:
            self._inputs = inputs
            self._point_to_inputs(op, site)
        _RUN_FIELDS.pack_into(self._bytes, 0, 0, 0, 0, 0, *op.parameters, *op.seeds[run].item())
        self._arrays["free"][:-1], self._record["n_free"] = self._slots, len(self._slots)

    def _point_to_inputs(self, op: GrowTrees, site: Site) -> None:
        for own, (span, start, _) in zip(self._arrays["slices"], self._slices, strict=True):
            for name, row_buffer in zip(("bins", "tiles", "pairs"), op.reads, strict=True):
                own[name] = address_of(site.spans[span].row_buffers[row_buffer][start:])
            if not self._draws:
                own["drawn"] = own["pairs"]

    def exchange(self) -> Array:
        return self._arrays["exchange"][: self._record["exchange_words"]]

    def enlarge(self) -> None:
        record, coming = self._record, self._record["n_open"]
        for name, room, used, more in (
            ("nodes", "node_room", record["n_nodes"], 2 * coming),
            ("queue", "queue_room", record["queue_tail"], coming),
        ):
            if used + more > len(old := self._arrays[name]):
                larger = np.empty(((used + more) * 3 // 2, old.shape[1]), np.int64)
                larger[:used] = old[:used]
                self._set(**{name: larger, room: len(larger)})
        record["full"] = 0

    def result(self) -> Array:
        n_nodes = int(self._record["n_nodes"])
        words = np.empty(_EXTENT_WORDS + n_nodes * self._node_words, np.uint64)
        words[:_EXTENT_WORDS] = 0, n_nodes, int(self._record["depth"])
        copy_by_depth(self.address, address_of(words) + 8 * _EXTENT_WORDS)
        if self._arrays["nodes"].nbytes > _KEPT_NODE_BYTES:
            self._set(nodes=self._arrays["nodes"][:_FIRST_NODES].copy(), node_room=_FIRST_NODES)
        return words


def _cut_slices(site: Site, threads: int) -> Iterator[tuple[int, int, int]]:
    """Each slice's span, and its start and stop there: whole blocks, evenly for the threads."""
    for number, span in enumerate(site.spans):
        count = round_up(ceil_div(span.rows, MOST_SLICE_ROWS - BLOCK_ROWS), threads)
        count = max(min(count, span.rows // _LEAST_SLICE_ROWS), 1)
        ends = [round_up(span.rows * at // count, BLOCK_ROWS) for at in range(count)]
        yield from ((number, *ends) for ends in pairwise([*ends, span.rows]))


def _cut_panels(growth: Growth) -> Iterator[tuple[int, int, int]]:
    cells, classes = growth.layout.group_cells, max(growth.n_classes, 1)
    most = max(min(_PANEL_GROUPS, _PANEL_BYTES // (16 * GROUP_PITCH * classes)), 1)
    for first in range(0, growth.layout.n_groups, most):
        groups = min(most, growth.layout.n_groups - first)
        passes = ceil_div(16 * classes * int(cells[first + groups] - cells[first]), _PASS_BYTES)
        passes = max(min(passes, ceil_div(groups, 8)), ceil_div(groups, MOST_PASS_GROUPS))
        yield first, first + groups, ceil_div(groups, passes)
