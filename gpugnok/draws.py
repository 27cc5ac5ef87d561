"""Random numbers as a hash of (seed, purpose, global row number).

No generator has a position, so a row draws the same number in whichever partition it lies.
The host derives a key here. kernels/common/hashing.cuh and fallback/common/hashing.py mix that key
with the row number, by the SplitMix64 finaliser of Steele, Lea and Flood.
"""

import hashlib

import numpy as np


def derive_key(seed: int, *purpose: str | int) -> int:
    """A 64-bit key for one use of a seed, unrelated to the key for any other purpose."""
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def host_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """A generator for draws that are made once, on the host, and belong to no row."""
    return np.random.Generator(np.random.PCG64(derive_key(seed, *purpose)))
