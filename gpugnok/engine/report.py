"""What a run did: where its partitions were, how it converged, what failed and what it cost."""

import copy
import uuid
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from gpugnok.kernels.stream import Traffic


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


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
class Tally:
    """The running counts behind a report."""

    #: Time spent in passes, for each partition.
    seconds: list[float]
    traffic: Traffic = field(default_factory=Traffic)
    faults: list[dict[str, Any]] = field(default_factory=list)


class Report:
    """A finished run. It prints as a table; `to_dict` gives the same as plain data."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    @classmethod
    def of(cls, run: Run, partitions: list[dict[str, Any]], tally: Tally) -> Self:
        return cls(
            {
                "run_id": run.id,
                "algorithm": run.algorithm,
                "rows": run.rows,
                "iterations": len(run.history.loss),
                "converged": bool(run.history.converged),
                "loss": run.history.loss,
                "seconds": run.seconds,
                "partitions": partitions,
                "faults": tally.faults,
                "traffic": asdict(tally.traffic),
            }
        )

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._facts)

    def __repr__(self) -> str:
        facts = self._facts
        ending = "converged" if facts["converged"] else "not converged"
        summary = [
            ("run", f"{facts['algorithm']} {facts['run_id']}"),
            ("rows", f"{facts['rows']:,}"),
            ("iterations", f"{facts['iterations']} ({ending})"),
            *(("loss", f"{loss:.6g}") for loss in facts["loss"][-1:]),
            ("seconds", f"{facts['seconds']:.3f}"),
            *((name.replace("_", " "), f"{count:,}") for name, count in facts["traffic"].items()),
            *(
                ("fault", "{kind} on {device} after {iteration} iterations: {detail}".format(**f))
                for f in facts["faults"]
            ),
        ]
        lines = [f"{name:<19}{value}" for name, value in summary]
        lines += ["", f"{'partition':<11}{'rows':>15}  {'device':<12}{'worker':<8}{'seconds':>9}"]
        lines += [
            "{:<11}{rows:>15,}  {device:<12}{worker:<8}{seconds:>9.3f}".format(number, **partition)
            for number, partition in enumerate(facts["partitions"])
        ]
        return "\n".join(lines)
