"""Working arrays for the CPU kernels, shaped for vector loads."""

import ctypes
import math

import numpy as np

from gpugnok.arrays import Array, DType, round_up
from gpugnok.fallback.runtime.simd import CACHE_LINE_BYTES, REGISTER_BYTES


def padded_width(width: int, dtype: DType) -> int:
    """`width`, rounded up to whole pairs of registers."""
    return round_up(width, 2 * REGISTER_BYTES // dtype.itemsize)


def aligned_zeros(shape: tuple[int, ...], dtype: DType | type) -> Array:
    """Zeros that begin a cache line, so that no vector straddles two."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(nbytes + CACHE_LINE_BYTES, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % CACHE_LINE_BYTES
    return np.ndarray(shape, dtype, memory, start)


def padded(values: Array, shape: tuple[int, ...]) -> Array:
    """An aligned copy of `values` in the first corner of zeros of this shape."""
    result = aligned_zeros(shape, values.dtype)
    result[tuple(map(slice, values.shape))] = values
    return result
