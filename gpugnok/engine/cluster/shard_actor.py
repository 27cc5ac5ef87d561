"""What answers on a worker: an actor that has a table's shards, and the sessions that use them.

Dask drops it, and so all that it holds, when its client lets go or ends. Messages reach it through
a handler of our own. Dask's handler for actors would run every fit on one thread, and would log a
traceback for a message that comes after the actor has gone.
"""

import asyncio
import pickle
import weakref
from functools import partial
from typing import Any

import gpugnok
from gpugnok.engine.cluster.messages import HANDLER, Answer, Wire, actor_name
from gpugnok.engine.cluster.peers import Standing
from gpugnok.engine.cluster.session import Session, serve
from gpugnok.engine.cluster.shard_store import Load, ShardStore
from gpugnok.engine.memory import capacity
from gpugnok.engine.source import Portion
from gpugnok.errors import DeviceError

# Dask starts to spill its own data at this part of a worker's memory limit, and kills it later.
_WORKER_SHARE = 0.6
#: A session that is still busy this long after it was closed frees its workspace afterwards.
CLOSING_SECONDS = 1.0

#: This process's shard actors.
actors: weakref.WeakValueDictionary[str, "ShardActor"] = weakref.WeakValueDictionary()


class ShardActor:
    def __init__(self, group: str, version: str, deadline: float) -> None:
        from distributed import get_worker

        if version != gpugnok.__version__:
            raise DeviceError(f"it has gpugnok {gpugnok.__version__}, and the client {version}")
        worker = get_worker()
        capacity.limit_host(int(_WORKER_SHARE * (worker.memory_manager.memory_limit or 0)) or None)
        wire = Wire(group, worker.address, worker.rpc, worker.loop.asyncio_loop, deadline)
        #: Calls hold only this, so that one which never ends cannot keep the actor alive.
        self.server = _Server(worker, wire)
        weakref.finalize(self, self.server.shut).atexit = False
        actors[actor_name(group, worker.address)] = self
        worker.handlers[HANDLER] = handle


async def handle(
    actor: str, method: str, session: str | None, payload: bytes
) -> dict[str, Any] | None:
    if (server := getattr(actors.get(actor), "server", None)) is None:
        return None
    answer = await getattr(server, method)(session, payload)
    return (answer if isinstance(answer, Answer) else Answer.of(answer)).message()


class _Server:
    """Its coroutines are the methods of a `Request`. They run on the worker's event loop."""

    def __init__(self, worker: Any, wire: Wire) -> None:
        self.store = ShardStore(wire)
        self._wire, self._thread = wire, worker.executors["actor"]
        self._defaults = {
            "threads": worker.state.nthreads,
            "temp_directory": worker.local_directory,
        }
        self._sessions: dict[str, Session] = {}
        #: A session's last messages may overtake one another.
        self._closed: set[str] = set()

    def _session(self, name: str) -> Session | None:
        """The first message starts it, which may be another worker's."""
        if name not in self._sessions and name not in self._closed:
            self._sessions[name] = Session(name, self.store, self._wire, self._defaults)
        return self._sessions.get(name)

    async def serve(self, name: str | None, payload: bytes) -> Answer | None:
        if name is None:
            work = partial(serve, partial(getattr, self.store), self._defaults, payload)
            return await self._wire.loop.run_in_executor(self._thread, work)
        return await session.answer(payload) if (session := self._session(name)) else None

    async def abort(self, name: str, payload: bytes) -> None:
        if session := self._session(name):
            session.abort(pickle.loads(payload))

    async def close(self, name: str, payload: bytes) -> None:
        self._closed.add(name)
        if session := self._sessions.pop(name, None):
            await asyncio.wait([asyncio.wrap_future(session.close())], timeout=CLOSING_SECONDS)

    async def deliver(self, name: str, payload: bytes) -> None:
        if session := self._session(name):
            session.mailbox.put(pickle.loads(payload))

    async def standing(self, name: str, payload: bytes) -> Standing:
        session = self._sessions.get(name)
        rank = pickle.loads(payload)
        return session.mailbox.standing(rank) if session else Standing(0, False, False, False)

    async def rows(self, name: None, payload: bytes) -> Any:
        return self.store.rows(*pickle.loads(payload))

    def shut(self) -> None:
        sessions, self._sessions = self._sessions, {}
        for session in sessions.values():
            session.close()
        self.store.close()


def load_chunk(actor: str, load: Load, portion: Portion, chunk: Any) -> None:
    """A Dask task, which gives a shard actor the chunk that other tasks have made."""
    actors[actor].server.store.read(load, portion, chunk)
