"""Putting the entry points where CuPy and pynvml look for NVIDIA's.

The shared libraries are stubs, loaded first under NVIDIA's names. The CUDA runtime is linked into
CuPy statically. In both, each function's first bytes become a jump to its Python callback.
"""

import atexit
import ctypes
import hashlib
import mmap
import platform
import re
import struct
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from gpugnok.kernels.emulator import compiler
from gpugnok.kernels.runtime.build_cache import cached_file

# Importing these adds their callbacks.
from tests.support.software_driver import cublas, cudart, libcuda, nccl, nvml  # noqa: F401
from tests.support.software_driver.entry_points import NOT_SUPPORTED, callbacks, entry_point
from tests.support.software_driver.machine import plug_in

#: The release whose calls are answered. pyproject.toml pins it for the tests.
CUPY, CUPY_RELEASE = "cupy-cuda13x", "14.2"

_RETURN_ZERO = b"\x31\xc0\xc3"  # xor eax, eax; ret

_libc = ctypes.CDLL(None, use_errno=True)


def obstacle():
    """Why the driver cannot run here, if it cannot."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the software driver needs x86-64 Linux"
    found = next(metadata.distributions(name=CUPY), None)
    if found is None or not found.version.startswith(f"{CUPY_RELEASE}."):
        return f"the software driver needs {CUPY} {CUPY_RELEASE}"
    return None


def install(*cards):
    """For the rest of the process. Gives the machine."""
    assert obstacle() is None, obstacle()
    assert "cupy" not in sys.modules, "install the software driver before importing CuPy"
    machine = plug_in(*cards)
    libcuda.note_builds()
    addresses = {
        **_stub("libcuda.so.1", _answered("cu")),
        **_stub("libnvidia-ml.so.1", _answered("nvml")),
        **_stub("libcublasLt.so.13", []),
        **_stub("libcublas.so.13", _symbols("libs/cublas", "cublas", "-Du"), versioned=True),
        **_stub("libnccl.so.2", _symbols("libs/nccl", "nccl", "-Du")),
        **_static_runtime(),
    }
    for name, address in addresses.items():
        if name not in callbacks:
            entry_point(_unsupported(name), name)
        # mov rax, callback; jmp rax
        _overwrite(address, struct.pack("<2sQ2s", b"\x48\xb8", _at(callbacks[name]), b"\xff\xe0"))

    @atexit.register
    def disconnect():
        """CuPy still frees things once the interpreter can no longer be called."""
        for address in addresses.values():
            _overwrite(address, _RETURN_ZERO)

    return machine


def _unsupported(name):
    def refuse():
        print(f"the software driver lacks {name}", file=sys.stderr)
        return NOT_SUPPORTED

    return refuse


def _answered(prefix):
    return [name for name in callbacks if re.match(f"{prefix}[A-Z]", name)]


def _extension(module):
    folder = Path(metadata.distribution(CUPY).locate_file("cupy_backends/cuda"))
    return next(folder.glob(f"{module}.*.so"))


def _symbols(module, prefix, option):
    """The names with this prefix in one of CuPy's extensions, and their offsets if defined."""
    listing = subprocess.check_output(["nm", option, _extension(module)], text=True)
    found = re.findall(rf"^(\w*) +[tTU] ({prefix}[A-Z_]\w*)(?:@.*)?$", listing, re.MULTILINE)
    return {name: int(offset or "0", 16) for offset, name in found}


def _static_runtime():
    start = _at(ctypes.CDLL(str(_extension("api/runtime"))).PyInit_runtime)
    offsets = _symbols("api/runtime", "(?:cuda|PyInit)", "--defined-only")
    base = start - offsets.pop("PyInit_runtime")
    return {name: base + offset for name, offset in offsets.items()}


def _stub(soname, names, versioned=False):
    """Load a library of empty functions, each with room for a jump. Gives their addresses."""
    source = '.section .note.GNU-stack,"",@progbits\n.text\n' + "".join(
        f".globl {name}\n.type {name},@function\n{name}: .fill 16,1,0xcc\n" for name in names
    )

    def build():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "stub.s").write_text(source)
            link = f"-Wl,-soname,{soname}" + ",--default-symver" * versioned
            options = ["-shared", "-nostdlib", link, "stub.s", "-o", soname]
            subprocess.run([*compiler.command(), *options], cwd=folder, check=True)
            return Path(folder, soname).read_bytes()

    file = cached_file(f"stub-{hashlib.sha256(source.encode()).hexdigest()[:24]}-{soname}", build)
    library = ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL)
    return {name: _at(library[name]) for name in names}


def _at(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _overwrite(address, code):
    page = address - address % mmap.PAGESIZE
    length = ctypes.c_size_t(address + len(code) - page)
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    if _libc.mprotect(ctypes.c_void_p(page), length, access):
        raise OSError(ctypes.get_errno(), "cannot make the code writable")
    ctypes.memmove(address, code, len(code))
