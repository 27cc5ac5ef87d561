"""A pass whose launches are checked and packed once, and then repeated with new parameters."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from gpugnok.arrays import Array, round_up
from gpugnok.kernels.runtime.device import ALIGNMENT, Buffer, Launch
from gpugnok.kernels.runtime.workspace import Loan, Workspace

_BYTE = np.dtype(np.uint8)


class Recording:
    """It keeps every buffer that its launches touch, so their addresses stay good."""

    def __init__(
        self, workspace: Workspace, parameters: Sequence[Array], n_accumulators: int
    ) -> None:
        starts, size = [], 0
        for array in parameters:
            starts.append(round_up(size, ALIGNMENT))
            size = starts[-1] + array.nbytes
        self.accumulators = workspace.take(n_accumulators, np.uint64)
        self.batch = workspace.take(round_up(size, 8) // 8, np.uint64).view(_BYTE).part(0, size)
        self.outbox = self.batch.device.pinned(max(size, 1))
        self.nbytes = sum(array.nbytes for array in parameters)
        places = list(zip(starts, parameters, strict=True))
        #: Each parameter's place on the device, and in the pinned outbox.
        self.buffers = [self.batch.part(at, at + a.nbytes).view(a.dtype) for at, a in places]
        self._slots = [self.outbox.data[at : at + a.nbytes] for at, a in places]
        #: A buffer stands for zeroing it.
        self.work: list[Launch | Buffer] = [self.accumulators]
        self.kernel_names: list[str] = []
        self.passes = 0
        self.play: Callable[[], None] = lambda: None
        self._last: Callable[[], Loan | None] = lambda: None

    def load(self, parameters: Sequence[Array]) -> Buffer | None:
        """Write the next parameters, and return the buffer for their accumulators.

        Return None while the last accumulators are in use, by their reader or by the stream.
        """
        if self._last() is not None:
            return None
        for at, slot in enumerate(self._slots):
            slot[:] = parameters[at].tobytes()
        loan, own = Loan(), self.accumulators
        loan.memory = self
        self._last = weakref.ref(loan)
        return Buffer(own.device, own.address, own.size, own.dtype, loan)
