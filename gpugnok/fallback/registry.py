"""Finding an op's twin, in the module named like the op's own."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from gpugnok.arrays import Array, DType
from gpugnok.fallback import twins
from gpugnok.ops.base import Op, Rounds


def twin(op: Op, width: int, dtype: DType) -> twins.Twin:
    if type(op) not in twins.twin.registry:
        import_module(f"gpugnok.fallback.{op.topic}")
    return twins.twin(op, width, dtype)


def twin_rounds(op: Rounds[Any], chunk: twins.Chunk) -> Iterator[Array]:
    import_module(f"gpugnok.fallback.{op.topic}")
    return twins.twin_rounds(op, chunk)
