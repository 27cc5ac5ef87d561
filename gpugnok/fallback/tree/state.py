"""The state of a growing tree, which the CPU kernels of its steps share."""

from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.programs import ProgramState
from gpugnok.fallback.runtime.simd import advance
from gpugnok.fallback.runtime.structs import (
    Bytes,
    Doubles,
    Indices,
    Struct,
    Words,
    as_indices,
    as_words,
)
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.growth import HESSIAN_BITS, SPLIT_WORDS

HESSIAN_MASK = (1 << HESSIAN_BITS) - 1
#: While a slice's rows are added up, their count shares a word with their hessians.
COUNT_BITS = 20
MOST_SLICE_ROWS = 1 << COUNT_BITS - 1
#: Row lists are read this far past their end, to prefetch.
AHEAD = 24
#: Between groups' scratch cells: not a power of two, at which they would crowd the cache's sets.
GROUP_PITCH = BINS + 4

# A further thread needs this many of the table's bins.
_LEAST_THREAD_BINS = 30_000

#: How an open node is searched: not at all; from its rows, or their entries, a feature at a time;
#: or from a histogram that is built, or derived by subtraction.
CLOSED, SMALL, BUILT, DERIVED = range(4)


class Feature(Struct):
    """As in `FEATURE_INFO`."""

    n_bins: int
    categorical: int
    group: int
    first_byte: int
    default_bin: int
    first_cell: int
    #: The first of its group's cells in a small node's scratch. All but bundles share cell 0.
    scratch_cell: int


class Constraint(Struct):
    """As in `CONSTRAINT`."""

    direction: int
    sets: int
    column: int


class Path(Struct):
    """What the splits above a node leave it: bounds on values, and the sets with its columns."""

    lower: float
    upper: float
    sets: int
    #: The root's column, and the last other one. Each is -1 until there is one.
    first_column: int
    second_column: int


class Slice(Struct):
    """Consecutive rows with their own row lists, so that threads partition them apart."""

    first_row: int
    n_rows: int
    bins: Bytes
    tiles: Bytes
    #: Those of all outputs, and the tree's own, which may be the same memory.
    pairs: Words
    drawn: Words
    #: The rows in order of their nodes: `n_rows` for even depths, and then as many for odd ones.
    order: Indices


class Panel(Struct):
    """Groups whose histograms one task builds, in passes whose cells fit the first cache."""

    first_group: int
    stop_group: int
    pass_groups: int


class OpenNode(Struct):
    """A node that is being searched, or whose children wait to be. After these fields come its
    rows' start and stop in each slice's order, a lock for each panel, and any `Path`."""

    number: int
    depth: int
    key: int
    kind: int
    #: A built node may be needed only for its sibling. While it waits: whether a child will be.
    searched: int
    #: Its histogram or entries. While it waits, its histogram is 0 unless it was kept.
    histogram: int
    #: Whether that is a slot of the pool, rather than a part of the exchange.
    pooled: int
    #: The entries that each rank has room for.
    room: int


class Candidate(Struct):
    """The best split among some of a node's features. The left child's sums follow."""

    score: float
    feature: int
    rule: int
    # For categories, a bit for each bin that goes right.
    mask_0: int
    mask_1: int
    mask_2: int
    mask_3: int


class Scratch(Struct):
    """One thread's working memory. Cells are left zero."""

    build_cells: Words
    #: A small node's cells, a channel after another; its rows' pairs, and their bins' addresses.
    small_cells: Words
    small_pairs: Words
    small_bins: Words
    #: The bundles that have been added to the small cells, and for each group whether it has.
    filled: Words
    is_filled: Words
    #: The channels after the hessian that are not zero in the node, and their running sums.
    channels: Words
    running: Words
    occupied: Words
    ordered: Words
    means: Doubles


class Tree(ProgramState):
    # The op's `SplitParameters` and seed.
    max_depth: int
    min_samples_split: int
    min_samples_leaf: int
    max_features: int
    shuffle: int
    min_child_hessian: float
    l2: float
    cat_smooth: float
    level_cost: float
    min_gain: float
    max_leaves: int
    entropy: int
    pairwise: int
    output: int
    row_key: int
    feature_key: int

    # The table.
    n_rows: int
    n_outputs: int
    n_classes: int
    channels: int
    n_thresholds: int
    draw_thresholds: Words
    n_features: int
    features: Feature
    constrained: int
    constraints: Constraint
    n_groups: int
    group_cells: Words
    n_cells: int
    row_bytes: int
    n_slices: int
    slices: Slice
    n_panels: int
    panels: Panel

    # The limits of a turn, as in `ExchangePlan`.
    shared: int
    rank: int
    ranks: int
    small_rows: int
    keep_depth: int
    max_pairs: int
    max_words: int

    #: Records of `node_dtype`, in the order in which they were made.
    nodes: Words
    n_nodes: int
    node_room: int
    depth: int
    #: Best first: the leaves of the splits that have been taken from the queue.
    n_leaves: int

    #: The words of an `OpenNode` with all that follows it.
    open_words: int
    #: This turn's nodes, siblings side by side, and the parent of each pair.
    open: Words
    n_open: int
    parents: Words
    #: The nodes that have been split, and whose children are not open yet.
    queue: Words
    queue_head: int
    queue_tail: int
    queue_room: int

    #: The addresses of the free histograms. This many are never kept, as a turn may need them.
    free: Words
    n_free: int
    n_reserved: int
    exchange: Words
    exchange_words: int

    #: The tasks that share one node's features, each with a candidate.
    n_parts: int
    candidates: Words
    scratch: Scratch
    #: Between the channels of the small cells, and between the classes of the build cells.
    small_pitch: int
    class_pitch: int


as_tree, as_open_node, as_candidate = Tree.caster(), OpenNode.caster(), Candidate.caster()
OPEN_FIELDS, CANDIDATE_FIELDS = OpenNode.dtype.itemsize // 8, Candidate.dtype.itemsize // 8
_as_path, PATH_WORDS = Path.caster(), Path.dtype.itemsize // 8
CANDIDATE_MASK = CANDIDATE_FIELDS - BINS // 64

#: A node's record, in 32-bit fields and then in words.
LEFT_CHILD, FEATURE, GROUP, RULE = range(4)
GAIN, GOES_RIGHT = 2, 3


def sharing_threads(threads: int, bins: int) -> int:
    """How many threads share one tree. All the steps of a round agree, to keep the same team."""
    return max(min(threads, bins // _LEAST_THREAD_BINS), 1)


@inner
def open_node(tree: Tree, nodes: Words, at: int) -> OpenNode:
    return as_open_node(advance(nodes, at * tree.open_words))


@inner
def path_of(tree: Tree, node: OpenNode) -> Path:
    return _as_path(advance(as_words(node), tree.open_words - PATH_WORDS))


@inner
def row_range(node: OpenNode, piece: int) -> Words:
    """The start and the stop of a node's rows in a slice's order."""
    return advance(as_words(node), OPEN_FIELDS + 2 * piece)


@inner
def row_order(piece: Slice, depth: int) -> Indices:
    return advance(piece.order, (depth & 1) * piece.n_rows)


@inner
def record(tree: Tree, number: int) -> Indices:
    return as_indices(advance(tree.nodes, number * (SPLIT_WORDS + tree.channels)))


@inner
def node_sums(tree: Tree, number: int) -> Words:
    return advance(tree.nodes, number * (SPLIT_WORDS + tree.channels) + SPLIT_WORDS)


@inner
def candidate(tree: Tree, at: int, part: int) -> Candidate:
    words = (at * tree.n_parts + part) * (CANDIDATE_FIELDS + tree.channels)
    return as_candidate(advance(tree.candidates, words))
