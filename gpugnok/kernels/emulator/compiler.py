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
from gpugnok.kernels.build_cache import cached_file
from gpugnok.kernels.kernel import CUDA_FOLDER, Kernel, digest_of
from gpugnok.kernels.nvrtc import CompileError

_FOLDER = Path(__file__).parent
_RUNTIME_SOURCES = (_FOLDER / "scheduler.cpp", _FOLDER / "checks.cpp")

_COMMON_OPTIONS = ("-std=c++17", "-fPIC", "-fno-exceptions")
_KERNEL_OPTIONS = (
    "-O1",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fsanitize=thread,alignment",  # for the hooks in checks.cpp
)


@cache
def command() -> tuple[str, ...]:
    """The compiler that CXX names, or else the system's."""
    for words in (shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]):
        if words and shutil.which(words[0]):
            return tuple(words)
    raise DeviceError("emulated devices need a C++ compiler: install g++ or clang++, or set CXX")


@cache
def load(kernel: Kernel) -> ctypes.CDLL:
    """A library with the kernel behind `run_kernel`, and the scheduler behind `run_launch`."""
    name = kernel.fingerprint(_toolchain(), *_KERNEL_OPTIONS)
    return ctypes.CDLL(str(cached_file(f"{name}.so", lambda: _build(kernel))))


@cache
def _toolchain() -> str:
    """A digest of the compiler, the machine and the emulator's own sources."""
    sources = digest_of(*_RUNTIME_SOURCES, *sorted(_FOLDER.glob("*.h")))
    parts = [*command(), _run("--version"), platform.machine(), sources, *_COMMON_OPTIONS]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:24]


def _runtime_object(source: Path) -> Path:
    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            _run(*_COMMON_OPTIONS, "-O2", "-c", source, "-o", f"{folder}/o")
            return Path(folder, "o").read_bytes()

    return cached_file(f"{source.stem}-{_toolchain()}.o", build)


def _build(kernel: Kernel) -> bytes:
    with tempfile.TemporaryDirectory() as name:
        unit, compiled, library = (Path(name, file) for file in ("unit.cpp", "unit.o", "unit.so"))
        unit.write_text(
            f'#include "cuda.h"\n#include "{kernel.source.name}"\n'
            f'extern "C" void run_kernel() {{ emulator::call({kernel.name}); }}\n'
        )
        folders = [f"-I{folder}" for folder in (_FOLDER, kernel.source.parent, CUDA_FOLDER)]
        options = [*_COMMON_OPTIONS, *_KERNEL_OPTIONS, *kernel.compiler_options(), *folders]
        _run(*options, "-c", unit, "-o", compiled)
        # Without -Bsymbolic, a kernel named like a function of libc would resolve to that one.
        binding = [] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]
        _run("-shared", *binding, compiled, *map(_runtime_object, _RUNTIME_SOURCES), "-o", library)
        return library.read_bytes()


def _run(*arguments: str | Path) -> str:
    done = subprocess.run([*command(), *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout
