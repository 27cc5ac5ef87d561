"""A software driver under the real CuPy and NVML bindings, whose launches go to the emulator.

It answers the C entry points of the CUDA runtime and driver, cuBLAS, NCCL and NVML. Cubins are
really built and loaded, but CuPy's own kernels do not run. It follows NVIDIA's documentation, so
it proves the host code's logic, and is no proof against a card. It needs x86-64 Linux, a C++
compiler and `nm`.

A process cannot unload it. Tests use `isolated`; a script calls `install` before it imports CuPy,
or runs as `python -m tests.support.software_driver --cards 2 -m gpugnok doctor`.
"""

from tests.support.software_driver.isolation import isolated
from tests.support.software_driver.linking import install
from tests.support.software_driver.machine import GIB, MIB, Card, machine, plug_in

__all__ = ["GIB", "MIB", "Card", "install", "isolated", "machine", "plug_in"]
