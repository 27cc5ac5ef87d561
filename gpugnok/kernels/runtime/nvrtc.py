"""Building cubins with NVRTC. It needs CuPy's bindings, but no driver and no GPU."""

from pathlib import Path
from typing import NamedTuple

from gpugnok.kernels.runtime.build_cache import cached_file
from gpugnok.kernels.runtime.kernel import CUDA_FOLDER, Kernel

#: Turing. Older cards lack the shared memory that the tiles assume.
OLDEST_ARCHITECTURE = 75


class CompileError(RuntimeError):
    """A compiler refused a kernel. The message holds its log."""


class Build(NamedTuple):
    cubin: bytes
    log: str


def version() -> tuple[int, int]:
    from cupy_backends.cuda.libs import nvrtc

    return nvrtc.getVersion()


def architectures() -> tuple[int, ...]:
    from cupy_backends.cuda.libs import nvrtc

    return tuple(nvrtc.getSupportedArchs())


def build(kernel: Kernel, architecture: int, *extra_options: str) -> Build:
    from cupy_backends.cuda.libs import nvrtc

    options = [*kernel.compiler_options(), *_target_options(architecture), f"-I{CUDA_FOLDER}"]
    program = nvrtc.createProgram(kernel.source.read_text(), kernel.source.name, [], [])
    try:
        nvrtc.compileProgram(program, [*options, *extra_options])
        # CuPy takes a cubin for a C string and cuts off its last byte, a zero that the file needs.
        return Build(nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise CompileError(f"{kernel.name}: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def cubin_file(kernel: Kernel, architecture: int) -> Path:
    name = kernel.fingerprint(str(version()), *_target_options(architecture))
    return cached_file(f"{name}.cubin", lambda: build(kernel, architecture).cubin)


def _target_options(architecture: int) -> list[str]:
    # No contraction and no flushing of subnormals: the arithmetic is the CPU kernel's.
    return [f"-arch=sm_{architecture}", "-fmad=false", "-ftz=false", "-lineinfo"]
