"""Finding an op's launcher, in the module named like the op's own."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from gpugnok.kernels import launching
from gpugnok.kernels.runtime import Buffer
from gpugnok.ops.base import Op, Rounds


def launch(op: Op, on: launching.DevicePass) -> int:
    if type(op) not in launching.launch.registry:
        import_module(f"gpugnok.kernels.{op.topic}")
    return launching.launch(op, on)


def launch_rounds(op: Rounds[Any], on: launching.DevicePass) -> Iterator[Buffer]:
    import_module(f"gpugnok.kernels.{op.topic}")
    return launching.launch_rounds(op, on)
