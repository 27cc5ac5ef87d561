"""cuBLAS: handles, and batched products computed by NumPy."""

from dataclasses import dataclass

import numpy as np

from tests.support.software_driver.entry_points import (
    Address,
    Handle,
    Int,
    IntOut,
    Long,
    SizeOut,
    entry_point,
)
from tests.support.software_driver.machine import Card, Mark, machine

_INVALID_VALUE, _EXECUTION_FAILED = 7, 13


@dataclass
class _Context:
    card: Card
    stream: int = 0
    #: The end of the last product that used its workspace.
    last_use: Mark | None = None


#: Products queued while another stream could still be using their handle's workspace. NVIDIA
#: does not promise the same bits for those.
overlaps = []


@entry_point
def cublasCreate_v2(handle: SizeOut):
    handle[0] = machine.register(_Context(machine.card))


@entry_point
def cublasDestroy_v2(handle: Handle):
    del machine.objects[handle]


@entry_point
def cublasGetVersion_v2(handle: Handle, version: IntOut):
    version[0] = 130000


@entry_point
def cublasSetStream_v2(handle: Handle, stream: Handle):
    machine.objects[handle].stream = stream


def _batched_product(dtype):
    scalar, size = np.ctypeslib.as_ctypes_type(dtype), np.dtype(dtype).itemsize

    def gemm(
        handle: Handle,
        transpose_a: Int,
        transpose_b: Int,
        m: Int,
        n: Int,
        k: Int,
        alpha: Address,
        a: Address,
        lda: Int,
        stride_a: Long,
        b: Address,
        ldb: Int,
        stride_b: Long,
        beta: Address,
        c: Address,
        ldc: Int,
        stride_c: Long,
        batch: Int,
    ):
        """C = op(A) op(B), of column-major matrices."""
        context = machine.objects[handle]
        stream = machine.stream(context.stream)
        if stream.card.sticky_status or not context.card is stream.card is machine.card:
            return _EXECUTION_FAILED
        if lda < (k if transpose_a else m) or ldb < (n if transpose_b else k) or ldc < m:
            return _INVALID_VALUE
        assert (scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0)

        def matrices(address, leading, stride, shape, transposed=False):
            block = machine.block_at(address)
            assert block.card is stream.card
            steps = (leading, 1) if transposed else (1, leading)
            strides = [step * size for step in (stride, *steps)]
            offset = address - block.address
            return np.ndarray((batch, *shape), dtype, block.content, offset, strides)

        left = matrices(a, lda, stride_a, (m, k), transpose_a)
        right = matrices(b, ldb, stride_b, (k, n), transpose_b)
        out = matrices(c, ldc, stride_c, (m, n))

        def run():
            with np.errstate(all="ignore"):
                out.mT[:] = right.mT @ left.mT  # row-major, which gives the emulator's bits

        stream.submit(run)
        before, context.last_use = context.last_use, stream.mark()
        if before and before.stream is not stream and before.reached_at is None:
            overlaps.append(handle)
        return 0

    return gemm


entry_point(_batched_product(np.float32), "cublasSgemmStridedBatched")
entry_point(_batched_product(np.float64), "cublasDgemmStridedBatched")
