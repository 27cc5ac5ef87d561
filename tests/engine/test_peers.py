"""The all-reduce among workers, with threads for ranks and a wire that counts in this process."""

import pickle
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.engine.cluster import peers
from gpugnok.engine.cluster.peers import MERGES, Mailbox, PeerLost, Peers

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("time_limit")]


@dataclass
class LocalWire:
    address: str
    mailboxes: dict
    deadline: float
    #: The workers that answer nothing.
    frozen: tuple

    def ask(self, worker, request):
        answer, content = Future(), pickle.loads(request.payload)
        if worker not in self.frozen:
            mailbox = self.mailboxes[worker]
            answer.set_result(
                (mailbox.put if request.method == "deliver" else mailbox.standing)(content)
            )
        return answer


def on_ranks(size, work, deadline=60, frozen=()):
    """Each rank's result, or its exception."""
    boxes = {f"worker {rank}": Mailbox() for rank in range(size)}
    ranks = []
    for rank, (name, box) in enumerate(boxes.items()):
        box.working = True
        ranks.append(Peers(rank, list(boxes), box, "", LocalWire(name, boxes, deadline, frozen)))
    with ThreadPoolExecutor(size) as pool:
        ends = [pool.submit(work, rank) for rank in ranks]
    return [end.exception() or end.result() for end in ends]


@pytest.mark.parametrize("size", range(1, 10))
@pytest.mark.parametrize("length", [0, 5, 40_001])
def test_every_rank_gets_numpys_result(size, length, monkeypatch):
    monkeypatch.setattr(peers, "_PART_BYTES", 200_000)
    partials = np.random.default_rng(size).integers(0, 2**64, (size, length), np.uint64)

    def work(rank):
        results = [partials[rank.rank].copy() for _ in MERGES]
        for values, merge in zip(results, MERGES, strict=True):
            rank.all_reduce(values, merge)
        return results

    for results in on_ranks(size, work):
        np.testing.assert_array_equal(results, [partials.sum(0), partials.max(0), partials.min(0)])


@pytest.mark.parametrize(("size", "most"), [(2, 1.01), (8, 1.76), (64, 2.1), (63, 3.1)])
def test_a_ranks_bytes_do_not_grow_with_the_ranks(size, most):
    def work(rank):
        rank.all_reduce(values := np.ones(1 << 16, np.uint64), "sum")
        assert (values == size).all()
        return rank.sent_bytes / values.nbytes

    assert 1 <= max(on_ranks(size, work)) <= most


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(peers, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(peers, "_CLIENT_START_SECONDS", 0)


@pytest.mark.parametrize("answers", [False, True])
def test_the_deadline_names_the_rank_that_is_stuck_and_not_one_that_waits_for_it(hurried, answers):
    def work(rank):
        return rank.enter() if rank.rank == 3 else rank.all_reduce(np.ones(1), "sum")

    *errors, _ = on_ranks(4, work, deadline=0.5, frozen=() if answers else ("worker 3",))
    assert [(type(error), error.worker) for error in errors] == [(PeerLost, "worker 3")] * 3


def test_a_rank_that_still_computes_has_no_deadline(hurried):
    def work(rank):
        threading.Event().wait(1.0 * (rank.rank == 3))
        rank.all_reduce(values := np.ones(1), "sum")
        return values[0]

    assert on_ranks(4, work, deadline=0.3) == [4] * 4


def test_ranks_that_differ_in_an_all_reduce_are_told():
    for error in on_ranks(2, lambda rank: rank.all_reduce(np.ones(1 + rank.rank), "sum")):
        assert isinstance(error, gg.InputError)
        assert "shape (1,)" in str(error) and "shape (2,)" in str(error)


def test_a_rank_that_was_released_with_a_letter_on_its_way_ends_as_cancelled():
    def work(rank):
        if rank.rank == 0:
            threading.Timer(0.05, rank.mailbox.abort).start()
            with pytest.raises(gg.TrainingCancelled):
                rank.all_reduce(np.ones(1), "sum")
            rank.settle()

    error, _ = on_ranks(2, work, frozen=("worker 1",))
    assert isinstance(error, gg.TrainingCancelled)
