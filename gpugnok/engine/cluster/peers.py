"""All-reduce among ranks that send one another messages, with a deadline on every wait.

Ranks pair up as in a butterfly, a tree in which every rank is a root. A small array takes
log2(ranks) steps. A large one is halved at each step and gathered again, so that a rank sends twice
its bytes, however many ranks there are.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.cluster.messages import Request, Wire, dumps
from gpugnok.errors import InputError, TrainingCancelled

MERGES: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}

# Up to this size, another step costs more than the bytes that halving saves.
_WHOLE_BYTES = 32 << 10
# Longer arrays go in parts, so that no message can outlast the deadline.
_PART_BYTES = 16 << 20
_POLL_SECONDS = 0.1
# A rank that is kept waiting asks the others how they stand, once in so many polls.
_POLLS_A_QUESTION = 10
# The client has the same deadline and names the cause better, so it gets this much of a start.
_CLIENT_START_SECONDS = 2.0


class Aborted(TrainingCancelled):
    """This rank has stopped because another failed, or the run was cancelled."""


class PeerLost(Exception):
    """Another worker cannot be reached, or has held up an all-reduce past its deadline."""

    def __init__(self, worker: str | None, why: str) -> None:
        """`worker` is None where NCCL is at fault."""
        super().__init__(worker, why)
        self.worker, self.why = worker, why


class Letter(NamedTuple):
    receiver: int
    sender: int
    #: Counts the letters between these two, which may overtake one another.
    number: int
    #: What the sender is merging. Ranks that differ in it would get nonsense.
    subject: str
    values: Array


class Standing(NamedTuple):
    #: How many all-reduces a rank has begun.
    entered: int
    working: bool
    finished: bool
    #: Whether it is itself waiting for another rank.
    waiting: bool


class Mailbox:
    """What the ranks of one process have been sent, and how far each has come."""

    def __init__(self) -> None:
        self.cancel = threading.Event()
        self.entered: Counter[int] = Counter()
        self.finished: set[int] = set()
        self.waiting: set[int] = set()
        self.working = False
        self._failure: Callable[[], Exception] | None = None
        self._letters: dict[tuple[int, int, int], Letter] = {}
        self._changed = threading.Condition()

    def put(self, letter: Letter) -> None:
        with self._changed:
            if self._failure is None:
                self._letters[letter[:3]] = letter
                self._changed.notify_all()

    def take(self, key: tuple[int, int, int], seconds: float) -> Letter | None:
        with self._changed:
            self._changed.wait_for(lambda: key in self._letters or self._failure, seconds)
            return self._letters.pop(key, None)

    def standing(self, rank: int) -> Standing:
        finished, waiting = rank in self.finished, rank in self.waiting
        return Standing(self.entered[rank], self.working, finished, waiting)

    def abort(self, failure: Callable[[], Exception] | None = None) -> None:
        """Release every rank that waits, now or later. The first cause is the one they raise."""
        with self._changed:
            stopped = partial(Aborted, "another rank has failed, or the run was cancelled")
            self._failure = self._failure or failure or stopped
            self._letters.clear()
            self.cancel.set()
            self._changed.notify_all()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure()


class Peers:
    """One rank's view of all ranks. They must make the same all-reduces, in the same order."""

    def __init__(
        self, rank: int, workers: Sequence[str], mailbox: Mailbox, session: str, wire: Wire | None
    ) -> None:
        """`workers` has each rank's address. Without a `wire`, all ranks are in this process."""
        self.rank, self.size, self.workers = rank, len(workers), workers
        #: The bytes that it has sent to other processes.
        self.sent_bytes = 0
        self.mailbox, self._session, self._wire = mailbox, session, wire
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._in_transit: list[tuple[int, Future[Any]]] = []
        self._subject = ""

    def all_reduce(self, values: Array, merge: str) -> None:
        """Replace a contiguous array by its merge over all ranks, which all get the same bits."""
        self._subject = f"the {merge} of {values.dtype} values of shape {values.shape}"
        flat, step = values.reshape(-1), _PART_BYTES // values.itemsize
        for start in range(0, max(flat.size, 1), step):
            self.enter()
            self._all_reduce(flat[start : start + step], MERGES[merge])

    def enter(self) -> None:
        """Begin an all-reduce. Its deadline runs once every rank has begun it."""
        self.mailbox.check()
        self.mailbox.entered[self.rank] += 1

    def settle(self) -> None:
        """Wait until all that was sent has arrived, so that no rank still depends on this one."""
        for rank, delivery in self._in_transit:
            self.wait(partial(is_done, delivery), rank)
        self._in_transit.clear()
        self.mailbox.check()

    def _all_reduce(self, values: Array, merge: np.ufunc) -> None:
        """A rank past the greatest power of two leaves its part to a partner."""
        wings = 1 << self.size.bit_length() - 1
        partner = self.rank ^ wings
        if self.rank >= wings:
            self._send(partner, values)
            values[:] = self._receive(partner)
            return
        if partner < self.size:
            merge(values, self._receive(partner), out=values)
        self._butterfly(values, merge, 1, wings)
        if partner < self.size:
            self._send(partner, values)

    def _butterfly(self, values: Array, merge: np.ufunc, bit: int, wings: int) -> None:
        if bit == wings:
            return
        peer, upper = self.rank ^ bit, bool(self.rank & bit)
        halves = values[: len(values) // 2], values[len(values) // 2 :]
        whole = values.nbytes <= _WHOLE_BYTES or 2 * bit == wings
        kept, given = (values, values) if whole else (halves[upper], halves[not upper])
        self._send(peer, given)
        arrived = self._receive(peer)
        merge(*((arrived, kept) if upper else (kept, arrived)), out=kept)
        self._butterfly(kept, merge, 2 * bit, wings)
        if not whole:
            self._send(peer, kept)
            given[:] = self._receive(peer)

    def _is_here(self, rank: int) -> bool:
        return self._wire is None or self.workers[rank] == self._wire.address

    def _send(self, rank: int, values: Array) -> None:
        letter = Letter(rank, self.rank, self._sent[rank], self._subject, values)
        self._sent[rank] += 1
        if self._is_here(rank):
            self.mailbox.put(letter._replace(values=values.copy()))
            return
        payload = dumps(letter)
        self.sent_bytes += len(payload)
        self._in_transit = [sent for sent in self._in_transit if not sent[1].done()]
        self._in_transit.append((rank, self._ask(rank, "deliver", payload)))

    def _ask(self, rank: int, method: str, payload: bytes) -> Future[Any]:
        mailbox, worker = self.mailbox, self.workers[rank]

        def note_failure(asked: Future[Any]) -> None:
            if not asked.cancelled() and (error := asked.exception()) is not None:
                mailbox.abort(partial(PeerLost, worker, f"another worker cannot reach it: {error}"))

        assert self._wire is not None
        asked = self._wire.ask(worker, Request(method, self._session, payload))
        asked.add_done_callback(note_failure)
        return asked

    def _receive(self, rank: int) -> Array:
        key = self.rank, rank, self._received[rank]
        self._received[rank] += 1
        letter: Letter = self.wait(partial(self.mailbox.take, key), rank)
        if letter.subject != self._subject:
            raise InputError(
                f"ranks differ in an all-reduce: rank {self.rank} asks for {self._subject}, "
                f"and rank {rank} for {letter.subject}"
            )
        return letter.values

    def wait(self, ready: Callable[[float], Any], awaited: int | None) -> Any:
        """What `ready` gives, once that is true. It is told how many seconds it may block.

        A rank that is still computing may take any time. Otherwise the wait ends at the deadline,
        which is counted in polls, so that a pause of this process is not blamed on another.
        """
        questions: dict[int, Future[Standing]] = {}
        #: The poll at which each rank last answered, and what it said.
        heard: dict[int, tuple[int, Standing]] = {}
        polls, stalled, entered = 0, 0.0, self.mailbox.entered[self.rank]
        self.mailbox.waiting.add(self.rank)
        try:
            while not (found := ready(_POLL_SECONDS)):
                self.mailbox.check()
                polls, stalled = polls + 1, stalled + _POLL_SECONDS
                if polls % _POLLS_A_QUESTION == 0:
                    others = set(range(self.size)) - {self.rank, *questions}
                    questions.update({rank: self._standing(rank) for rank in others})
                for rank in [r for r, q in questions.items() if q.done() and not q.exception()]:
                    standing = questions.pop(rank).result()
                    heard[rank] = polls, standing
                    if standing.entered < entered and standing.finished:
                        raise InputError(f"rank {rank} has returned without joining an all-reduce")
                    if standing.entered < entered and standing.working and not standing.waiting:
                        stalled = 0.0
                if self._wire and stalled > self._wire.deadline + _CLIENT_START_SECONDS:
                    since = polls - stalled / 2 / _POLL_SECONDS
                    recent = {rank: own for rank, (at, own) in heard.items() if at > since}
                    why = f"an all-reduce did not end in {self._wire.deadline:g} s"
                    raise PeerLost(self._culprit(recent, awaited), why)
        except BaseException:
            while self._in_transit:
                self._in_transit.pop()[1].cancel()
            raise
        finally:
            for question in questions.values():
                question.cancel()
        self.mailbox.waiting.discard(self.rank)  # one that has given up is not to blame
        return found

    def _culprit(self, standings: Mapping[int, Standing], awaited: int | None) -> str | None:
        """Who holds up an all-reduce. The awaited rank may only be waiting for a third."""
        entered, others = self.mailbox.entered[self.rank], set(range(self.size)) - {self.rank}
        silent = others - standings.keys()
        stuck = {
            rank
            for rank, own in standings.items()
            if not own.waiting
            and (own.entered < entered or (own.entered == entered and own.working))
        }
        suspects = silent or stuck
        blamed = awaited if awaited in suspects else min(suspects, default=awaited)
        return None if blamed is None else self.workers[blamed]

    def _standing(self, rank: int) -> Future[Standing]:
        if not self._is_here(rank):
            return self._ask(rank, "standing", dumps(rank))
        known: Future[Standing] = Future()
        known.set_result(self.mailbox.standing(rank))
        return known


def is_done(future: Future[Any], seconds: float) -> bool:
    """For `Peers.wait`."""
    try:
        future.exception(seconds)
    except TimeoutError:
        return False
    return True
