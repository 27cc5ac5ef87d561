"""The device memory in which trees are grown. growth.cuh declares its records."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gpugnok.arrays import ceil_div
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.tree.growth import SPLIT_WORDS, GrowTrees

# The 64-bit words of growth.cuh's records.
_STATE_WORDS, _JOB_WORDS, _BUILT_WORDS, _CANDIDATE_WORDS = 7, 5, 2, 1 + SPLIT_WORDS


class Status(NamedTuple):
    """Where a tree stands between two turns. It is finished when it has no jobs."""

    n_nodes: int
    depth: int
    n_jobs: int
    words: int
    n_built: int
    first_open: int
    end_open: int
    spent_words: int
    n_leaves: int


class Bounds(NamedTuple):
    """The most that a tree can need."""

    nodes: int
    #: In one turn: the nodes that are searched or built, and the words of the exchange.
    open_nodes: int
    words: int
    kept_histograms: int
    #: Whether every level is sure to take just one turn.
    level_a_turn: bool

    @classmethod
    def of(cls, op: GrowTrees) -> Self:
        growth, plan, depth = op.growth, op.exchange, op.parameters.max_depth
        leaves = max(growth.n_rows // op.parameters.min_samples_leaf, 1)
        level = leaves
        if 0 <= depth < 64:
            leaves, level = min(leaves, 1 << depth), min(leaves, 1 << max(depth - 1, 0))
        nodes, kept = 2 * leaves - 1, 1 << plan.keep_depth - 1 if plan.keep_depth > 0 else 0
        if most := op.parameters.max_leaves:  # each leaf may have the children of a waiting split
            nodes, level, kept = min(nodes, 4 * most), min(level, 2), min(kept, 2 * most)
        # A built histogram stands for a node, or for a larger sibling, that is not small.
        histogram = growth.histogram_words
        a_row = max(plan.ranks * growth.entry_words, histogram / (plan.small_rows + 1))
        words = min(level * histogram, math.ceil(growth.n_rows * a_row))
        return cls(
            nodes,
            min(level, 2 * plan.max_pairs),
            max(min(words, plan.max_words), 2 * histogram),
            kept,
            depth >= 0
            and not most
            and ceil_div(level, 2) <= plan.max_pairs
            and words <= plan.max_words,
        )


class NodeTables(NamedTuple):
    """What is kept for each node."""

    records: Buffer
    states: Buffer
    moves: Buffer
    targets: Buffer

    @classmethod
    def allocate(cls, stream: Stream, n_nodes: int, channels: int) -> Self:
        words = SPLIT_WORDS + channels, _STATE_WORDS, 1
        records, states, moves = (stream.device.allocate(n_nodes * w, np.int64) for w in words)
        return cls(records, states, moves, stream.device.allocate(n_nodes, np.int32))


@dataclass(frozen=True)
class Workspace:
    """All but the node tables, which may have to grow."""

    features: Buffer
    group_cells: Buffer
    constraints: Buffer | None
    status: Buffer
    jobs: Buffer
    built: Buffer
    #: Where each built histogram's list of rows begins, and how far it has been filled.
    starts: Buffer
    cursors: Buffer
    candidates: Buffer
    #: It is all zeros between turns.
    exchange: Buffer
    kept: Buffer | None

    @classmethod
    def allocate(cls, stream: Stream, op: GrowTrees, bounds: Bounds, candidates: int) -> Self:
        growth, allocate, n_open = op.growth, stream.device.allocate, bounds.open_nodes
        kept = bounds.kept_histograms * growth.histogram_words
        return cls(
            stream.send(growth.layout.features.view(np.int32)),
            stream.send(growth.layout.group_cells),
            stream.send(growth.constraints.view(np.int64)) if len(growth.constraints) else None,
            allocate(len(Status._fields), np.int64),
            allocate(n_open * _JOB_WORDS, np.int64),
            allocate(n_open * _BUILT_WORDS, np.int64),
            allocate(n_open + 1, np.uint32),
            allocate(n_open, np.uint32),
            allocate(candidates * (_CANDIDATE_WORDS + 2 * growth.channels), np.int64),
            stream.zeros(bounds.words, np.int64),
            allocate(kept, np.int64) if kept else None,
        )
