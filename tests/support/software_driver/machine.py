"""The state of the simulated host: its cards, their memory, and the work queued on them.

Fresh memory holds poison, and work is put off until something waits for it, so a missing wait or
event gives a wrong answer.
"""

import bisect
import itertools
import mmap
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

MIB, GIB = 1 << 20, 1 << 30

# Only the start of a large block is poisoned, so that pages which nothing uses cost nothing.
_POISONED_BYTES = 16 * MIB
# The handles of the null, legacy and per-thread default streams.
_DEFAULT_STREAMS = (0, 1, 2)


@dataclass(eq=False)
class Card:
    capacity: int = GIB
    architecture: int = 90
    processors: int = 3
    #: Free memory that NVML reports but this process cannot have, as under MIG or MPS.
    withheld: int = 0
    #: Whether the process may open it. NVML counts it either way, and CUDA only if so.
    permitted: bool = True
    #: The status that every wait reports.
    wait_status: int = 0
    #: The status that every call reports once the context is dead.
    sticky_status: int = 0
    #: Whether its streams never report their work as done.
    hanging: bool = False
    used: int = 0
    has_context: bool = False
    launches: int = 0

    @property
    def free(self):
        return self.capacity - self.used


@dataclass(frozen=True, eq=False)
class Block:
    """One allocation. Pinned host memory has no card."""

    content: np.ndarray
    address: int
    nbytes: int
    card: Card | None


@dataclass(eq=False)
class Mark:
    """A point in a stream's work."""

    stream: "Stream"
    reached_at: float | None = None

    def reach(self):
        while self.reached_at is None:
            self.stream.work.popleft()()


class Stream:
    def __init__(self, card, *, default=False, blocking=False):
        self.card, self.default, self.blocking = card, default, blocking
        self.work = deque()
        #: Whether its work is held up by another process.
        self.is_held_up = lambda: False

    def submit(self, task):
        """A card's default stream and its blocking streams wait for each other."""
        if self.default or self.blocking:
            for other in machine.streams_of(self.card):
                if other.work and (other.blocking if self.default else other.default):
                    self.work.append(other.mark().reach)
        self.work.append(task)

    def mark(self):
        mark = Mark(self)
        self.work.append(lambda: setattr(mark, "reached_at", time.perf_counter()))
        return mark

    def drain(self):
        while self.work:
            self.work.popleft()()
        return self.card.sticky_status or self.card.wait_status


class Machine:
    def __init__(self):
        self.reset([])

    def reset(self, cards):
        self.installed = list(cards)
        #: In CUDA's order.
        self.cards = [card for card in cards if card.permitted]
        self.cuda_version = 13000
        #: What starting CUDA, starting NVML, and joining cards through NCCL, report.
        self.cuda_status = self.nvml_status = self.nccl_status = 0
        #: Whether an asynchronous copy reads pageable memory only when it runs, as CUDA may.
        self.reads_pageable_late = False
        #: How often each entry point was called.
        self.calls = Counter()
        #: The process that started CUDA.
        self.owner = None
        self.blocks = []  # by address
        #: What handles stand for: streams, events, modules and the libraries' contexts.
        self.objects = {}
        self._streams = [Stream(card, default=True) for card in self.cards]
        self._handles = itertools.count(16)
        self._thread = threading.local()

    @property
    def current(self):
        """The number of this thread's card."""
        return getattr(self._thread, "current", 0)

    @current.setter
    def current(self, index):
        self._thread.current = index

    @property
    def card(self):
        return self.cards[self.current]

    def register(self, thing):
        self.objects[handle := next(self._handles)] = thing
        return handle

    def new_stream(self, blocking):
        self._streams.append(stream := Stream(self.card, blocking=blocking))
        return self.register(stream)

    def destroy_stream(self, handle):
        """Its work still runs."""
        if not (stream := self.objects.pop(handle)).work:
            self._streams.remove(stream)

    def stream(self, handle):
        return self._streams[self.current] if handle in _DEFAULT_STREAMS else self.objects[handle]

    def streams_of(self, card):
        return [stream for stream in self._streams if stream.card is card]

    def synchronize(self, card):
        return max(stream.drain() for stream in self.streams_of(card))

    def allocate(self, nbytes, card):
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        content = np.frombuffer(pages, np.uint8)
        content[:_POISONED_BYTES] = 0xFF
        block = Block(content, content.ctypes.data, nbytes, card)
        bisect.insort(self.blocks, block, key=_address)
        if card is not None:
            card.used += nbytes
        return block.address

    def free(self, block):
        """As in CUDA, it waits for the work that may use the block."""
        for card in self.cards if block.card is None else [block.card]:
            self.synchronize(card)
        self.blocks.remove(block)
        if block.card is not None:
            block.card.used -= block.nbytes

    def block_at(self, address):
        """None for pageable memory."""
        after = bisect.bisect_right(self.blocks, address, key=_address)
        block = self.blocks[after - 1] if after else None
        return block if block and address < block.address + block.nbytes else None


def _address(block):
    return block.address


machine = Machine()


def plug_in(*cards):
    """Give the machine its cards, before anything starts CUDA."""
    assert machine.owner is None, "CUDA has started"
    machine.reset(cards)
    return machine
