"""The connection to a cluster: calls on many workers at once, none of which can hang the caller.

Calls go to shard actors, but not through Dask's `Actor` handle, which binds itself to the process's
default client, and whose calls can be neither timed out nor cancelled.
"""

import asyncio
import atexit
import os
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

from gpugnok.engine.cluster.messages import HANDLER, Answer, Request
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.errors import DeviceError, DeviceFault, InputError

Result = TypeVar("Result")

#: Seconds between checks on a worker that has not answered, and for cancellation.
_POLL_SECONDS = 0.2
# The most seconds to wait for a scheduler, or for its first worker.
_MAX_WAIT_SECONDS = 10.0
# A worker that has been silent before must show within this many seconds that it is back.
_RETRY_SECONDS = 1.0

_lock = threading.Lock()
_clients: dict[tuple[int, str], Any] = {}
_silent: set[str] = set()


@dataclass(frozen=True)
class Lost:
    """In place of the answer of a worker that is dead or hung."""

    why: str


class Call(NamedTuple):
    group: str
    requests: Mapping[str, Request]
    #: The actors' futures, which must live until they have answered.
    actors: Sequence[Any]
    #: What the others are sent as soon as one fails or is lost, since they may be waiting for it.
    abort: Request | None = None


def deadline() -> float:
    """The seconds for which a worker may answer nothing, not even a ping."""
    import dask

    return float(dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))


class Link:
    def __init__(self, cluster: Any) -> None:
        """Connect to an address, or use a client. A scheduler out of reach is a `DeviceFault`."""
        try:
            import distributed
        except ModuleNotFoundError:
            raise DeviceError("a cluster needs Dask; run: pip install 'gpugnok[cluster]'") from None
        self.deadline = deadline()
        self._timeout = min(self.deadline, _MAX_WAIT_SECONDS)
        self.client = cluster if isinstance(cluster, distributed.Client) else self._connect(cluster)
        if self.client.status != "running":
            raise DeviceFault("lost", "the cluster", f"its client is {self.client.status}")
        self.name = f"the cluster at {self.client.scheduler.address}"
        self._loop = self.client.loop.asyncio_loop

    def _connect(self, address: str) -> Any:
        import distributed

        with _lock:
            key = os.getpid(), address  # a forked child has none of a client's threads
            if key not in _clients or _clients[key].status != "running":
                try:
                    _clients[key] = _client(address, self._timeout)
                except (OSError, distributed.comm.core.FatalCommClosedError) as error:
                    raise DeviceFault("lost", f"the cluster at {address}", _cause(error)) from None
                except (ValueError, TypeError) as error:
                    raise InputError(f"cluster {address!r} cannot be used: {error}") from None
            return _clients[key]

    def workers(self, wait: bool = False) -> list[str]:
        """The workers that the scheduler lists. With `wait`, wait for there to be one."""
        end = time.monotonic() + self._timeout
        while (listed := self._result(self._listed(self._timeout))) == [] and wait:
            if time.monotonic() > end:
                break
            time.sleep(_POLL_SECONDS)
        if listed is None:
            raise DeviceFault("lost", self.name, "its scheduler does not answer")
        return listed

    def start(self, worker: str, task: Callable[..., Any], *arguments: Any, actor: bool) -> Any:
        """Submit a task. Its result stays on the worker until the future or this process ends."""
        options = {"workers": [worker], "allow_other_workers": False, "pure": False}
        return self.client.submit(task, *arguments, actor=actor, **options)

    def finish(self, futures: Mapping[str, Sequence[Any]]) -> dict[str, Lost]:
        """Wait for tasks, or until a worker is lost, since any of them may need its results.

        A worker that Dask has paused answers pings, but starts no task; so it has a deadline too.
        """
        every = [future for own in futures.values() for future in own]

        async def all_done(worker: str) -> None:
            paused, next_look = 0.0, time.monotonic() + _POLL_SECONDS
            while not all(future.done() for future in every):
                await asyncio.sleep(0.005)
                if time.monotonic() >= next_look:
                    if (running := await self._listed(_POLL_SECONDS, "ncores_running")) is not None:
                        paused = 0.0 if worker in running else paused + _POLL_SECONDS
                    if paused > self.deadline:
                        raise OSError(
                            f"Dask has paused it for {self.deadline:g} s, as it does when a "
                            "worker's memory is nearly full"
                        )
                    next_look = time.monotonic() + _POLL_SECONDS

        async def first_to_end() -> dict[str, Any]:
            tasks = {
                w: asyncio.ensure_future(self._with_heartbeat(w, all_done(w))) for w in futures
            }
            try:
                await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
                return {worker: task.result() for worker, task in tasks.items() if task.done()}
            finally:
                for task in tasks.values():
                    task.cancel()

        ends = self._result(first_to_end()) if futures else {}
        return {worker: end for worker, end in ends.items() if isinstance(end, Lost)}

    def call(self, call: Call) -> dict[str, Answer | Lost]:
        """Each worker's answer, in the order in which they came."""
        return self._result(self._call(call))

    def post(self, call: Call, wait: float = 0.0) -> None:
        """Like `call`, for tidying up: it waits this long at most, and nothing can stop it."""
        if self.client.status == "running" and call.requests:
            with suppress(TimeoutError, RuntimeError):
                asyncio.run_coroutine_threadsafe(self._call(call), self._loop).result(wait)

    def _result(self, work: Coroutine[Any, Any, Result]) -> Result:
        if self.client.status != "running":
            work.close()
            raise DeviceFault("lost", self.name, "the scheduler has gone")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while True:
                with suppress(TimeoutError):
                    return future.result(_POLL_SECONDS)
                stop_if_cancelled()
                if not self._loop.is_running():
                    raise DeviceFault("lost", self.name, "the scheduler has gone")
        finally:
            with suppress(RuntimeError):  # the loop may have closed
                future.cancel()

    async def _call(self, call: Call) -> dict[str, Answer | Lost]:
        answers: dict[str, Answer | Lost] = {}
        aborts: list[asyncio.Future[Answer]] = []

        async def ask(worker: str, request: Request) -> Answer:
            reply = await self._send(worker, HANDLER, **request.message(call.group, worker))
            _silent.discard(worker)
            return Answer.read(reply)

        async def serve(worker: str, request: Request) -> None:
            answer = answers[worker] = await self._with_heartbeat(worker, ask(worker, request))
            if call.abort and not aborts and (isinstance(answer, Lost) or answer.failed):
                others = [other for other in call.requests if other not in answers]
                aborts.extend(asyncio.ensure_future(ask(other, call.abort)) for other in others)

        try:
            await asyncio.gather(*(serve(*pair) for pair in call.requests.items()))
        finally:
            _abandon(aborts)
        return answers

    async def _send(self, worker: str, op: str, **message: Any) -> Any:
        if self.client.direct_to_workers:
            return await getattr(self.client.rpc(worker), op)(**message)
        return await self.client.scheduler.proxy(worker=worker, msg={"op": op, **message})

    async def _with_heartbeat(self, worker: str, work: Awaitable[Result]) -> Result | Lost:
        """Work may take any time, as long as the worker's event loop answers pings.

        Silence is counted in polls, so a pause of this process is not blamed on the worker.
        """
        task, ping, silence = asyncio.ensure_future(work), None, 0.0
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                if ping is None or ping.done():
                    if ping is not None:
                        ping.result()
                        _silent.discard(worker)
                    ping, silence = asyncio.ensure_future(self._send(worker, "identity")), 0.0
                    continue
                silence += _POLL_SECONDS
                if silence >= (allowed := _RETRY_SECONDS if worker in _silent else self.deadline):
                    _silent.add(worker)
                    return Lost(f"no answer in {allowed:g} s")
                # Dask would try to reach a dead worker until the deadline. Its scheduler knows.
                began, listed = time.monotonic(), await self._listed(_POLL_SECONDS)
                silence += min(time.monotonic() - began, _POLL_SECONDS)
                if listed is not None and worker not in listed:
                    return Lost("it has left the cluster")
            result = task.result()
        except Exception as error:
            return Lost(_cause(error))
        finally:
            _abandon([task] if ping is None else [task, ping])
        return result

    async def _listed(self, timeout: float, how: str = "ncores") -> list[str] | None:
        try:
            return sorted(await asyncio.wait_for(getattr(self.client.scheduler, how)(), timeout))
        except (OSError, RuntimeError, AttributeError):  # a closing client has no scheduler
            return None


def _abandon(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
        task.add_done_callback(lambda done: done.cancelled() or done.exception())


def _client(address: str, timeout: float) -> Any:
    import dask
    import distributed

    class Client(distributed.Client):
        async def _reconnect(self) -> None:
            """Dask would keep calling a cluster that was closed, and log a traceback at exit.
            The shard actors went with the connection, and the next `Link` makes a new one."""
            self.scheduler_comm = None
            for state in self.futures.values():
                state.cancel()
            self.futures.clear()
            await self._close()

    direct = dask.config.get("distributed.client.direct-to-workers", None) is not False
    options = {"name": "gpugnok", "set_as_default": False, "direct_to_workers": direct}
    client: Any = Client.__new__(Client)
    try:
        client.__init__(address, loop=_runner(os.getpid()).loop, timeout=timeout, **options)
    except Exception:
        with suppress(Exception):  # left to the collector, it may hold up the program's exit
            client.close()
        raise
    return client


@cache
def _runner(process: int) -> Any:
    """One event loop for all clients, as Dask never stops the loop of one that cannot connect."""
    from distributed.utils import LoopRunner

    (runner := LoopRunner(asynchronous=False)).start()
    return runner


def _cause(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


@atexit.register
def disconnect() -> None:
    """Close the clients that were opened for addresses."""
    with _lock:
        for key in [key for key in _clients if key[0] == os.getpid()]:
            with suppress(OSError, RuntimeError):
                _clients.pop(key).close(timeout=_RETRY_SECONDS)
