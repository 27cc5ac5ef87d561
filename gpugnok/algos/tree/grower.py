"""The one grower of decision trees, forests and boosting, which works on histograms."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gpugnok.algos.tree.binning import Binning
from gpugnok.arrays import Array
from gpugnok.draws import derive_key
from gpugnok.engine.partitions import Partitions, Pending
from gpugnok.ops.tree.growth import (
    TREE_SEED,
    ApplySplits,
    BuildHistograms,
    ExchangePlan,
    FindSplits,
    GrownTrees,
    Growth,
    GrowTrees,
    PartitionRows,
    SplitParameters,
    StartAtRoot,
    SubtractHistograms,
)

#: For `Growth.draw_thresholds`: every row is drawn once.
EVERY_ROW = np.empty(0, np.uint64)

# A turn's exchange takes at most a third of the words that entries of all rows would, but small
# tables get this many. So memory and launches are bounded at any depth.
_LEAST_TURN_WORDS = 1 << 20
_MOST_TURN_PAIRS = 2048


@dataclass(frozen=True, eq=False)
class Grower:
    """Grows the trees of one fit, from the gradient pairs that its rows hold at the time."""

    binning: Binning
    growth: Growth
    parameters: SplitParameters
    seed: int

    def grow(
        self, rows: Partitions, seeds: Array, parameters: SplitParameters
    ) -> Pending[GrownTrees]:
        """Start a tree for each seed. Nothing waits until they are fetched."""
        program = GrowTrees(
            self.growth,
            parameters,
            plan_exchange(self.growth, parameters, rows.ranks),
            seeds,
            start=(StartAtRoot,),
            loop=(  # until no node is open
                BuildHistograms,  # of the smaller of each two siblings, summed over all ranks
                SubtractHistograms,  # the larger's is its parent's less that
                FindSplits,  # each open node's best feature and cut
                ApplySplits,  # a node that gains gets children, which are open in their turn
                PartitionRows,  # its rows move down to them
            ),
        )
        return rows.chain(program)

    def seeds(self, number: int, outputs: Iterable[int] = (0,), attempt: int = 0) -> Array:
        """For the trees of one round, which are all grown on the same draw of rows."""
        draws, shuffles = len(self.growth.draw_thresholds), self.parameters.shuffle
        row_key = derive_key(self.seed, "rows", number, attempt) if draws else 0
        seeds = [
            (output, row_key, derive_key(self.seed, "columns", number, output) if shuffles else 0)
            for output in outputs
        ]
        return np.array(seeds, TREE_SEED)


def turn_words(n_rows: int, entry_words: int) -> int:
    return max(n_rows * entry_words // 3, _LEAST_TURN_WORDS)


def plan_exchange(growth: Growth, parameters: SplitParameters, ranks: int) -> ExchangePlan:
    """A node is small while its entries take less than its histogram. Where every feature is
    searched, a histogram pays off sooner. Both give the same split."""
    histogram, max_words = growth.histogram_words, turn_words(growth.n_rows, growth.entry_words)
    sooner = 4 if parameters.max_features >= len(growth.layout.features) else 1
    small_rows = histogram // (growth.entry_words * ranks * sooner)
    keep_depth = max(max_words // histogram, 2).bit_length()
    if 0 < parameters.max_leaves <= max_words // histogram:  # every leaf can keep its histogram
        keep_depth = max(keep_depth, parameters.max_leaves)
    if parameters.max_depth >= 0:
        keep_depth = min(keep_depth, parameters.max_depth - 1)
    pairs = 1 if parameters.max_leaves else _MOST_TURN_PAIRS
    return ExchangePlan(ranks, small_rows, keep_depth, pairs, max_words)
