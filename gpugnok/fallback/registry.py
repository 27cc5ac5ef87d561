"""Finding an op's twin, in the module named like the op's own."""

from importlib import import_module

from gpugnok.arrays import DType
from gpugnok.fallback import twins
from gpugnok.ops.base import Op


def twin(op: Op, width: int, dtype: DType) -> twins.Twin:
    if type(op) not in twins.twin.registry:
        import_module(f"gpugnok.fallback.{op.topic}")
    return twins.twin(op, width, dtype)
