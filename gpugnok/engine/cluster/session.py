"""A fit, or a user's function, on one worker.

Each has a thread of its own. One that waits for another worker therefore holds up no other, and
those that share workers cannot deadlock, in whatever order their calls arrive.
"""

import asyncio
import pickle
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from gpugnok.arrays import Array
from gpugnok.config import config_context
from gpugnok.engine.cluster.messages import Answer, Wire
from gpugnok.engine.cluster.peers import Aborted, Mailbox, Peers
from gpugnok.engine.cluster.ranks import RankFailure, Worker, free_port, run_ranks
from gpugnok.engine.cluster.shard_store import Layout, ShardStore
from gpugnok.engine.cluster.worker_fit import WorkerFit
from gpugnok.engine.progress import Callback, with_callback
from gpugnok.errors import DeviceError, InputError, TrainingCancelled


def serve(method: Callable[[str], Any], defaults: Mapping[str, Any], payload: bytes) -> Answer:
    """Run commands in order. The last one's result goes back, or the first error."""
    result = None
    try:
        settings, commands = pickle.loads(payload)
        if "temp_directory" in settings and not Path(settings["temp_directory"]).is_dir():
            del settings["temp_directory"]  # the folder exists only on the client
        with config_context(**{**defaults, **settings}):
            for name, *arguments in commands:
                result = method(name)(*arguments)
        return Answer.of(result)
    except Exception as error:
        if not isinstance(error, InputError | DeviceError):
            error.add_note(traceback.format_exc())
        try:
            return Answer.of(error)
        except Exception:  # it cannot be pickled, and the client would wait for ever
            return Answer.of(RuntimeError("".join(traceback.format_exception(error))))


class Session:
    """`answer` and `abort` belong to the worker's event loop."""

    def __init__(
        self, name: str, store: ShardStore, wire: Wire, defaults: Mapping[str, Any]
    ) -> None:
        self.mailbox = Mailbox()
        self._name, self._store, self._wire, self._defaults = name, store, wire, defaults
        self._fit: WorkerFit | None = None
        self._answer: Future[Answer] = Future()
        self._patience: asyncio.TimerHandle | None = None
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._ended: Future[None] = Future()
        # A daemon, as neither NCCL nor a user's function may keep the worker from ending.
        threading.Thread(target=self._work, name="gpugnok-session", daemon=True).start()

    async def answer(self, payload: bytes) -> Answer:
        self._answer, self.mailbox.working = Future(), True
        self._jobs.put(partial(self._serve, payload, self._answer))
        try:
            return await asyncio.wrap_future(self._answer)
        finally:
            self._answer = Future()

    def abort(self, seconds: float) -> None:
        """Stop its work. If that takes longer than this, the client is answered without it."""
        self.mailbox.abort()
        self._patience = self._patience or self._wire.loop.call_later(seconds, self._give_up)

    def close(self) -> Future[None]:
        """The future ends once the workspace is free."""
        self.mailbox.abort()
        if self._patience is not None:
            self._patience.cancel()
        self._give_up()
        self._jobs.put(None)
        return self._ended

    def _give_up(self) -> None:
        with suppress(InvalidStateError):
            self._answer.set_result(Answer.of(Aborted("the run was stopped")))

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job
        if self._fit is not None:
            self._fit.close()
            self._fit = None
        self._store.trim()
        self._ended.set_result(None)

    def _serve(self, payload: bytes, into: Future[Answer]) -> None:
        with with_callback(Callback(cancel=self.mailbox.cancel)):
            answer = serve(lambda name: partial(self._command, name), self._defaults, payload)
        self.mailbox.working = False
        with suppress(InvalidStateError):
            into.set_result(answer)

    def _command(self, name: str, *arguments: Any) -> Any:
        self.mailbox.check()
        try:
            return getattr(self._fit or self, name)(*arguments)
        except TrainingCancelled:
            self.mailbox.check()  # it knows the cause
            raise

    def _peers(self, rank: int, workers: list[str]) -> Peers:
        return Peers(rank, workers, self.mailbox, self._name, self._wire)

    def open_fit(self, layout: Layout, memory_mode: int, nccl: bool) -> None:
        """Later commands are the fit's."""
        peers = self._peers(layout.workers.index(self._wire.address), layout.workers)
        self._fit = WorkerFit(self._store.placement(layout), layout, peers, memory_mode, nccl)

    def rendezvous(self) -> tuple[str, int]:
        from distributed.comm import get_address_host

        return free_port(get_address_host(self._wire.address))

    def run_function(
        self,
        function: bytes,
        layout: Layout,
        targets: Mapping[int, Array | None],
        rendezvous: tuple[str, int],
    ) -> dict[int, bytes]:
        """The pickled result of each of this worker's ranks, which are the keys of `targets`."""
        import cloudpickle

        def call(worker: Worker) -> bytes:
            """An exception's frames form cycles, which must not keep rows on a device."""
            try:
                return bytes(cloudpickle.dumps(pickle.loads(function)(worker)))
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                worker._release_rows()

        owners, placement = layout.shard_map.owners, self._store.placement(layout)
        addresses = [owner.worker for owner in owners]
        workers = [
            Worker(placement, owners[rank].device, y, self._peers(rank, addresses), rendezvous)
            for rank, y in targets.items()
        ]
        results, failures = run_ranks(call, workers, self.mailbox)
        for rank, error in failures:
            heading = f"Raised by rank {rank}, on {owners[rank].device} of {self._wire.address}"
            raise RankFailure.of(error, heading)
        return dict(zip(targets, results, strict=True))
