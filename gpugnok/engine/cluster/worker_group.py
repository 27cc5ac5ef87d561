"""The shard actors of one table's shards: which are alive, and calls on them."""

import pickle
import threading
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gpugnok
from gpugnok.config import current_config
from gpugnok.engine.cluster.link import Call, Link, Lost
from gpugnok.engine.cluster.messages import Command, Request, actor_name, dumps
from gpugnok.engine.cluster.peers import Aborted, PeerLost
from gpugnok.engine.cluster.shard_actor import CLOSING_SECONDS, ShardActor, load_chunk
from gpugnok.engine.cluster.shard_store import Load, WorkerInfo
from gpugnok.engine.executors.base import OutOfMemory
from gpugnok.engine.report import Network
from gpugnok.engine.shards import CPU, Owner, ShardMap
from gpugnok.engine.source import Portion
from gpugnok.errors import DeviceError, DeviceFault, InputError, warn


class WorkerGroup:
    def __init__(self, link: Link, device: str) -> None:
        self.link, self.device = link, device
        #: Held while workers join, and while shards are loaded or change owner.
        self.lock = threading.RLock()
        #: Workers that are dead or hung; and those whose devices failed, which use their CPUs.
        self.lost: dict[str, str] = {}
        self.on_cpu: set[str] = set()
        #: The map that replaced each map which lost an owner.
        self.successors: dict[ShardMap, ShardMap] = {}
        #: Cleared once NCCL has failed among these workers.
        self.nccl_works = True
        self._name = uuid.uuid4().hex
        self._actors: dict[str, Any] = {}
        #: The workers whose shard actors have ever started.
        self._started: set[str] = set()

    @property
    def workers(self) -> list[str]:
        """Those that are not known to be lost."""
        return list(self._actors)

    def may_use_nccl(self, shard_map: ShardMap) -> bool:
        """NCCL encrypts nothing, so it is not used on a cluster that has TLS."""
        return self.nccl_works and all(
            device.startswith("cuda") and not worker.startswith(("tls:", "wss:"))
            for worker, device in shard_map.owners
        )

    def refresh(self, wait: bool = False) -> dict[Owner, int]:
        """Every live worker's devices, with their room. Workers that are new get a shard actor."""
        with self.lock:
            listed = self.link.workers(wait)
            self._lose(
                {w: Lost("it has left the cluster") for w in self._actors if w not in listed}
            )
            for worker in listed:
                if worker not in self._actors and worker not in self.lost:
                    task = ShardActor, self._name, gpugnok.__version__, self.link.deadline
                    self._actors[worker] = self.link.start(worker, *task, actor=True)
            while lost := self.link.finish({w: [actor] for w, actor in self._actors.items()}):
                self._lose(lost)
            for worker in [w for w, actor in self._actors.items() if actor.status == "error"]:
                if worker not in self._started:
                    cause = self._actors.pop(worker).exception()
                    raise DeviceError(f"worker {worker} cannot run gpugnok: {cause}")
                # It died since it was listed, or a new process has taken its address.
                self._lose({worker: Lost("it has left the cluster")})
            self._started.update(self._actors)
            requests = {
                w: [("describe", CPU if w in self.on_cpu else self.device)] for w in self._actors
            }
            answers: dict[str, WorkerInfo] = self.ask(requests)
            for worker, answer in answers.items():
                _raise_if_error(worker, answer)
                for warning in answer.warnings:
                    warn(f"on worker {worker}, {warning}", type(warning))
            return {
                Owner(w, d): room for w in sorted(answers) for d, room in answers[w].rooms.items()
            }

    def call(
        self,
        commands: Mapping[str, Sequence[Command]],
        session: str | None = None,
        network: Network | None = None,
    ) -> dict[str, Any]:
        """Each worker's last result. Once all have answered or are lost, it raises any fault."""
        self.check(commands)
        answers = self.ask(commands, session, network)
        self.check(commands)
        self.raise_if_failed(answers)
        return {worker: answers[worker] for worker in commands}

    def raise_if_failed(self, answers: Mapping[str, Any]) -> None:
        errors = [(w, answer) for w, answer in answers.items() if isinstance(answer, Exception)]
        # The first error is the cause, unless it only tells of another worker's.
        errors.sort(key=lambda pair: (isinstance(pair[1], Aborted), isinstance(pair[1], PeerLost)))
        for worker, error in errors:
            if isinstance(error, PeerLost):
                if error.worker is None:
                    raise NcclFault("lost", "NCCL among the workers", error.why)
                self._lose({error.worker: Lost(error.why)})
                self.check([error.worker])
            if isinstance(error, DeviceFault) and not isinstance(error, OutOfMemory):
                raise WorkerDeviceFault(error.kind, worker, error.device, error.detail)
            _raise_if_error(worker, error)

    def check(self, workers: Iterable[str]) -> None:
        if lost := [worker for worker in workers if worker in self.lost]:
            raise DeviceFault("lost", ", ".join(lost), self.lost[lost[0]])

    def post(self, workers: Sequence[str], command: Command) -> None:
        self.link.post(
            self._call(dict.fromkeys(workers, Request("serve", None, _payload([command]))))
        )

    def close_session(self, session: str, workers: Sequence[str]) -> None:
        self.link.post(
            self._call(dict.fromkeys(workers, Request("close", session))), CLOSING_SECONDS
        )

    def _call(self, requests: Mapping[str, Request]) -> Call:
        actors = dict(self._actors)
        live = {worker: request for worker, request in requests.items() if worker in actors}
        return Call(self._name, live, list(actors.values()))

    def ask(
        self,
        commands: Mapping[str, Sequence[Command]],
        session: str | None = None,
        network: Network | None = None,
        patience: float | None = None,
    ) -> dict[str, Any]:
        """Each live worker's last result or its error, in the order in which they came.

        When one worker of a `session` fails, the others are stopped, and waited for `patience`
        seconds at most. The call is counted in `network`.
        """
        distinct = {id(own): own for own in commands.values()}
        requests = {key: Request("serve", session, _payload(own)) for key, own in distinct.items()}
        call = self._call({worker: requests[id(own)] for worker, own in commands.items()})
        if session is not None:
            seconds = self.link.deadline if patience is None else patience
            call = call._replace(abort=Request("abort", session, dumps(seconds)))
        answers = self.link.call(call)
        self._lose({w: answer for w, answer in answers.items() if isinstance(answer, Lost)})
        payloads = {w: a.payload for w, a in answers.items() if not isinstance(a, Lost)}
        if network is not None:
            network.client_calls += 1
            network.client_bytes += sum(len(own.payload) for own in call.requests.values())
            network.client_bytes += sum(map(len, payloads.values()))
        return {worker: pickle.loads(payload) for worker, payload in payloads.items()}

    def _lose(self, lost: Mapping[str, Lost]) -> None:
        """A hung worker that wakes is told by the scheduler to drop the shard actor that it had."""
        for worker, how in lost.items():
            self.lost.setdefault(worker, how.why)
            self._actors.pop(worker, None)

    def compute(self, load: Load, chunks: Sequence[tuple[str, Portion]]) -> None:
        """Only live workers may run the tasks: the scheduler would trust a hung one for minutes."""
        link, tasks = self.link, {worker: list[Any]() for worker in self._actors}
        made = link.client.compute([portion.chunk for _, portion in chunks], workers=list(tasks))
        for (worker, portion), chunk in zip(chunks, made, strict=True):
            arguments = actor_name(self._name, worker), load, portion.without_chunk(), chunk
            tasks[worker].append(link.start(worker, load_chunk, *arguments, actor=False))
        del made, chunk, arguments  # so that each chunk is freed as soon as it is loaded
        self._lose(link.finish(tasks))
        self.check(tasks)
        for own in tasks.values():
            for task in own:
                if task.status == "error":
                    raise task.exception()
                if task.status != "finished":
                    raise DeviceError(_ONLY_COPY)


class NcclFault(DeviceFault):
    """Every worker answers, but NCCL has failed among them."""


class WorkerDeviceFault(DeviceFault):
    """A worker is well, but one of its devices is not."""

    def __init__(self, kind: Any, worker: str, device: str, detail: str) -> None:
        super().__init__(kind, f"{device} of {worker}", detail)
        self.args = kind, worker, device, detail
        self.worker = worker


_ONLY_COPY = "the only copy of some rows was on a worker that is lost, and Dask cannot remake them"


def _payload(commands: Sequence[Command]) -> bytes:
    config = current_config()
    folder = Path(config.temp_directory).absolute() if config.temp_directory else None
    settings = {
        "memory_limit": config.memory_limit,
        "threads": config.threads,
        "temp_directory": folder and str(folder),
    }
    given = {name: value for name, value in settings.items() if value is not None}
    return dumps((given, commands))


def _raise_if_error(worker: str, answer: Any) -> None:
    if type(answer) in (InputError, DeviceError):
        raise type(answer)(f"on worker {worker}, {answer}")
    if isinstance(answer, OSError) and answer.strerror and not answer.filename:
        raise OSError(answer.errno, f"on worker {worker}, {answer.strerror}")
    if isinstance(answer, Exception):
        raise answer
