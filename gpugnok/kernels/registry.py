"""Finding an op's launcher, in the module named like the op's own."""

from importlib import import_module

from gpugnok.kernels import launching
from gpugnok.ops.base import Op


def launch(op: Op, on: launching.DevicePass) -> int:
    if type(op) not in launching.launch.registry:
        import_module(f"gpugnok.kernels.{op.topic}")
    return launching.launch(op, on)
