"""Batched matrix products through cuBLAS."""

import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime.device import Matrices

_ONE_AND_ZERO = {np.dtype(kind): np.array([1, 0], kind) for kind in (np.float32, np.float64)}


@cache
def library() -> Any:
    """CuPy's bindings."""
    from cupy_backends.cuda.libs import cublas

    return cublas


class Handle:
    """For one stream: cuBLAS promises the same bits only if streams share no workspace."""

    def __init__(self) -> None:
        self._pointer: int | None = None

    def multiply(self, out: Matrices, left: Matrices, right: Matrices, batch: int) -> None:
        """On CuPy's current device and stream, which must be the same at every call."""
        device, dtype = out.buffer.device.name, out.buffer.dtype
        try:
            cublas = library()
        except ImportError as error:
            raise DeviceFault("bug", device, f"cuBLAS does not load: {error}") from None
        product = cublas.sgemmStridedBatched if dtype == np.float32 else cublas.dgemmStridedBatched
        one = _ONE_AND_ZERO[dtype].ctypes.data
        zero = one + dtype.itemsize

        # cuBLAS reads a row-major matrix as its transpose, so it is asked for outᵀ = rightᵀ leftᵀ.
        turns = (cublas.CUBLAS_OP_T if m.transposed else cublas.CUBLAS_OP_N for m in (right, left))
        sizes = out.shape[1], out.shape[0], left.used_shape[1]
        operands = one, *_place(right), *_place(left), zero, *_place(out)
        try:
            if self._pointer is None:
                self._pointer = cublas.create()
                weakref.finalize(self, _destroy, self._pointer).atexit = False
            product(self._pointer, *turns, *sizes, *operands, batch)
        except cublas.CUBLASError as error:
            # Statuses 1 and 3, a handle or a workspace that could not be made, mean a full card.
            full = error.status in (1, 3)
            raise DeviceFault("oom" if full else "bug", device, str(error)) from None


def _place(part: Matrices) -> tuple[int, int, int]:
    return part.buffer.address, part.pitch, part.stride


def _destroy(pointer: int) -> None:
    with suppress(library().CUBLASError):  # the card may have been lost
        library().destroy(pointer)
