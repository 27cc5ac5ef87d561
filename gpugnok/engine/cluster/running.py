"""Running a user's function on every owner of a placement. It is never run a second time."""

import pickle
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.engine.cluster.messages import Command
from gpugnok.engine.cluster.peers import Mailbox, Peers
from gpugnok.engine.cluster.placement import ClusterPlacement
from gpugnok.engine.cluster.ranks import PATIENCE_SECONDS, RankFailure, Worker, free_port, run_ranks
from gpugnok.engine.placement import Placement
from gpugnok.errors import DeviceError, DeviceFault, InputError


def run_function(
    function: Callable[[Worker], Any], placement: Placement, y: Array | None
) -> list[Any]:
    """The results by rank. An owner's rank is its place in the shard map."""
    owners, runs = placement.shard_map.owners, placement.shard_map.runs()
    targets = [
        None
        if y is None
        else np.concatenate([y[r.start : r.stop] for r in runs if r.owner == owner])
        for owner in owners
    ]
    if isinstance(placement, ClusterPlacement):
        return _on_cluster(function, placement, targets)
    mailbox, addresses, rendezvous = Mailbox(), [o.worker for o in owners], free_port("127.0.0.1")
    mailbox.working = True
    workers = [
        Worker(placement, owner.device, own, Peers(rank, addresses, mailbox, "", None), rendezvous)
        for rank, (owner, own) in enumerate(zip(owners, targets, strict=True))
    ]
    results, failures = run_ranks(function, workers, mailbox)
    for rank, error in failures:
        error.add_note(f"Raised by rank {rank}, on {owners[rank].device}")
        raise error
    return results


def _on_cluster(
    function: Callable[[Worker], Any], placement: ClusterPlacement, targets: list[Array | None]
) -> list[Any]:
    import cloudpickle

    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:
        raise InputError(f"function cannot be sent to the workers: {error}") from None
    group, layout, session = placement.group, placement.supply(), uuid.uuid4().hex
    owners, first = layout.shard_map.owners, layout.workers[0]
    try:
        rendezvous = group.call({first: [("rendezvous",)]}, session)[first]
        commands: dict[str, list[Command]] = {}
        for worker in layout.workers:
            own = {rank: targets[rank] for rank, o in enumerate(owners) if o.worker == worker}
            commands[worker] = [("run_function", pickled, layout, own, rendezvous)]
        answers = group.ask(commands, session, patience=2 * PATIENCE_SECONDS)
        group.check(commands)
        failures = [answer for answer in answers.values() if isinstance(answer, RankFailure)]
        if not failures:
            group.raise_if_failed(answers)
    except DeviceFault as fault:
        ranks = [str(rank) for rank, owner in enumerate(owners) if owner.worker in group.lost]
        whose = f"the worker of rank {', '.join(ranks)}: " if ranks else ""
        raise DeviceError(f"{whose}{fault}; the function is not run again") from None
    finally:
        group.close_session(session, layout.workers)
    if failures:
        # Another library's ranks may fail as soon as one does, and their news may come first.
        first_error = failures[0].restored()
        for later in failures[1:]:
            first_error.add_note(f"{later.heading}:\n{later.trace}")
        raise first_error
    results = {rank: result for own in answers.values() for rank, result in own.items()}
    return [pickle.loads(results[rank]) for rank in range(len(owners))]
