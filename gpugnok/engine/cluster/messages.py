"""What clients and workers say to a shard actor, over Dask's own connections."""

import asyncio
import pickle
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

#: The name under which a worker answers these messages.
HANDLER = "gpugnok"
_INLINE_BYTES = 64 << 10

#: A method's name, and its arguments.
Command = tuple[Any, ...]


class Request(NamedTuple):
    method: str
    #: The fit, or the user's function, that it belongs to. None stands for the shards themselves.
    session: str | None = None
    payload: bytes = b""

    def message(self, group: str, worker: str) -> dict[str, Any]:
        fields = {"method": self.method, "session": self.session}
        return {"actor": actor_name(group, worker), "payload": _framed(self.payload), **fields}


class Answer(NamedTuple):
    #: Whether the payload is an exception.
    failed: bool
    payload: bytes

    @classmethod
    def of(cls, result: Any) -> "Answer":
        return cls(isinstance(result, BaseException), dumps(result))

    @classmethod
    def read(cls, reply: dict[str, Any] | None) -> "Answer":
        if reply is None:
            raise OSError("it no longer has the shards")
        return cls(reply["failed"], reply["payload"])

    def message(self) -> dict[str, Any]:
        return {"failed": self.failed, "payload": _framed(self.payload)}


def _framed(payload: bytes) -> Any:
    """A frame of its own saves copying a long payload, but costs a short one more than that."""
    from distributed.protocol import to_serialize

    return payload if len(payload) <= _INLINE_BYTES else to_serialize(payload)


def actor_name(group: str, worker: str) -> str:
    """Several workers may share a process."""
    return f"{group} {worker}"


def dumps(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


@dataclass(frozen=True)
class Wire:
    """A worker's way to the other shard actors of its group. Any thread but its loop may use it."""

    group: str
    address: str
    #: The worker's pool of connections, and its event loop.
    rpc: Any
    loop: asyncio.AbstractEventLoop
    #: The seconds for which another worker may answer nothing.
    deadline: float

    def ask(self, worker: str, request: Request) -> Future[Any]:
        async def exchange() -> Any:
            reply = await getattr(self.rpc(worker), HANDLER)(**request.message(self.group, worker))
            return pickle.loads(Answer.read(reply).payload)

        return asyncio.run_coroutine_threadsafe(exchange(), self.loop)
