"""Times that no version can beat. Each floor checks its own result at every call.

With several devices, a floor is the first one's share of the work.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import numba
import numpy as np

from bench.rows import DTYPE, Rows
from bench.setting import Setting
from bench.spec import Call, Clocked, Contender
from gpugnok.arrays import Array, ceil_div
from gpugnok.fallback.runtime.pool import share_out
from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.stream import Argument, Stream, Traffic

HOST_READ, DEVICE_READ, ARITHMETIC = "one read, CPU", "one read, GPU", "arithmetic floor, GPU"

_CHAINS, _STEPS = 8, 32
READ_KERNEL = specialise(Path(__file__).with_name("one_read.cu"), DTYPE, IN_FLIGHT=8)
FMA_KERNEL = specialise(
    Path(__file__).with_name("multiply_adds.cu"), DTYPE, CHAINS=_CHAINS, STEPS=_STEPS
)

# A chain counts in float32, which is exact only up to 2^24.
_MOST_TURNS = 2**23 // _STEPS
_TIMED_LAUNCHES = 4
_TASK_WORDS = 1 << 20


def host_read(rows: Rows) -> Contender:
    def prepare() -> Call:
        words = rows.words
        expected = int(words.sum(dtype=np.uint32))

        def work(tops: Iterator[int]) -> int:
            return sum(int(_add_words(words[top : top + _TASK_WORDS])) for top in tops)

        def call() -> Clocked:
            began = time.perf_counter()
            parts = share_out(range(0, len(words), _TASK_WORDS), work, rows.setting.threads)
            seconds = time.perf_counter() - began
            _expect(sum(parts) % 2**32, expected)
            return Clocked(seconds)

        return call

    return Contender(HOST_READ, "floor", "host", prepare)


def device_read(rows: Rows) -> Contender:
    def prepare() -> Call:
        count = ceil_div(len(rows.words), len(rows.setting.devices))
        words = rows.on_device.words.part(0, count)
        expected = int(rows.words[:count].sum(dtype=np.uint32))
        stream = Stream(words.device, Traffic())
        blocks = stream.grid(READ_KERNEL, count, READ_KERNEL.threads)

        def call() -> Clocked:
            seconds, accumulators = _launches(stream, READ_KERNEL, blocks, words, count)
            for total in accumulators:
                _expect(total % 2**32, expected)
            return Clocked(seconds)

        return call

    return Contender(DEVICE_READ, "floor", "device", prepare)


def arithmetic(setting: Setting, multiply_adds: int) -> Contender:
    """The time of this many float32 multiply-adds, at the rate that the device reaches now."""

    def prepare() -> Call:
        share = ceil_div(multiply_adds, len(setting.devices))
        stream = Stream(setting.devices[0], Traffic())
        blocks = stream.grid(FMA_KERNEL, share)
        each_turn = blocks * FMA_KERNEL.threads * _CHAINS * _STEPS
        turns = min(ceil_div(share, each_turn), _MOST_TURNS)

        def call() -> Clocked:
            seconds, accumulators = _launches(stream, FMA_KERNEL, blocks, turns, 1.0, 1.0)
            for total in accumulators:
                _expect(total, turns * each_turn)
            return Clocked(seconds * share / (turns * each_turn))

        return call

    return Contender(ARITHMETIC, "floor", "device", prepare)


def _launches(
    stream: Stream, kernel: Kernel, blocks: int, *arguments: Argument
) -> tuple[float, list[int]]:
    """The device's time for one launch, and each launch's total.

    An untimed launch goes first, so that the others are queued by the time the device wants them.
    """
    accumulators = stream.zeros(1 + _TIMED_LAUNCHES, np.uint64)
    stream.launch(kernel, blocks, *arguments, accumulators.part(0, 1))
    began = stream.queue.record()
    for at in range(1, accumulators.size):
        stream.launch(kernel, blocks, *arguments, accumulators.part(at, at + 1))
    ended = stream.queue.record()
    found = stream.fetch(accumulators).tolist()
    return stream.queue.seconds_between(began, ended) / _TIMED_LAUNCHES, found


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _add_words(words: Array) -> np.uint32:
    # One run at a time leaves the memory system idle; four keep more prefetches going.
    length = len(words) // 4
    a, b, c, d = words, words[length:], words[2 * length :], words[3 * length :]
    total = np.uint32(0)
    for i in range(length):
        total = np.uint32(total + a[i] + b[i] + c[i] + d[i])
    for i in range(4 * length, len(words)):
        total = np.uint32(total + words[i])
    return total


def _expect(found: int, expected: int) -> None:
    if found != expected:
        raise ArithmeticError(f"its total is {found}, but should be {expected}")
