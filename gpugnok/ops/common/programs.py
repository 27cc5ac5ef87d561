"""Programs: loops of small steps that an executor runs without returning to the algorithm.

Where a step takes microseconds, an op for each would cost more in Python than in work, and on a
device each decision would need a wait. A program keeps its state in a workspace of the executor,
and only its result comes back.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from gpugnok.ops.base import Rounds

Result = TypeVar("Result", covariant=True)


class Step:
    """One step of a program. Like an op, it has a CPU kernel and a CUDA launcher.

    A step is named by its class. Its parameters are the program's.
    """

    #: Whether it visits the rows. If not, every rank does the same work on the same state.
    visits_rows: ClassVar[bool] = False
    #: Whether the cells that it fills are summed over all ranks before the next step.
    merges: ClassVar[bool] = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Program(Rounds[Result]):
    """Independent runs, each of which takes the `start` steps and then repeats the `loop` steps
    until its state says that it has finished.

    It writes no row buffer, and nothing of its workspace outlasts it, so after a fault it simply
    runs again. `n_accumulators` is the length of the result's fixed part, which more may follow.
    """

    start: tuple[type[Step], ...]
    loop: tuple[type[Step], ...]

    @property
    @abstractmethod
    def n_runs(self) -> int:
        """How many runs there are. An executor may take them in any order, or side by side."""

    @property
    def scans_rows(self) -> bool:
        return False
