"""Under a limit on leaves, the queue of split nodes is a binary heap by gain."""

from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.structs import as_doubles, as_words, clear_words
from gpugnok.fallback.tree.state import GAIN, Tree, open_node, record
from gpugnok.ops.tree.growth import SPLIT_WORDS


@inner
def _precedes(tree: Tree, one: int, other: int) -> bool:
    a, b = open_node(tree, tree.queue, one).number, open_node(tree, tree.queue, other).number
    gain, rival = as_doubles(record(tree, a))[GAIN], as_doubles(record(tree, b))[GAIN]
    return bool(gain > rival or (gain == rival and a < b))


@inner
def _swap(tree: Tree, one: int, other: int) -> None:
    a, b = as_words(open_node(tree, tree.queue, one)), as_words(open_node(tree, tree.queue, other))
    word = tree.open_words
    while word:
        word -= 1
        a[word], b[word] = b[word], a[word]


@inner
def push_last(tree: Tree) -> None:
    """Take the queue's last node into the heap."""
    at = tree.queue_tail - 1
    while tree.max_leaves and at and _precedes(tree, at, (at - 1) >> 1):
        _swap(tree, at, (at - 1) >> 1)
        at = (at - 1) >> 1


@inner
def pop_to_last(tree: Tree) -> None:
    """Take the best split out of the heap, to the queue's last place. If it is the tree's last,
    undo the others."""
    if not tree.max_leaves:
        return
    at = size = tree.queue_tail - 1
    child = tree.queue_head
    while True:
        _swap(tree, at, child)
        at, child = child, 2 * child + 1
        child += child + 1 < size and _precedes(tree, child + 1, child)
        if child >= size or not _precedes(tree, child, at):
            break
    best = open_node(tree, tree.queue, size)
    tree.n_leaves, tree.depth = tree.n_leaves + 1, max(tree.depth, best.depth + 1)
    if tree.n_leaves == tree.max_leaves:
        for at in range(size):
            clear_words(record(tree, open_node(tree, tree.queue, at).number), SPLIT_WORDS)
        tree.n_nodes, tree.queue_head, best.searched = 2 * tree.n_leaves - 1, size, 0
