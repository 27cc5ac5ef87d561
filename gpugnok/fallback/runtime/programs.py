"""Running a program's steps on the CPU, in compiled code.

The steps are called through their addresses, in the order that the program lists them. So this
module knows no algorithm, and a step is compiled only if a program has it.
"""

from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from functools import cache, singledispatch
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback.runtime.jit import compiled
from gpugnok.fallback.runtime.pool import share_out
from gpugnok.fallback.runtime.structs import address_of, as_words
from gpugnok.fallback.runtime.team import StepState, entry_point, take_step, team_of
from gpugnok.ops.base import RowBuffer, import_backend
from gpugnok.ops.common.programs import Program, Step

# A run returns to Python, where it can be cancelled, after about this much work for each thread.
_UNBROKEN_CYCLES = 50_000_000
_PAUSED, _MERGING, _FULL, _FINISHED = range(4)


class ProgramState(StepState):
    """The first fields of a run's state."""

    next_step: int
    #: Set by a step, to end the run, or to have `Workspace.enlarge` called before the next step.
    finished: int
    full: int


_as_state = ProgramState.caster()


class Span(NamedTuple):
    """Consecutive rows, and the row buffers that the program reads."""

    first_row: int
    rows: int
    row_buffers: Mapping[RowBuffer, Array]


class Room(Protocol):
    values: Array


class Site(NamedTuple):
    """Where a program runs."""

    spans: Sequence[Span]
    rank: int
    #: Whether other processes have rows too.
    shared: bool
    #: Makes room of a shape and a type, in a file if memory is short.
    allocate: Callable[[tuple[int, ...], DType], Room]


class Workspace(Protocol):
    """The state of one run at a time."""

    #: That of its `ProgramState`.
    address: int

    def begin(self, op: Any, run: int, site: Site) -> None: ...

    def exchange(self) -> Array:
        """What the last step, which merges, has filled."""

    def enlarge(self) -> None: ...

    def result(self) -> Any: ...


class CpuProgram(NamedTuple):
    #: The compiled function of each kind of step.
    steps: Mapping[type[Step], Any]
    #: How many runs go side by side, and how many threads share each.
    lanes: int
    threads: int
    #: Ops with equal keys can use the same workspaces.
    key: Hashable
    new_workspace: Callable[[], Workspace]
    #: Makes the accumulators from the runs' results.
    assemble: Callable[[list[Any]], Array]


@singledispatch
def cpu_program(op: Program[Any], site: Site, threads: int) -> CpuProgram:
    raise NotImplementedError(f"{type(op).__name__} has no CPU kernel")


class ProgramRunner:
    """Keeps the workspaces of the last program, for the next."""

    def __init__(self, threads: int, stop_if_cancelled: Callable[[], None]) -> None:
        self._threads, self._stop_if_cancelled = threads, stop_if_cancelled
        self._key: Hashable = None
        self._workspaces: list[Workspace] = []

    def run(self, op: Program[Any], site: Site) -> Generator[Array, None, Array]:
        """If the rows are shared, yield each exchange, which the caller replaces by its sum."""
        if type(op) not in cpu_program.registry:
            import_backend(type(op), "gpugnok.fallback", cpu_program.registry)
        program = cpu_program(op, site, self._threads)
        if program.key != self._key:
            self._key, self._workspaces = program.key, []
        while len(self._workspaces) < program.lanes:
            self._workspaces.append(program.new_workspace())
        steps = tuple((program.steps[step], step.merges) for step in op.start + op.loop)
        table = _step_table(steps, site.shared)
        idle, results = self._workspaces.copy(), [None] * op.n_runs
        failed: list[bool] = []

        def take_runs(runs: Iterator[int]) -> Iterator[Array]:
            workspace, team = idle.pop(), team_of(program.threads)
            limits = address_of(table), len(op.start), len(table), _UNBROKEN_CYCLES * team.threads
            for run in runs:
                workspace.begin(op, run, site)
                while (why := _take_steps(team.ready(), workspace.address, *limits)) != _FINISHED:
                    self._stop_if_cancelled()
                    if failed:
                        return
                    if why == _MERGING:
                        yield workspace.exchange()
                    elif why == _FULL:
                        workspace.enlarge()
                results[run] = workspace.result()
                self._stop_if_cancelled()

        def take_alone(runs: Iterator[int]) -> None:
            try:
                next(take_runs(runs), None)
            except BaseException:
                failed.append(True)
                raise

        if program.lanes > 1:
            share_out(range(op.n_runs), take_alone, program.lanes)
        else:
            yield from take_runs(iter(range(op.n_runs)))
        return program.assemble(results)

    def close(self) -> None:
        self._key, self._workspaces = None, []


@cache
def _step_table(steps: tuple[tuple[Any, bool], ...], shared: bool) -> Array:
    """Each step's address, and whether to return after it for an exchange."""
    return np.array([(entry_point(step), merges and shared) for step, merges in steps], np.int64)


@compiled
def _take_steps(
    board: int, state: int, table: int, loop_start: int, n_steps: int, cycles: int
) -> int:
    """Go on from the state's next step, and return the reason for stopping."""
    run, steps = _as_state(state), as_words(table)
    while cycles > 0 and not (run.finished or run.full):
        step = run.next_step
        cycles -= take_step(board, steps[2 * step], state) + 100
        run.next_step = step + 1 if step + 1 < n_steps else loop_start
        if steps[2 * step + 1]:
            return _MERGING
    return _FINISHED if run.finished else _FULL if run.full else _PAUSED
