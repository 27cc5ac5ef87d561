"""Finding an op's twin, in the module named like the op's own."""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from gpugnok.arrays import Array, DType
from gpugnok.fallback import twins
from gpugnok.ops.base import Op, Rounds


def twin(op: Op, width: int, dtype: DType) -> twins.Twin:
    home = f"gpugnok.fallback.{op.topic}"
    # Another thread may be half-way through the module; importing it again waits for that thread.
    if home in sys.modules or type(op) not in twins.twin.registry:
        import_module(home)
    return twins.twin(op, width, dtype)


def twin_rounds(op: Rounds[Any], chunk: twins.Chunk) -> Iterator[Array]:
    import_module(f"gpugnok.fallback.{op.topic}")
    return twins.twin_rounds(op, chunk)
