"""What a run did: where its partitions were, how it converged, what failed and what it cost."""

import copy
from dataclasses import dataclass, field
from typing import Any

from gpugnok.kernels.stream import Traffic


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
