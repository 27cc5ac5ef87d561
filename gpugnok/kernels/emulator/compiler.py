"""Building a kernel's own .cu text with the host's C++ compiler."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from gpugnok.errors import DeviceError
from gpugnok.kernels.runtime.build_cache import cached_file
from gpugnok.kernels.runtime.kernel import CUDA_FOLDER, Kernel, digest_of
from gpugnok.kernels.runtime.nvrtc import CompileError

_FOLDER = Path(__file__).parent
_RUNTIME_SOURCES = (_FOLDER / "scheduler.cpp", _FOLDER / "checks.cpp")
_COUNTER_SOURCE = _FOLDER / "requests.cpp"

_COMMON_OPTIONS = ("-std=c++17", "-fPIC", "-fno-exceptions")
_KERNEL_OPTIONS = (
    "-O1",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fsanitize=thread,alignment",  # for the hooks in checks.cpp
)
# The optimiser would split a 16-byte access into its values, and copy a line into several branches.
_COUNTING_OPTIONS = ("-O0", "-gdwarf-4")


@cache
def command() -> tuple[str, ...]:
    """The compiler that CXX names, or else the system's."""
    for words in (shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]):
        if words and shutil.which(words[0]):
            return tuple(words)
    raise DeviceError("emulated devices need a C++ compiler: install g++ or clang++, or set CXX")


@cache
def load(kernel: Kernel, counting: bool = False) -> ctypes.CDLL:
    """A library with the kernel behind `run_kernel`, and the scheduler behind `run_launch`."""
    return ctypes.CDLL(str(library_file(kernel, counting)))


def library_file(kernel: Kernel, counting: bool) -> Path:
    options = (*_KERNEL_OPTIONS, *(_COUNTING_OPTIONS if counting else ()))
    name = kernel.fingerprint(_toolchain(), *options)
    return cached_file(f"{name}.so", lambda: _build(kernel, options, counting))


@cache
def _toolchain() -> str:
    """A digest of the compiler, the machine and the emulator's own sources."""
    sources = digest_of(*_RUNTIME_SOURCES, _COUNTER_SOURCE, *sorted(_FOLDER.glob("*.h")))
    parts = [*command(), _run("--version"), platform.machine(), sources, *_COMMON_OPTIONS]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:24]


def _runtime_object(source: Path, counting: bool) -> Path:
    macros = ["-DCOUNTING"] if counting else []

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            _run(*_COMMON_OPTIONS, *macros, "-O2", "-c", source, "-o", f"{folder}/o")
            return Path(folder, "o").read_bytes()

    return cached_file(f"{source.stem}-{counting:d}-{_toolchain()}.o", build)


def _build(kernel: Kernel, kernel_options: tuple[str, ...], counting: bool) -> bytes:
    sources = [*_RUNTIME_SOURCES, _COUNTER_SOURCE] if counting else _RUNTIME_SOURCES
    runtime = [_runtime_object(source, counting) for source in sources]
    with tempfile.TemporaryDirectory() as name:
        unit, compiled, library = (Path(name, file) for file in ("unit.cpp", "unit.o", "unit.so"))
        unit.write_text(
            f'#include "cuda.h"\n#include "{kernel.source.name}"\n'
            f'extern "C" void run_kernel() {{ emulator::call({kernel.name}); }}\n'
        )
        folders = [f"-I{folder}" for folder in (_FOLDER, kernel.source.parent, CUDA_FOLDER)]
        options = [*_COMMON_OPTIONS, *kernel_options, *kernel.compiler_options(), *folders]
        _run(*options, "-c", unit, "-o", compiled)
        # Without -Bsymbolic, a kernel named like a function of libc would resolve to that one.
        binding = [] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]
        _run("-shared", *binding, compiled, *runtime, "-o", library)
        return library.read_bytes()


def _run(*arguments: str | Path) -> str:
    done = subprocess.run([*command(), *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout
