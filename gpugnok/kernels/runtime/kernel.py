"""A kernel built for one shape: its source, its macros and its signature."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, DType, round_up
from gpugnok.fixedpoint import LOW_BITS

#: Includes are relative to this folder. Each kernel lies beside its launcher.
CUDA_FOLDER = Path(__file__).parents[1]

WARP = 32
MAX_THREADS = 1024
#: The most that a thread block may have on sm_75, the oldest target.
MAX_SHARED_BYTES = 64 * 1024

#: The C++ name of each NumPy type that a kernel can read.
C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "i32",
    "uint32": "u32",
    "int64": "i64",
    "uint64": "u64",
    "float32": "float",
    "float64": "double",
}
_NUMPY_TYPES = {c_name: np.dtype(name) for name, c_name in C_TYPES.items()}


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    pointer: bool


@dataclass(frozen=True)
class Kernel:
    """Everything that a build depends on. The kernel's function is named like its file."""

    source: Path
    dtype: DType
    threads: int
    shared_bytes: int
    #: Thread blocks that should fit on one processor at once. It caps a thread's registers.
    resident_blocks: int
    shape: tuple[tuple[str, int | str], ...]

    def __post_init__(self) -> None:
        if self.threads % WARP or not 0 < self.threads <= MAX_THREADS:
            raise ValueError(f"{self.name}: {self.threads} threads are not 1 to 32 whole warps")
        if self.shared_bytes > MAX_SHARED_BYTES:
            raise ValueError(f"{self.name}: {self.shared_bytes} shared bytes do not fit on sm_75")

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every launch looks its kernel up several times."""
        return hash((self.source, self.dtype, self.threads, self.shared_bytes, self.shape))

    @cached_property
    def name(self) -> str:
        return self.source.stem

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return _read_parameters(self.source, self.dtype, dict(self.shape).get("SOURCE"))

    def compiler_options(self) -> list[str]:
        macros = {
            "REAL": C_TYPES[self.dtype.name],
            "THREADS": self.threads,
            "SHARED_BYTES": self.shared_bytes,
            "RESIDENT_BLOCKS": self.resident_blocks,
            "BLOCK_ROWS": BLOCK_ROWS,
            "LOW_BITS": LOW_BITS,
            **dict(self.shape),
        }
        return ["-std=c++17", *(f"-D{name}={value}" for name, value in macros.items())]

    def fingerprint(self, *toolchain: str) -> str:
        """A name for a build, which changes with the source, a header, an option or a tool."""
        files = digest_of(self.source, *sorted(_headers(self.source)))
        parts = "\0".join([files, *self.compiler_options(), *toolchain])
        return f"{self.name}-{hashlib.sha256(parts.encode()).hexdigest()[:24]}"


def specialise(
    source: str | Path,
    dtype: DType,
    *,
    threads: int = 256,
    shared_bytes: int = 0,
    resident_blocks: int = 2,
    **shape: int | str,
) -> Kernel:
    """The kernel with this name, or in this file, for one float type and shape."""
    path = source if isinstance(source, Path) else kernel_sources()[source]
    return Kernel(path, dtype, threads, shared_bytes, resident_blocks, tuple(sorted(shape.items())))


@cache
def kernel_sources() -> dict[str, Path]:
    return {path.stem: path for path in CUDA_FOLDER.glob("*/*.cu")}


def pack_length(width: int, dtype: DType) -> int:
    """The values in the widest load that divides a row, as in common/common.cuh."""
    return int(np.gcd(width, 16 // dtype.itemsize))


def shared_size(dtype: DType, *counts: int) -> int:
    """The bytes of arrays of these lengths in a struct, each aligned to 16."""
    return sum(round_up(count * dtype.itemsize, 16) for count in counts)


@cache
def digest_of(*files: Path) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _headers(source: Path) -> frozenset[Path]:
    """Our headers that a file includes, at any depth."""
    names = re.findall(r'#include "([\w/]+\.cuh)"', source.read_text())
    direct = [CUDA_FOLDER / name for name in names]
    return frozenset(direct).union(*map(_headers, direct))


@cache
def _read_parameters(source: Path, real: DType, source_type: object) -> tuple[Parameter, ...]:
    declaration = re.search(rf"^KERNEL {source.stem}\(([^)]*)\)", source.read_text(), re.MULTILINE)
    if declaration is None:
        raise ValueError(f"{source.name} declares no KERNEL {source.stem}(...)")
    parameters = []
    for text in declaration[1].split(","):
        *words, name = (w for w in re.findall(r"\w+", text) if w not in ("const", "__restrict__"))
        c_type = " ".join(words).replace("SOURCE", str(source_type))
        dtype = real if c_type == "real" else _NUMPY_TYPES[c_type]
        parameters.append(Parameter(name, dtype, "*" in text))
    return tuple(parameters)
