"""Random numbers as a hash of (seed, purpose, global row number).

No generator has a position, so a row draws the same number in whichever partition it lies.
The host derives a key here. kernels/common/hashing.cuh and fallback/common/hashing.py mix that key
with the row number, by the SplitMix64 finaliser of Steele, Lea and Flood.
"""

import hashlib

import numpy as np

from gpugnok.arrays import Array


def derive_key(seed: int, *purpose: str | int) -> int:
    """A 64-bit key for one use of a seed, unrelated to the key for any other purpose."""
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def host_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """A generator for draws that are made once, on the host, and belong to no row."""
    return np.random.Generator(np.random.PCG64(derive_key(seed, *purpose)))


def upper_hashes(key: int, first_row: int, count: int) -> Array:
    """The upper 32 bits that the kernels draw for these consecutive rows."""
    z = np.arange(first_row, first_row + count, dtype=np.uint64) * 0x9E3779B97F4A7C15 + key
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return (z ^ z >> 31) >> 32
