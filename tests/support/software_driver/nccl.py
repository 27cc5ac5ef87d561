"""NCCL's all-reduces of 64-bit integers, within a process or with a rank in each of several."""

import ctypes
import os
import threading
from dataclasses import dataclass
from functools import cache

import numpy as np

from tests.support.software_driver.entry_points import (
    Address,
    Handle,
    Int,
    IntOut,
    Size,
    SizeOut,
    entry_point,
    static_text,
)
from tests.support.software_driver.machine import Card, machine
from tests.support.software_driver.nccl_member import Member

VERSION = 22809

_INVALID_ARGUMENT, _INVALID_USAGE = 4, 5
_UINT64 = 5
_REDUCTIONS = {0: np.add, 2: np.maximum}


@dataclass
class _Rank:
    card: Card
    clique: list


class _Group(threading.local):
    #: None outside a group.
    calls = None


_group = _Group()


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


@entry_point
def ncclGetVersion(version: IntOut):
    version[0] = VERSION


@entry_point
def ncclGetErrorString(status: Int):
    return static_text(f"status {status}")


@entry_point
def ncclCommInitAll(handles: SizeOut, count: Int, indices: IntOut):
    if machine.nccl_status:
        return machine.nccl_status
    clique = [machine.cards[index] for index in indices[:count]]
    for rank, card in enumerate(clique):
        handles[rank] = machine.register(_Rank(card, clique))
    return 0


@entry_point
def ncclGetUniqueId(target: Address):
    """A real one holds an address, and so zeros."""
    ctypes.memmove(target, bytes(8) + os.urandom(120), 128)


@entry_point
def ncclCommInitRankConfig(handle: SizeOut, count: Int, name: _UniqueId, rank: Int, _: Address):
    if machine.nccl_status:
        return machine.nccl_status
    handle[0] = machine.register(Member(machine.card, bytes(name), rank, count))
    return 0


@entry_point
def ncclCommGetAsyncError(handle: Handle, status: IntOut):
    status[0] = machine.objects[handle].status


@entry_point
def ncclCommDestroy(handle: Handle):
    del machine.objects[handle]


@entry_point
def ncclCommAbort(handle: Handle):
    """Outside a group, one rank could wait for ever on the next."""
    if isinstance(member := machine.objects[handle], Member):
        member.aborted = True
        return ncclCommDestroy(handle)
    return _INVALID_USAGE if _group.calls is None else ncclCommDestroy(handle)


@entry_point
def ncclGroupStart():
    _group.calls = []


@entry_point
def ncclAllReduce(
    source: Address,
    target: Address,
    count: Size,
    dtype: Int,
    operation: Int,
    handle: Handle,
    stream_handle: Handle,
):
    rank, stream = machine.objects.get(handle), machine.stream(stream_handle)
    if _group.calls is None and not isinstance(rank, Member):
        return _INVALID_USAGE
    cards = {stream.card, machine.block_at(source).card, machine.block_at(target).card}
    if rank is None or cards != {rank.card} or dtype != _UINT64:
        return _INVALID_ARGUMENT
    cells = [
        np.ctypeslib.as_array((ctypes.c_uint64 * count).from_address(at)) for at in (source, target)
    ]
    if isinstance(rank, Member):
        return rank.all_reduce(stream, *cells, _REDUCTIONS[operation])
    return _group.calls.append((rank, stream, *cells, _REDUCTIONS[operation]))


@entry_point
def ncclGroupEnd():
    calls, _group.calls = _group.calls, None
    if not calls:
        return 0
    ranks, streams, sources, targets, reductions = zip(*calls, strict=True)
    if [rank.card for rank in ranks] != ranks[0].clique or len(set(reductions)) > 1:
        return _INVALID_USAGE  # on cards, it would hang
    arrivals = [stream.mark() for stream in streams]

    @cache
    def total():
        for arrival in arrivals:
            arrival.reach()
        return reductions[0].reduce(sources)

    for stream, target in zip(streams, targets, strict=True):
        stream.submit(lambda target=target: np.copyto(target, total()))
    return 0
