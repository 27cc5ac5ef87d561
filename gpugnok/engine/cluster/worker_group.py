"""The shard actors of one table's shards: which are alive, and what each has been given."""

import pickle
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import gpugnok
from gpugnok.config import current_config
from gpugnok.engine.cluster.link import Link, Lost
from gpugnok.engine.cluster.shard_actor import Command, Load, ShardActor, WorkerInfo, load_chunk
from gpugnok.engine.executors.base import OutOfMemory
from gpugnok.engine.memory.residence import DeviceCopies
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.engine.shards import CPU, Owner, Shard, ShardMap
from gpugnok.engine.source import STEP_BYTES, Portion, RowSource, in_steps
from gpugnok.errors import DeviceError, DeviceFault, InputError, warn
from gpugnok.kernels.runtime.stream import Traffic


class WorkerGroup:
    def __init__(self, link: Link, device: str) -> None:
        self.link, self.device = link, device
        #: StepResult while workers join, and while shards are loaded or change owner.
        self.lock = threading.RLock()
        #: Workers that are dead or hung; and those whose devices failed, which use their CPUs.
        self.lost: dict[str, str] = {}
        self.on_cpu: set[str] = set()
        #: The map that replaced each map which lost an owner.
        self.successors: dict[ShardMap, ShardMap] = {}
        #: By table, and by a shard's first and last row.
        self.fingerprints: dict[str, dict[tuple[int, int], str]] = {}
        self._name = uuid.uuid4().hex
        self._actors: dict[str, Any] = {}
        #: The workers whose shard actors have ever started.
        self._started: set[str] = set()
        self._loaded: dict[str, set[tuple[str, int, int]]] = {}

    def refresh(self, wait: bool = False) -> dict[Owner, int]:
        """Every live worker's devices, with their room. Workers that are new get a shard actor."""
        with self.lock:
            listed = self.link.workers(wait)
            self._lose(
                {w: Lost("it has left the cluster") for w in self._actors if w not in listed}
            )
            for worker in listed:
                if worker not in self._actors and worker not in self.lost:
                    task = ShardActor, self._name, gpugnok.__version__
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
            answers: dict[str, WorkerInfo] = self._ask(requests)
            for worker, answer in answers.items():
                _raise_if_error(worker, answer)
                for warning in answer.warnings:
                    warn(f"on worker {worker}, {warning}", type(warning))
            return {
                Owner(w, d): room for w in sorted(answers) for d, room in answers[w].rooms.items()
            }

    def call(self, commands: Mapping[str, Sequence[Command]]) -> dict[str, Any]:
        """Each worker's last result. Once all have answered or are lost, it raises any fault."""
        self.check(commands)
        answers = self._ask(commands)
        self.check(commands)
        for worker, answer in answers.items():
            if isinstance(answer, DeviceFault) and not isinstance(answer, OutOfMemory):
                raise WorkerDeviceFault(answer.kind, worker, answer.device, answer.detail)
            _raise_if_error(worker, answer)
        return answers

    def check(self, workers: Mapping[str, Any]) -> None:
        if lost := [worker for worker in workers if worker in self.lost]:
            raise DeviceFault("lost", ", ".join(lost), self.lost[lost[0]])

    def post(self, workers: Sequence[str] | None, command: Command, wait: float = 0.0) -> None:
        actors, payload = dict(self._actors), _payload([command])
        requests = {w: (actors[w], payload) for w in workers or actors if w in actors}
        self.link.post(requests, wait)

    def _ask(self, commands: Mapping[str, Sequence[Command]]) -> dict[str, Any]:
        actors = dict(self._actors)
        requests = {w: (actors[w], _payload(own)) for w, own in commands.items() if w in actors}
        answers = self.link.call(requests)
        self._lose({w: answer for w, answer in answers.items() if isinstance(answer, Lost)})
        return {w: pickle.loads(a) for w, a in answers.items() if not isinstance(a, Lost)}

    def _lose(self, lost: Mapping[str, Lost]) -> None:
        """A hung worker that wakes is told by the scheduler to drop the shard actor that it had."""
        for worker, how in lost.items():
            self.lost.setdefault(worker, how.why)
            self._actors.pop(worker, None)

    def supply(
        self,
        residence: DeviceCopies,
        source: RowSource,
        shape: tuple[int, ...],
        shard_map: ShardMap,
    ) -> None:
        """Load each run that its owner lacks. The workers keep it while `residence` lives."""
        table = residence.name
        with self.lock:
            if table not in self._loaded:
                self._loaded[table], self.fingerprints[table] = set(), {}
                weakref.finalize(residence, _drop, weakref.ref(self), table).atexit = False
            runs = [run for run in shard_map.runs() if _key(run) not in self._loaded[table]]
            if runs:
                load = Load(table, uuid.uuid4().hex)
                self._load(load, source, shape, runs)
                self._commit(load, shard_map, runs)
                self._loaded[table].update(map(_key, runs))

    def discard(self, table: str, start: int) -> None:
        """Have the runs from this row on loaded anew when they are next needed."""
        with self.lock:
            if table in self._loaded:
                self._loaded[table] = {key for key in self._loaded[table] if key[1] < start}
                for cut in [cut for cut in self.fingerprints[table] if cut[0] >= start]:
                    del self.fingerprints[table][cut]

    def _load(
        self, load: Load, source: RowSource, shape: tuple[int, ...], runs: Sequence[Shard]
    ) -> None:
        """Workers read what they can for themselves, and the client sends the rest."""
        if source.sparse is not None:
            self._load_sparse(load, source.sparse, runs)
            return
        commands, gaps = defaultdict[str, list[Command]](list), defaultdict(list)
        chunks: list[tuple[str, Portion]] = []
        for worker in {run.worker for run in runs}:
            own = [run for run in runs if run.worker == worker]
            commands[worker].append(("reserve", load, shape, source.dtype, own))
        for run in runs:
            done = run.start
            for portion in source.portions(run.start, run.stop):
                gaps[run.worker].append((done, portion.start))
                if portion.chunk is None:
                    commands[run.worker].append(("read", load, portion))
                else:
                    chunks.append((run.worker, portion))
                done = portion.stop
            gaps[run.worker].append((done, run.stop))
        self.call(commands)
        if chunks:
            self._compute(load, chunks)

        unread = {w: [gap for gap in own if gap[0] < gap[1]] for w, own in gaps.items()}
        host = source.on_host(Traffic()) if any(unread.values()) else None

        def puts(ranges: Sequence[tuple[int, int]]) -> Iterator[list[Command]]:
            for start, stop in ranges:
                assert host is not None
                yield from ([("put", load, *step)] for step in in_steps(host, source, start, stop))

        for turn in zip_longest(*map(puts, unread.values())):
            self.call({worker: own for worker, own in zip(unread, turn, strict=True) if own})

    def _load_sparse(self, load: Load, rows: SparseRows, runs: Sequence[Shard]) -> None:
        def commands(worker: str) -> Iterator[list[Command]]:
            yield [("reserve_sparse", load, rows.shape[0], rows.dtype)]
            for run in (run for run in runs if run.worker == worker):
                for _, step in rows.steps(run.start, run.stop, STEP_BYTES):
                    yield [("put_sparse", load, run, step)]

        workers = {run.worker for run in runs}
        for turn in zip_longest(*map(commands, workers)):
            self.call({worker: own for worker, own in zip(workers, turn, strict=True) if own})

    def _compute(self, load: Load, chunks: Sequence[tuple[str, Portion]]) -> None:
        """Only live workers may run the tasks: the scheduler would trust a hung one for minutes."""
        link, tasks = self.link, {worker: list[Any]() for worker in self._actors}
        made = link.client.compute([portion.chunk for _, portion in chunks], workers=list(tasks))
        for (worker, portion), chunk in zip(chunks, made, strict=True):
            arguments = f"{self._name} {worker}", load, portion.without_chunk(), chunk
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

    def _commit(self, load: Load, shard_map: ShardMap, runs: Sequence[Shard]) -> None:
        shards = defaultdict[str, list[Shard]](list)
        for run in runs:
            shards[run.worker] += [
                s for s in shard_map if s.rows and run.start <= s.start < run.stop
            ]
        answers = self.call({worker: [("commit", load, own)] for worker, own in shards.items()})
        for worker, own in shards.items():
            for shard, found in zip(own, answers[worker], strict=True):
                self.verify(load.table, shard, found)

    def verify(self, table: str, shard: Shard, fingerprint: str) -> None:
        """A shard that is loaded again must have the rows that the fit began with."""
        known = self.fingerprints[table].setdefault((shard.start, shard.stop), fingerprint)
        if known != fingerprint:
            raise InputError(
                f"the rows from {shard.start:,} up to {shard.stop:,} were read again after a "
                "fault, and have changed; a source must give the same rows each time"
            )


class WorkerDeviceFault(DeviceFault):
    """A worker is well, but one of its devices is not."""

    def __init__(self, kind: Any, worker: str, device: str, detail: str) -> None:
        super().__init__(kind, f"{device} of {worker}", detail)
        self.args = kind, worker, device, detail
        self.worker = worker


_ONLY_COPY = "the only copy of some rows was on a worker that is lost, and Dask cannot remake them"


def _key(run: Shard) -> tuple[str, int, int]:
    return run.worker, run.start, run.version


def _payload(commands: Sequence[Command]) -> bytes:
    config = current_config()
    folder = Path(config.temp_directory).absolute() if config.temp_directory else None
    settings = {
        "memory_limit": config.memory_limit,
        "threads": config.threads,
        "temp_directory": folder and str(folder),
    }
    given = {name: value for name, value in settings.items() if value is not None}
    return pickle.dumps((given, commands), pickle.HIGHEST_PROTOCOL)


def _raise_if_error(worker: str, answer: Any) -> None:
    if type(answer) in (InputError, DeviceError):
        raise type(answer)(f"on worker {worker}, {answer}")
    if isinstance(answer, OSError) and answer.strerror and not answer.filename:
        raise OSError(answer.errno, f"on worker {worker}, {answer.strerror}")
    if isinstance(answer, Exception):
        raise answer


def _drop(reference: weakref.ref[WorkerGroup], table: str) -> None:
    if (group := reference()) is not None:
        del group._loaded[table], group.fingerprints[table]
        group.post(None, ("drop", table))
