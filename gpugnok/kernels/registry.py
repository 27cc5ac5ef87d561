"""Finding an op's launcher, in the module named like the op's own."""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from gpugnok.kernels import launching
from gpugnok.kernels.runtime import Buffer
from gpugnok.ops.base import Op, Rounds


def launch(op: Op, on: launching.DevicePass) -> int:
    home = f"gpugnok.kernels.{op.topic}"
    # Another thread may be half-way through the module; importing it again waits for that thread.
    if home in sys.modules or type(op) not in launching.launch.registry:
        import_module(home)
    return launching.launch(op, on)


def launch_rounds(op: Rounds[Any], on: launching.DevicePass) -> Iterator[Buffer]:
    import_module(f"gpugnok.kernels.{op.topic}")
    return launching.launch_rounds(op, on)
