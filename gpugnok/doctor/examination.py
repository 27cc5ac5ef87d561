"""What the doctor looks at, and how it is printed."""

import platform
import shlex
from collections.abc import Iterator
from importlib.util import find_spec

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpugnok import __version__
from gpugnok.config import current_config
from gpugnok.doctor.parallel import parallel_checks
from gpugnok.doctor.parity import quick_checks
from gpugnok.errors import DeviceError, InputError
from gpugnok.fallback.runtime.simd import REGISTER_BYTES
from gpugnok.kernels.emulator import compiler
from gpugnok.kernels.runtime import nccl, nvml, nvrtc
from gpugnok.kernels.runtime.build_cache import cache_folder
from gpugnok.kernels.runtime.discovery import find_gpus, query_cuda


def run(console: Console, jobs: int = 1) -> bool:
    """False if a kernel fails its check, or a GPU is present that cannot be used.

    With `jobs` above 1, that many new processes run the checks side by side.
    """
    findings = Table.grid(padding=(0, 2))
    findings.add_column(style="bold")
    findings.add_column(overflow="fold")
    for name, finding in _findings():
        findings.add_row(name, Text(finding))
    console.print(findings)

    gpus = find_gpus()
    if gpus.obstacle is not None:
        verdict = "A GPU is left out" if gpus.usable else "No GPU is usable, so the CPU trains"
        console.print(Text(f"\n{verdict}: {gpus.obstacle.cause}."))
        console.print(Text(f"To fix it: {gpus.obstacle.remedy}."))
    if gpus.usable:
        devices = [device.name for device in gpus.usable.values()]
        devices += ["cuda"] * (len(devices) > 1)  # all together, for the all-reduce
        results = [check_kernels(console, device, jobs) for device in devices]
        return all(results)
    try:
        compiler.command()
    except DeviceError as error:
        console.print(Text(f"\nThe kernels were not checked: {error}."))
        return not gpus.present
    return check_kernels(console, "emulated:2", jobs) and not gpus.present


def check_kernels(console: Console, device: str, jobs: int = 1) -> bool:
    console.print(Text(f"\nKernels on {device}, against the CPU kernels"), style="bold")
    healthy = True
    try:
        for name, problem in quick_checks(device) if jobs == 1 else parallel_checks(device, jobs):
            verdict = ("agrees", "green") if problem is None else (f"FAILS: {problem}", "red")
            console.print(Text.assemble(f"  {name:<44} ", verdict))
            healthy = healthy and problem is None
    except (DeviceError, InputError) as error:
        console.print(Text(f"  FAILS: {error}", style="red"))
        return False
    return healthy


def _findings() -> Iterator[tuple[str, str]]:
    yield "gpugnok", f"{__version__}, on Python {platform.python_version()}"
    threads = current_config().thread_count
    yield "CPU", f"{platform.machine()}, {threads} threads, {8 * REGISTER_BYTES}-bit vectors"

    driver = nvml.query_driver()
    if isinstance(driver, str):
        status, (major, minor) = query_cuda()
        if status == 0:
            yield "driver", f"for CUDA up to {major}.{minor}, but NVML does not answer ({driver})"
        elif find_gpus().present:
            yield "driver", f"installed, but neither CUDA nor NVML starts ({driver})"
        else:
            yield "driver", f"not found ({driver})"
    else:
        yield "driver", "{}, for CUDA up to {}.{}".format(driver.version, *driver.cuda)
        for card in driver.cards:
            yield "card", f"{card.name}, sm_{card.architecture}, {_memory(card)}"
    yield from _libraries()
    yield "usable GPUs", ", ".join(gpu.name for gpu in find_gpus().usable.values()) or "none"
    try:
        yield "emulator", f"builds with {shlex.join(compiler.command())}"
    except DeviceError as error:
        yield "emulator", str(error)
    yield "kernel cache", str(cache_folder())


def _memory(card: nvml.Card) -> str:
    if card.free_bytes is None or card.total_bytes is None:
        return "memory not reported"
    return f"{card.free_bytes / 2**30:.1f} of {card.total_bytes / 2**30:.1f} GiB free"


def _libraries() -> Iterator[tuple[str, str]]:
    if find_spec("cupy") is None:
        yield "CuPy", "not installed, nor therefore NVRTC and NCCL"
        return
    library = "CuPy"
    try:
        import cupy

        yield library, cupy.__version__
        library = "NVRTC"
        yield library, "{}.{}".format(*nvrtc.version())
    except (ImportError, OSError, RuntimeError) as error:
        yield library, f"does not load ({' '.join(str(error).split())})"
    if (loaded := nccl.library()) is None:
        yield "NCCL", "not found; several GPUs would merge through gpugnok's own ring"
    else:
        major, rest = divmod(loaded.get_version(), 10_000)
        yield "NCCL", "{}.{}.{}".format(major, *divmod(rest, 100))
