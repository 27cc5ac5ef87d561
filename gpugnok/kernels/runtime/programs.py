"""How a program finds its workspace on a device, and what the executor may ask of that."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import singledispatch
from typing import Any, Generic, NamedTuple, TypeVar

from gpugnok.arrays import Array
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.launching import Piece
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Op
from gpugnok.ops.common.programs import Program, Step

Kind = TypeVar("Kind", bound=Program[Any])


class Replay(NamedTuple):
    """How a lone device runs a program with no wait. Programs of one key make the same launches."""

    key: Hashable
    result_words: int
    #: Turns of the loop that are sure to finish a run.
    turns: int


class DeviceProgram(ABC, Generic[Kind]):
    """One device's workspace for a fit's programs of one type, and the launchers of their steps."""

    @abstractmethod
    def serves(self, op: Kind) -> bool:
        """Whether the workspace fits this program too."""

    @abstractmethod
    def parameters(self, op: Kind) -> Sequence[Array]:
        """The arrays that differ between the programs that it serves."""

    @abstractmethod
    def replay(self, op: Kind) -> Replay | None:
        """None if the host must see how a run is going."""

    @abstractmethod
    def begin(self, op: Kind, parameters: Sequence[Buffer], result: Buffer | None) -> None:
        """A zeroed `result` is given if the launches follow `replay`."""

    @abstractmethod
    def begin_run(self, run: int) -> None: ...

    @abstractmethod
    def visit(self, step: type[Step]) -> Op | None:
        """An op that names the row buffers which the step needs now; None if it needs no rows."""

    @abstractmethod
    def launch(self, step: type[Step], piece: Piece | None) -> None: ...

    # The members below serve programs that are not replayed.

    @property
    @abstractmethod
    def status(self) -> Buffer:
        """A few words, the same on every device, that tell how the run is going."""

    @abstractmethod
    def observe(self, status: Array, alone: bool) -> int:
        """The turns to take before the next look: none if the run is finished, and at most one
        unless the device is `alone`."""

    @property
    @abstractmethod
    def exchange(self) -> Buffer:
        """What the ranks must sum in this turn."""

    @abstractmethod
    def result(self) -> Buffer: ...


@singledispatch
def device_program(op: Program[Any], stream: Stream, rank: int) -> DeviceProgram[Any]:
    raise NotImplementedError(f"{type(op).__name__} has no launcher")
