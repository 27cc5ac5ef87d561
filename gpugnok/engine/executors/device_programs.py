"""Running programs on devices: without a wait where one device has all the rows, and else with a
look at their status between turns."""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.executors.contexts import DeviceContext, ResidentContext
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.programs import DeviceProgram, device_program
from gpugnok.ops.base import import_backend
from gpugnok.ops.common.programs import Program, Step

#: Sums the devices' buffers in place, pausing as `LocalExecutor.rounds` does.
Merge = Callable[[Sequence[Buffer]], Iterator[Array]]
#: Waits for all devices, and brings the first one's buffer.
Fetch = Callable[[Sequence[Buffer]], Array]


class ProgramRunner:
    def __init__(
        self, contexts: Sequence[DeviceContext], single: ResidentContext | None, first_rank: int
    ) -> None:
        self._contexts, self._single, self._first_rank = contexts, single, first_rank
        self._idle: dict[type, list[DeviceProgram[Any]]] = {}

    def run(
        self, op: Program[Any], shared: bool, merge: Merge, fetch: Fetch
    ) -> Generator[Array, None, Buffer]:
        """Gives the first device's result. A workspace is kept only if its program ends well."""
        spaces = self._idle.pop(type(op), [])
        if not spaces or not spaces[0].serves(op):
            import_backend(type(op), "gpugnok.kernels", device_program.registry)
            ranks = enumerate(self._contexts, self._first_rank)
            spaces = [device_program(op, context.stream, rank) for rank, context in ranks]
        alone = self._single is not None and not shared
        result = self._replayed(op, spaces[0]) if alone else None
        if result is None:
            result = yield from self._observed(op, spaces, alone, merge, fetch)
        self._idle[type(op)] = spaces
        return result

    def _replayed(self, op: Program[Any], space: DeviceProgram[Any]) -> Buffer | None:
        if (replay := space.replay(op)) is None:
            return None

        def launch(parameters: Sequence[Buffer], result: Buffer) -> int:
            space.begin(op, parameters, result)
            for run in range(op.n_runs):
                space.begin_run(run)
                for step in (*op.start, *op.loop * replay.turns):
                    self._launch(step, [space])
            return 1

        stream, arrays = self._contexts[0].stream, space.parameters(op)
        return (
            stream.replay(replay.key, arrays)
            or stream.record(replay.key, arrays, replay.result_words, launch)
        )[0]

    def _observed(
        self,
        op: Program[Any],
        spaces: Sequence[DeviceProgram[Any]],
        alone: bool,
        merge: Merge,
        fetch: Fetch,
    ) -> Generator[Array, None, Buffer]:
        def observe() -> int:
            status = fetch([space.status for space in spaces]).view(np.int64)
            return max([space.observe(status, alone) for space in spaces])

        for space, context in zip(spaces, self._contexts, strict=True):
            space.begin(op, [context.stream.send(array) for array in space.parameters(op)], None)
        for run in range(op.n_runs):
            for space in spaces:
                space.begin_run(run)
            for step in op.start:
                self._launch(step, spaces)
            while turns := observe():
                for step in op.loop * turns:
                    self._launch(step, spaces)
                    if step.merges:
                        yield from merge([] if alone else [space.exchange for space in spaces])
        return spaces[0].result()

    def _launch(self, step: type[Step], spaces: Sequence[DeviceProgram[Any]]) -> None:
        visit = spaces[0].visit(step)
        if visit is None:
            for space in spaces:
                space.launch(step, None)
        elif (single := self._single) is not None:
            single.make_row_buffers(visit)
            spaces[0].launch(step, (single.whole, single.row_buffers))
        else:
            # Devices take turns, piece by piece, so that all are busy while rows stream.
            for pieces in zip_longest(*(context.pieces(visit) for context in self._contexts)):
                for space, piece in zip(spaces, pieces, strict=True):
                    if piece is not None:
                        space.launch(step, piece)
