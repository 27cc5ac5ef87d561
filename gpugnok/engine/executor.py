"""What `Partitions` needs of the place where its rows are."""

from collections.abc import Sequence
from typing import Any, Protocol

from gpugnok.arrays import Array
from gpugnok.ops.base import Field, Op


class Executor(Protocol):
    """One fit's workspace on a placement. Any call may raise `DeviceFault`, except `close`."""

    def run(self, op: Op, given: Sequence[Any]) -> Any:
        """Start an op on every shard. What it gives stands for the op's totals, here and below."""

    def fetch_totals(self, started: Any) -> Array: ...

    def fetch_field(self, field: Field) -> Array: ...

    def forget(self, field: Field) -> None: ...

    def close(self) -> None:
        """Free the workspace."""
