"""A user's function beside the rows of each device in this process, with a thread for each."""

import contextvars
import pickle
import socket
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.cluster.peers import MERGES, Aborted, Mailbox, PeerLost, Peers
from gpugnok.engine.placement import Placement
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.engine.source import in_steps
from gpugnok.errors import InputError
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.stream import Stream, Traffic
from gpugnok.ops.common.sparse import Csr

#: After a failure, the other ranks are waited for this long. A thread cannot be killed.
PATIENCE_SECONDS = 1.0
_POLL_SECONDS = 0.1


class Worker:
    """What the function of `gpugnok.run` is given. Its attributes are described there."""

    def __init__(
        self,
        placement: Placement,
        device: str,
        y: Array | None,
        peers: Peers,
        rendezvous: tuple[str, int],
    ) -> None:
        self.rank, self.world_size = peers.rank, peers.size
        self.device, self.rendezvous = device, rendezvous
        self._placement, self._y, self._peers = placement, y, peers
        self._device = next((own for own in placement.devices if own.name == device), None)
        self._runs = [run for run in placement.runs if run.device == device]
        self._on_gpu = device.startswith("cuda")

    def __repr__(self) -> str:
        return f"<Worker of rank {self.rank} of {self.world_size} on {self.device}>"

    @property
    def cancelled(self) -> bool:
        return self._peers.mailbox.cancel.is_set()

    @cached_property
    def X(self) -> Any:
        source = self._placement.source
        if (rows := source.sparse) is None:
            return self._table("rows", source.width)
        from scipy.sparse import csr_matrix

        own = Csr.stacked([rows[run.start : run.stop] for run in self._runs])
        matrix = csr_matrix(own[::-1], (own.rows, source.width), copy=True)
        if self._on_gpu:
            from cupyx.scipy import sparse

            return sparse.csr_matrix(matrix)
        return matrix

    @cached_property
    def y(self) -> Any:
        on_gpu = self._on_gpu and self._y is not None and self._y.dtype.kind in "biuf"
        return _to_gpu(self._y) if on_gpu else self._y

    @cached_property
    def sample_weight(self) -> Any:
        return None if self._placement.weights is None else self._table("weights")

    def allreduce(self, array: Any, op: str = "sum") -> Any:
        if op not in MERGES:
            raise InputError(f"op must be 'sum', 'max' or 'min', not {op!r}")
        on_gpu = type(array).__module__.startswith("cupy")
        values = np.array(array.get() if on_gpu else array, order="C")
        if values.dtype.kind not in "biuf":
            raise InputError(f"allreduce takes real numbers, not {values.dtype}")
        values = values.astype(np.int64) if values.dtype == bool and op == "sum" else values
        self._peers.all_reduce(values, op)
        return _to_gpu(values) if on_gpu else values[()]

    def _release_rows(self) -> None:
        for name in ("_placement", "_y", "X", "y", "sample_weight"):
            vars(self).pop(name, None)

    def _table(self, name: str, *shape: int) -> Any:
        """Read-only on the host. CuPy has no such arrays, so a device gets a copy of its rows."""
        table, count = self._placement.tables[name], sum(run.rows for run in self._runs)
        if self._device is not None:
            exported = self._device_copy(name, (count, *shape))
            return exported if self._on_gpu else exported.get()
        host, spans = table.on_host(Traffic()), self._placement.spans
        if host.in_place is not None and len(spans) == 1:
            values = host.in_place[slice(*spans[0])].view()
        else:
            values, top = np.empty((count, table.width), table.dtype), 0
            for span in spans:
                for _, rows in in_steps(host, table, *span):
                    values[top : top + len(rows)] = rows.reshape(len(rows), -1)
                    top += len(rows)
        values.flags.writeable = False
        return values.reshape(count, *shape)

    def _device_copy(self, name: str, shape: tuple[int, ...]) -> Any:
        placement, width = self._placement, self._placement.tables[name].width
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(Stream(d, Traffic()))) for d in placement.devices
            ]
            stored = placement.make_resident(streams)[name]
            (stream,) = (own for own in streams if own.device is self._device)
            parts = [
                buffer.part(0, run.rows * width)
                for run, buffer in zip(placement.runs, stored, strict=True)
                if run.device == self.device and isinstance(buffer, Buffer)
            ]
            whole = parts[0] if len(parts) == 1 else stream.concatenate(parts)
            stream.wait()
            return stream.device.export(whole, shape)


class RankFailure(Exception):
    """A rank's exception, on its way from a worker to the client."""

    def __init__(self, heading: str, trace: str, pickled: bytes | None) -> None:
        super().__init__(heading, trace, pickled)
        self.heading, self.trace, self.pickled = heading, trace, pickled

    @classmethod
    def of(cls, error: BaseException, heading: str) -> "RankFailure":
        import cloudpickle

        trace, pickled = "".join(traceback.format_exception(error)), None
        if isinstance(error, Exception):  # a rank's `sys.exit` must not end the client
            with suppress(Exception):
                pickled = cloudpickle.dumps(error)
        return cls(heading, trace, pickled)

    def restored(self) -> BaseException:
        """The exception itself if it survives pickling, with the rank's traceback as a note."""
        error: BaseException = RuntimeError(self.trace.rstrip().rpartition("\n")[2])
        with suppress(Exception):
            error = pickle.loads(self.pickled or b"")
        error.add_note(f"{self.heading}:\n{self.trace}")
        return error


def run_ranks(
    function: Callable[[Worker], Any], workers: Sequence[Worker], mailbox: Mailbox
) -> tuple[list[Any], list[tuple[int, BaseException]]]:
    """The ranks' results; or else those that raised, in order of time, with their exceptions."""
    results: list[Any] = [None] * len(workers)
    failures: list[tuple[int, BaseException]] = []
    ends = [futures.Future[None]() for _ in workers]

    def call(at: int, worker: Worker) -> None:
        try:
            if worker._device is not None:
                worker._device.select()
            results[at] = function(worker)
            worker._peers.settle()
            mailbox.finished.add(worker.rank)
        except BaseException as error:
            failures.append((worker.rank, error))
            mailbox.abort(partial(PeerLost, *error.args) if isinstance(error, PeerLost) else None)
        ends[at].set_result(None)

    try:
        for at, worker in enumerate(workers):
            arguments, context = (call, at, worker), contextvars.copy_context()
            threading.Thread(None, context.run, "gpugnok-rank", arguments, daemon=True).start()
        while futures.wait(ends, _POLL_SECONDS).not_done and not mailbox.cancel.is_set():
            stop_if_cancelled()
    except BaseException:
        mailbox.abort()
        raise
    finally:
        unfinished = futures.wait(ends, PATIENCE_SECONDS).not_done
    causes = [pair for pair in failures if not isinstance(pair[1], Aborted | PeerLost)]
    if not causes and (failures or unfinished):
        mailbox.check()  # it was aborted, and knows why
    return results, causes


def free_port(host: str) -> tuple[str, int]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]


def _to_gpu(values: Any) -> Any:
    import cupy

    return cupy.asarray(values)
