"""Batched matrix products through cuBLAS, on CuPy's current device and stream."""

from functools import cache
from typing import Any

import numpy as np

from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime import Matrices


@cache
def library() -> tuple[Any, Any]:
    """CuPy's bindings, and the function that gives this thread's handle for the current device."""
    from cupy.cuda.device import get_cublas_handle
    from cupy_backends.cuda.libs import cublas

    return cublas, get_cublas_handle


def multiply(out: Matrices, left: Matrices, right: Matrices, batch: int) -> None:
    device, dtype = out.buffer.device.name, out.buffer.dtype
    try:
        cublas, handle = library()
    except ImportError as error:
        raise DeviceFault("bug", device, f"cuBLAS does not load: {error}") from None
    product = cublas.sgemmStridedBatched if dtype == np.float32 else cublas.dgemmStridedBatched
    one_and_zero = np.array([1, 0], dtype)
    one, zero = one_and_zero.ctypes.data, one_and_zero[1:].ctypes.data

    def place(part: Matrices) -> tuple[int, int, int]:
        return part.buffer.address, part.pitch, part.stride

    # cuBLAS reads a row-major matrix as its transpose, so it is asked for outᵀ = rightᵀ × leftᵀ.
    turns = (cublas.CUBLAS_OP_T if m.transposed else cublas.CUBLAS_OP_N for m in (right, left))
    sizes = out.shape[1], out.shape[0], left.used_shape[1]
    try:
        product(
            handle(), *turns, *sizes, one, *place(right), *place(left), zero, *place(out), batch
        )
    except cublas.CUBLASError as error:
        # Statuses 1 and 3, a handle or a workspace that could not be made, mean a full card.
        raise DeviceFault("oom" if error.status in (1, 3) else "bug", device, str(error)) from None
