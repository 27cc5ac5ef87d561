"""What a run did: where its partitions were, how it converged, what failed and what it cost."""

import copy
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Self

from gpugnok.engine.shards import Owner, ShardMap
from gpugnok.errors import DeviceFault
from gpugnok.kernels.runtime.stream import Traffic

# A straggler works this many times as long as the others' median, and this many seconds longer.
_STRAGGLING, _LEAST_LAG = 1.5, 0.05


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


def fault_entry(fault: DeviceFault, iteration: int) -> dict[str, Any]:
    return {
        "kind": fault.kind,
        "device": fault.device,
        "detail": fault.detail,
        "iteration": iteration,
    }


@dataclass
class History:
    """The iterations of one training loop."""

    loss: list[float] = field(default_factory=list)
    converged: bool = False

    def done(self, *, loss: float, converged: bool) -> bool:
        """Record an iteration, and say whether to stop."""
        self.loss.append(float(loss))
        self.converged = bool(converged)
        return self.converged


@dataclass(frozen=True)
class Run:
    algorithm: str | None
    rows: int
    history: History
    id: str = field(default_factory=new_run_id)
    seconds: float = 0.0


@dataclass
class Network:
    """What a fit's ops sent over a cluster's network. Placing the rows is not counted."""

    #: The client's calls, each of which goes to all workers at once, and their bytes both ways.
    client_calls: int = 0
    client_bytes: int = 0
    #: The all-reduces among the workers, and what each worker sent over Dask's connections.
    allreduces: int = 0
    worker_bytes: dict[str, int] = field(default_factory=dict)


@dataclass
class RunCounters:
    """The running counts behind a report."""

    #: Time spent in passes, for each partition.
    seconds: list[float]
    #: For each partition: whether it was streamed, how often it was recomputed, and how often it
    #: changed owner.
    streamed: list[bool]
    retries: list[int]
    moves: list[int]
    traffic: Traffic = field(default_factory=Traffic)
    faults: list[dict[str, Any]] = field(default_factory=list)
    network: Network = field(default_factory=Network)

    @classmethod
    def of(cls, partitions: int) -> Self:
        return cls([0.0] * partitions, [False] * partitions, [0] * partitions, [0] * partitions)

    def retried(self, shard_map: ShardMap) -> None:
        for at, shard in enumerate(shard_map):
            self.retries[at] += shard.rows > 0

    def moved(self, before: ShardMap, after: ShardMap) -> None:
        for at, (old, new) in enumerate(zip(before, after, strict=True)):
            if old.owner != new.owner and old.rows:
                self.retries[at] += 1
                self.moves[at] += 1
                self.streamed[at] = False


def stragglers(busy: Mapping[Owner, float]) -> set[Owner]:
    """The owners that the others spent long waiting for."""

    def lags(owner: Owner) -> bool:
        usual = median(seconds for other, seconds in busy.items() if other != owner)
        return busy[owner] > max(_STRAGGLING * usual, usual + _LEAST_LAG)

    return set(filter(lags, busy)) if len(busy) > 1 else set()


class Report:
    """What a finished fit did: its iterations, partitions, faults and data traffic.

    Every fitted estimator has one as `report_`. It prints as a table.

    Parameters
    ----------
    facts : dict
        The content, as `to_dict` returns it.

    Examples
    --------
    >>> import gpugnok as gg
    >>> model = gg.KMeans(2, random_state=0, device="cpu").fit([[0.0], [1.0], [5.0]])
    >>> facts = model.report_.to_dict()
    >>> facts["rows"], facts["converged"], facts["partitions"][0]["device"]
    (3, True, 'cpu')
    """

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    @classmethod
    def of(cls, run: Run, counters: RunCounters, shard_map: ShardMap, row_bytes: int) -> Self:
        """Build the report of a run. Only the engine and the estimators call this.

        Parameters
        ----------
        run : Run
            The run's name, size and history.
        counters : RunCounters
            What the run cost.
        shard_map : ShardMap
            Where its partitions ended.
        row_bytes : int
            The size of one row, with its weight and targets.

        Returns
        -------
        Report
        """
        slow = stragglers(shard_map.by_owner(counters.seconds))
        partitions = [
            {
                "rows": shard.rows,
                "device": shard.device,
                "worker": shard.worker,
                "seconds": counters.seconds[at],
                "bytes": shard.rows * row_bytes,
                "streamed": counters.streamed[at],
                "retries": counters.retries[at],
                "moves": counters.moves[at],
                "straggler": shard.owner in slow and shard.rows > 0,
            }
            for at, shard in enumerate(shard_map)
        ]
        return cls(
            {
                "run_id": run.id,
                "algorithm": run.algorithm,
                "rows": run.rows,
                "iterations": len(run.history.loss),
                "converged": bool(run.history.converged),
                "loss": run.history.loss,
                "seconds": run.seconds,
                "shard_map_version": shard_map.version,
                "partitions": partitions,
                "faults": counters.faults,
                "traffic": asdict(counters.traffic),
                **({"network": asdict(counters.network)} if counters.network.client_calls else {}),
            }
        )

    def to_dict(self) -> dict[str, Any]:
        """Return a copy of the report as plain data, which can be written as JSON.

        Returns
        -------
        dict
            With these keys:

            - `run_id`, `algorithm`, `rows`, `seconds`: the run, its size and its wall-clock time.
            - `iterations`, `converged`, `loss`: the training loop, with a loss for each iteration.
            - `partitions`: for each, its `rows`, `device`, `worker`, `seconds` in passes, `bytes`,
              `retries` and `moves`, and whether it was `streamed` or a `straggler`.
            - `shard_map_version`: the version of the `Dataset`'s shard map.
            - `faults`: for each, its `kind`, `device`, `detail` and `iteration`.
            - `traffic`: the counts `passes`, `launches`, `syncs`, `bytes_to_device`,
              `bytes_from_device` and `allreduce_bytes`.
            - `network`, only on a cluster: `client_calls` and `client_bytes`, the number of
              `allreduces` among the workers, and the `worker_bytes` that each sent outside NCCL.
        """
        return copy.deepcopy(self._facts)

    def __repr__(self) -> str:
        facts = self._facts
        ending = "converged" if facts["converged"] else "not converged"
        if not facts["converged"] and str(facts["algorithm"]).startswith("gradient_boosting"):
            ending = "ran all its rounds"  # only early stopping tests for convergence
        summary = [
            ("run", f"{facts['algorithm']} {facts['run_id']}"),
            ("rows", f"{facts['rows']:,}"),
            ("iterations", f"{facts['iterations']} ({ending})"),
            *(("loss", f"{loss:.6g}") for loss in facts["loss"][-1:]),
            ("seconds", f"{facts['seconds']:.3f}"),
            ("shard map", f"version {facts['shard_map_version']}"),
            *((name.replace("_", " "), f"{count:,}") for name, count in facts["traffic"].items()),
            *(
                ("fault", "{kind} on {device} after {iteration} iterations: {detail}".format(**f))
                for f in facts["faults"]
            ),
        ]
        lines = [f"{name:<19}{value}" for name, value in summary]
        wide = max((len(partition["worker"]) for partition in facts["partitions"]), default=0)
        row = "{:<11}{:>15}  {:<12}" + f"{{:<{max(wide + 2, 8)}}}" + "{:>9}{:>19}  {}"
        lines += ["", row.format("partition", "rows", "device", "worker", "seconds", "bytes", "")]
        for number, p in enumerate(facts["partitions"]):
            place = f"{p['rows']:,}", p["device"], p["worker"]
            notes = [name for name in ("streamed", "straggler") if p[name]]
            notes += [f"{name} {p[name]}" for name in ("retries", "moves") if p[name]]
            costs = f"{p['seconds']:.3f}", f"{p['bytes']:,}", ", ".join(notes)
            lines.append(row.format(number, *place, *costs))
        return "\n".join(line.rstrip() for line in lines)
