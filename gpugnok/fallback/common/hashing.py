"""Random bits from a key and a number, as in kernels/common/hashing.cuh. See gpugnok/draws.py."""

from numpy import uint64

from gpugnok.fallback.runtime.jit import inner


@inner
def mix(key: uint64, number: uint64) -> uint64:
    z = key + number * uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> uint64(27)) * uint64(0x94D049BB133111EB)
    return z ^ z >> uint64(31)
