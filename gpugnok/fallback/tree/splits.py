"""The step that finds each open node's best split.

A small node has no histogram. The cells of one feature at a time are added up from its rows, so it
costs nothing for the features that are not drawn, and little for the bins that are empty.
"""

from functools import cache
from typing import Any

from numpy import float64, int64

from gpugnok.arrays import BLOCK_ROWS
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.simd import advance
from gpugnok.fallback.runtime.structs import Words, address, as_bytes, as_words, clear_words
from gpugnok.fallback.runtime.team import PLAN
from gpugnok.fallback.tree.constraints import allows
from gpugnok.fallback.tree.criteria import best_general_cut
from gpugnok.fallback.tree.screening import list_occupied, may_beat, rank_among
from gpugnok.fallback.tree.state import (
    CANDIDATE_FIELDS,
    CANDIDATE_MASK,
    HESSIAN_MASK,
    SMALL,
    Candidate,
    Feature,
    OpenNode,
    Scratch,
    Tree,
    as_tree,
    candidate,
    node_sums,
    open_node,
    path_of,
    row_order,
    row_range,
)
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.growth import CATEGORY_RULE, COUNT, GRADIENT, HESSIAN, HESSIAN_BITS

# Screening all of a feature's bins is quicker than scoring the occupied ones from this share on.
_SCREENED_BINS_A_ROW = 6


@cache
def find_splits(general: bool) -> Any:
    """Only the `general` step has constraints or entropy, so other trees pay nothing for them."""
    controls = general or None

    def step(state: int, task: int, thread: int) -> int:
        """A task searches one part of one node's features, and leaves a candidate."""
        tree = as_tree(state)
        own = tree.scratch[thread]
        if task == PLAN:
            for at in range(tree.n_open):
                node = open_node(tree, tree.open, at)
                if node.depth == 0:
                    _sum_root(tree, node, own)
                rows = node_sums(tree, node.number)[COUNT] if node.kind == SMALL else 0
                each = 100 + 4 * rows + tree.channels * tree.n_cells // tree.n_features
                tree.cycles += node.searched * tree.max_features * each
            return tree.n_parts * tree.n_open

        at, part = task % tree.n_open, task // tree.n_open
        node, best, n_features = (
            open_node(tree, tree.open, at),
            candidate(tree, at, part),
            tree.n_features,
        )
        best.score = -1.0
        if not node.searched:
            return 0
        sums, small = node_sums(tree, node.number), node.kind == SMALL
        n_rows = _gather_rows(tree, node, own) if small else 0
        pitch = tree.small_pitch if small else tree.n_cells
        channels, n_channels = own.channels, int64(0)  # a literal would compile every callee twice
        for channel in range(
            GRADIENT, tree.channels
        ):  # a class that is absent adds nothing to a score
            channels[n_channels] = channel
            n_channels += sums[channel] != 0 or not tree.n_classes

        tried = n_filled = 0
        for turn in range(
            n_features * part // tree.n_parts, n_features * (part + 1) // tree.n_parts
        ):
            number = _shuffled(turn, n_features, node.key) if tree.shuffle else turn
            if (
                general
                and tree.constrained
                and not allows(tree, path_of(tree, node), tree.constraints[number])
            ):
                continue
            feature = tree.features[number]
            bundled = feature.default_bin >= 0
            if small:
                cells = advance(own.small_cells, feature.scratch_cell + feature.first_byte)
                if not own.is_filled[feature.group]:
                    _add_small(tree, feature, own, n_rows)
                    own.filled[n_filled], own.is_filled[feature.group] = number, bundled
                    n_filled += bundled
            else:
                cells = advance(as_words(node.histogram), feature.first_cell)
            column = cells, pitch, sums, n_channels
            if bundled and not _fill_default_bin(feature, column, channels):
                continue
            tried += _search_feature(tree, node, number, column, own, best, controls)
            if small and bundled:
                _clear_cell(advance(cells, feature.default_bin), pitch, channels, n_channels)
            elif small:
                _clear_small(tree, feature, own, n_rows, n_channels)
            if tried == tree.max_features:
                break
        for k in range(n_filled):
            feature = tree.features[own.filled[k]]
            own.is_filled[feature.group] = 0
            _clear_small(tree, feature, own, n_rows, n_channels)
        return 0

    step.__qualname__ = f"find_splits_{general}"
    return compiled(step)


@inner
def _group_pitch(tree: Tree) -> int:
    """The bytes between the groups of a row that `_gather_rows` lists. A table of one block is read
    by column, as in a wide one every row's byte would be in a cache line of its own."""
    by_column = not tree.shared and tree.n_slices == 1 and tree.n_rows <= BLOCK_ROWS
    return tree.n_rows if by_column else 1


@inner
def _gather_rows(tree: Tree, node: OpenNode, own: Scratch) -> int:
    """List a small node's pairs and the addresses of its bins, and return its number of rows."""
    pairs, bins, pitch, count = own.small_pairs, own.small_bins, tree.row_bytes, 0
    for at in range(tree.ranks * node.room if tree.shared else 0):
        entry = node.histogram + at * (8 + pitch)
        pairs[count], bins[count] = as_words(entry)[0], entry + 8
        count += pairs[count] != 0
    for at in range(0 if tree.shared else tree.n_slices):
        piece = tree.slices[at]
        rows, drawn, first = row_order(piece, node.depth), piece.drawn, address(piece.bins)
        if _group_pitch(tree) > 1:
            first, pitch = address(piece.tiles), 1
        for k in range(row_range(node, at)[0], row_range(node, at)[1]):
            pairs[count], bins[count] = drawn[rows[k]], first + int64(rows[k]) * pitch
            count += 1
    return count


@inner
def _sum_root(tree: Tree, root: OpenNode, own: Scratch) -> None:
    """Every other node has its sums from its parent's split."""
    sums = node_sums(tree, root.number)
    sums[COUNT] = _gather_rows(tree, root, own) if root.kind == SMALL else 0
    for k in range(sums[COUNT]):
        gradient, hessian = own.small_pairs[k] >> HESSIAN_BITS, own.small_pairs[k] & HESSIAN_MASK
        sums[HESSIAN] += hessian
        sums[GRADIENT + gradient * (tree.n_classes > 0)] += hessian if tree.n_classes else gradient
    for channel in range(0 if root.kind == SMALL else tree.channels):
        for cell in range(tree.group_cells[1]):
            sums[channel] += as_words(root.histogram)[channel * tree.n_cells + cell]


@inner
def _add_small(tree: Tree, feature: Feature, own: Scratch, n_rows: int) -> None:
    """Add a small node's rows to the cells of a feature's group."""
    pairs, bins, pitch = own.small_pairs, own.small_bins, tree.small_pitch
    byte = feature.group * _group_pitch(tree)
    cells, by_class = advance(own.small_cells, feature.scratch_cell), tree.n_classes > 0
    for k in range(n_rows):
        cell = advance(cells, as_bytes(bins[k])[byte])
        gradient, hessian = pairs[k] >> HESSIAN_BITS, pairs[k] & HESSIAN_MASK
        cell[COUNT] += 1
        cell[HESSIAN * pitch] += hessian
        if by_class:
            cell[(GRADIENT + gradient) * pitch] += hessian
        else:
            cell[GRADIENT * pitch] += gradient


@inner
def _clear_small(tree: Tree, feature: Feature, own: Scratch, n_rows: int, n_channels: int) -> None:
    """By channels or by rows, whichever is less work."""
    cells, pitch, group = (
        advance(own.small_cells, feature.scratch_cell),
        tree.small_pitch,
        feature.group,
    )
    size = tree.group_cells[group + 1] - tree.group_cells[group]
    if (size + 32) * (GRADIENT + n_channels) < 16 * n_rows:
        for k in range(-GRADIENT, n_channels):
            clear_words(advance(cells, (own.channels[k] if k >= 0 else k + GRADIENT) * pitch), size)
        return
    pairs, bins, class_pitch = own.small_pairs, own.small_bins, pitch * (tree.n_classes > 0)
    byte = group * _group_pitch(tree)
    for k in range(n_rows):
        cell = advance(cells, as_bytes(bins[k])[byte])
        cell[COUNT] = cell[HESSIAN * pitch] = 0
        cell[GRADIENT * pitch + (pairs[k] >> HESSIAN_BITS) * class_pitch] = 0


@inner
def _clear_cell(cell: Words, pitch: int, channels: Words, n_channels: int) -> None:
    cell[COUNT] = cell[HESSIAN * pitch] = 0
    for k in range(n_channels):
        cell[channels[k] * pitch] = 0


@inner
def _fill_default_bin(feature: Feature, column: tuple[Any, ...], channels: Words) -> bool:
    """Give a bundled feature's default bin what the others leave, unless that is every row."""
    (cells, pitch, sums, n_channels), default = column, feature.default_bin
    for k in range(-GRADIENT, n_channels):
        channel = channels[k] if k >= 0 else k + GRADIENT
        own = advance(cells, channel * pitch)
        others, b = -own[default], feature.n_bins
        while b:
            others, b = others + own[b - 1], b - 1
        if channel == COUNT and not others:
            return False
        own[default] = sums[channel] - others
    return True


@inner
def _shuffled(turn: int, count: int, key: int) -> int:
    """A permutation of the features: scramble a few bits, again until they name one."""
    bits = 1
    while 1 << bits < count:
        bits += 1
    mask, x = (1 << bits) - 1, turn
    while True:
        for step in range(4):
            part = key >> 16 * step & 0xFFFF
            x = (x * (part >> 7 | 1) + part) & mask
            x ^= x >> (bits + 1) // 2
        if x < count:
            return x


@inner
def _search_feature(
    tree: Tree, node: OpenNode, number: int, column: tuple[Any, ...], own: Scratch,
    best: Candidate, controls: bool | None,
) -> bool:  # fmt: skip
    """Improve on the best candidate if this feature can. Returns whether it varies in the node."""
    (cells, pitch, sums, _), feature = column, tree.features[number]
    n_bins, has_missing = feature.n_bins, cells[0] != 0 and not feature.categorical
    screened = not (tree.n_classes or feature.categorical) and best.score > 0
    screened &= n_bins < _SCREENED_BINS_A_ROW * sums[COUNT]
    # Bit 0 is for missing values on the left, and bit 1 for the right.
    sides = 3 if has_missing else 1
    for skipped in range(1 + has_missing if screened else 0):
        limits = tree.min_samples_leaf, tree.l2, best.score
        if not may_beat(advance(cells, skipped), pitch, n_bins - skipped, sums, *limits):
            sides ^= 1 << skipped
    if not sides and tree.max_features == tree.n_features:
        return False  # where every feature is searched, none need be counted

    order, n_occupied = own.occupied, list_occupied(cells, n_bins, own.occupied)
    if n_occupied < 2:
        return False
    handicap = 0.0
    if feature.categorical:
        _order_levels(tree, column, own, n_occupied)
        order = own.ordered
        handicap = (
            tree.level_cost * float64(n_occupied - 2) * (float64(sums[HESSIAN]) + 2 * tree.l2)
        )
    for skipped in range(2):
        if sides >> skipped & 1:
            bins = order, skipped, int64(has_missing), n_occupied
            if controls is None:
                score, last = _best_cut(tree, column, bins, own)
            else:
                score, last = best_general_cut(tree, node, number, column, bins, own)
            if score - handicap > best.score and (score > handicap or not handicap):
                best.score, best.feature = score - handicap, number
                _record(tree, feature, column, bins, last, own, best)
    return True


@inner
def _order_levels(tree: Tree, column: tuple[Any, ...], own: Scratch, count: int) -> None:
    """Order the occupied levels by their smoothed mean, and equal ones by number."""
    (cells, pitch, sums, n_channels), means, heaviest = column, own.means, own.channels[0]
    for k in range(1, n_channels):
        heaviest = own.channels[k] if sums[own.channels[k]] > sums[heaviest] else heaviest
    centre = float64(sums[heaviest]) / float64(sums[HESSIAN])
    prior = tree.cat_smooth * float64(sums[HESSIAN]) / float64(sums[COUNT])
    for k in range(count):
        cell = advance(cells, own.occupied[k])
        hessian = float64(cell[HESSIAN * pitch])
        means[k] = (float64(cell[heaviest * pitch]) - hessian * centre) / (hessian + prior)
    for k in range(count):
        own.ordered[rank_among(means, count, k)] = own.occupied[k]


@inner
def _best_cut(
    tree: Tree, column: tuple[Any, ...], bins: tuple[Any, ...], own: Scratch
) -> tuple[float, int]:
    """The best score with the ordered bins from `first` to some last one on the left, and that last
    one, which is not before `earliest`."""
    (cells, pitch, sums, n_channels), (order, first, earliest, count) = column, bins
    min_rows, min_hessian, l2 = tree.min_samples_leaf, tree.min_child_hessian, tree.l2
    channels, running = own.channels, own.running
    best, last, rows, hessian, gradient = -1.0, 0, 0, 0, 0
    all_rows, all_hessian, all_gradient = sums[COUNT], sums[HESSIAN], sums[channels[0]]
    gradients = advance(cells, channels[0] * pitch)
    clear_words(running, 8)
    if n_channels > 8:
        clear_words(running, n_channels)
    for k in range(first, count):
        at = order[k]
        rows, hessian = rows + cells[at], hessian + cells[HESSIAN * pitch + at]
        gradient += gradients[at]
        if all_rows - rows < min_rows:
            break
        left, right = float64(hessian), float64(all_hessian - hessian)
        a, b = left + l2, right + l2
        gap = float64(gradient) * b - float64(all_gradient - gradient) * a
        square, c = gap * gap, 1
        while c < n_channels:
            running[c] += cells[channels[c] * pitch + at]
            gap = float64(running[c]) * b - float64(sums[channels[c]] - running[c]) * a
            square, c = square + gap * gap, c + 1
        score = square / (a * b)
        allowed = (k >= earliest) & (rows >= min_rows) & (min(left, right) >= min_hessian)
        better = allowed & (score > best)
        best, last = score if better else best, k if better else last
    return best, last


@inner
def _record(
    tree: Tree, feature: Feature, column: tuple[Any, ...], bins: tuple[Any, ...], last: int,
    own: Scratch, best: Candidate,
) -> None:  # fmt: skip
    """Note a cut's left sums, of the channels that the node has, and its rule."""
    (cells, pitch, sums, n_channels), (order, first, has_missing, count) = column, bins
    mask, left = advance(as_words(best), CANDIDATE_MASK), advance(as_words(best), CANDIDATE_FIELDS)
    for c in range(-GRADIENT, n_channels):
        channel, total, k = own.channels[c] if c >= 0 else c + GRADIENT, 0, first
        while k <= last:
            total, k = total + cells[channel * pitch + order[k]], k + 1
        left[channel] = total
    unseen_right = 2 * left[HESSIAN] < sums[HESSIAN]
    if not feature.categorical:
        threshold = (order[last] + order[last + 1] - 1) // 2 if last + 1 < count else BINS - 1
        best.rule = 2 * threshold + (first if has_missing else unseen_right)
        return
    best.rule = CATEGORY_RULE
    for word in range(BINS // 64):
        mask[word] = -int64(unseen_right)
    for k in range(count):
        mask[order[k] >> 6] ^= int64((k > last) != unseen_right) << (order[k] & 63)
