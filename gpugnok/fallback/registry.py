"""Finding an op's twin, in the module named like the op's own."""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

from gpugnok.arrays import Array, DType
from gpugnok.fallback import twins
from gpugnok.ops.base import Op, Rounds


def twin(op: Op, width: int, dtype: DType) -> twins.Twin:
    kind: type = type(op)
    return _maker(kind, op.topic)(op, width, dtype)


@cache
def _maker(kind: type, topic: str) -> Callable[[Op, int, DType], twins.Twin]:
    home = f"gpugnok.fallback.{topic}"
    # Another thread may be half-way through the module; importing it again waits for that thread.
    if home in sys.modules or kind not in twins.twin.registry:
        import_module(home)
    return twins.twin.dispatch(kind)


def twin_rounds(op: Rounds[Any], chunk: twins.Chunk) -> Iterator[Array]:
    import_module(f"gpugnok.fallback.{op.topic}")
    return twins.twin_rounds(op, chunk)
