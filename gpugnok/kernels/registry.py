"""Finding an op's launcher, in the module named like the op's own."""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

from gpugnok.kernels import launching
from gpugnok.kernels.runtime import Buffer
from gpugnok.ops.base import Op, Rounds

Launcher = Callable[[Op, launching.DevicePass], int]


def launcher(op: Op) -> Launcher:
    kind: type = type(op)
    return _launcher(kind, op.topic)


@cache
def _launcher(kind: type, topic: str) -> Launcher:
    home = f"gpugnok.kernels.{topic}"
    # Another thread may be half-way through the module; importing it again waits for that thread.
    if home in sys.modules or kind not in launching.launch.registry:
        import_module(home)
    return launching.launch.dispatch(kind)


def launch_rounds(op: Rounds[Any], on: launching.DevicePass) -> Iterator[Buffer]:
    import_module(f"gpugnok.kernels.{op.topic}")
    return launching.launch_rounds(op, on)
