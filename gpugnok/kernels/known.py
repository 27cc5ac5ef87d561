"""Sending known totals to a device."""

from gpugnok.kernels.launching import DevicePass, launch
from gpugnok.ops.known import Known


@launch.register
def _(op: Known, on: DevicePass) -> int:
    assert on.totals is not None
    on.stream.copy(on.totals, on.stream.send(op.totals))
    return 0
