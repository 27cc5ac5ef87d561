"""Running one launch to its end on the emulator's scheduler."""

import ctypes
import itertools
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from gpugnok.arrays import Array, round_up
from gpugnok.forks import freed_at_fork
from gpugnok.kernels.emulator import compiler, requests
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import MAX_THREADS, Kernel

# Pages are touched only as far as a stack grows. The odd size keeps stacks apart in the cache.
_STACK_BYTES = (64 << 10) + 320

#: The scheduler's state is static, so emulated devices do one thing at a time.
lock = freed_at_fork(threading.RLock())

# Launches take turns at running blocks and threads forwards, backwards and shuffled.
_orders = itertools.count()


class KernelError(RuntimeError):
    """A kernel made an illegal access, or misused a barrier."""


class _Launch(ctypes.Structure):
    """Mirrors `Launch` in machine.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("entry", "arguments", "regions", "stacks")),
        *((name, ctypes.c_uint64) for name in ("region_count", "stack_bytes", "first_block")),
        *((name, ctypes.c_uint64) for name in ("blocks", "threads", "shared_bytes", "order")),
        ("error", ctypes.c_char * 256),
    )


@cache
def _stacks() -> Array:
    return np.empty(MAX_THREADS * _STACK_BYTES + 16, np.uint8)


def execute(
    kernel: Kernel,
    blocks: int,
    arguments: Sequence[Any],
    touches: Sequence[Buffer],
    first_block: int = 0,
) -> int:
    """Run a kernel that may touch only these buffers. Gives the bytes that it read from them.

    Blocks before `first_block` are left out, so that a test can reach the end of a huge table.
    """
    counts = list(requests.active)
    library = compiler.load(kernel, bool(counts))
    words = np.frombuffer(b"".join(a.tobytes().ljust(8, b"\0") for a in arguments), np.uint64)
    regions = np.array([(b.address, b.nbytes, 0) for b in touches], np.uint64).reshape(-1, 3)
    with lock:
        launch = _Launch(
            ctypes.cast(library.run_kernel, ctypes.c_void_p),
            words.ctypes.data,
            regions.ctypes.data,
            round_up(_stacks().ctypes.data, 16),
            len(regions),
            _STACK_BYTES,
            first_block,
            blocks,
            kernel.threads,
            kernel.shared_bytes,
            next(_orders),
        )
        library.run_launch(ctypes.byref(launch))
        if counts:
            sites = requests.take_sites(library)
            for each in counts:
                each.launches.append((kernel, sites))
    if launch.error:
        raise KernelError(f"{kernel.name}: {launch.error.decode()}")
    return int(regions[:, 2].sum())
