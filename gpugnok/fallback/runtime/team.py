"""Threads that share steps of a few microseconds, which is less than the pool takes to wake one.

A *step* is a compiled function `(state, task, thread) -> int` of an address and two numbers. Called
with the task `PLAN`, it does its serial work and returns its number of tasks; then each task runs
once, on any thread. Helpers spin between steps, and end when none has come for a while. The leader
waits only for tasks that have been taken, so a helper that gets no core delays nothing.
"""

import os
import platform
import threading
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.fallback.runtime.simd import advance, typed_intrinsic
from gpugnok.fallback.runtime.structs import Struct, Words, address_of, as_words

PLAN = -1

# A step is shared from about this many cycles of work.
_LEAST_SHARED_CYCLES = 6_000
# A waiting thread offers its core after each so many looks, and a helper ends after about 2 ms.
_LOOKS_A_YIELD, _IDLE_LOOKS = 256, 40_000

# The board has a cache line for the step, one for the count of unfinished tasks, and one for each
# thread's share of the tasks: its next task, above its end.
_LINE_WORDS = 8
_FUNCTION, _STATE, _THREADS, _DISMISSED = range(4)
_UNFINISHED, _SHARES = _LINE_WORDS, 2 * _LINE_WORDS
STEP_SIGNATURE = (types.int64,) * 3


class StepState(Struct):
    """The first fields of every step's state."""

    #: Set by the plan: about how many cycles the step takes on one thread.
    cycles: int


_as_state = StepState.caster()


@cache
def entry_point(step: Any) -> int:
    """The address of a step's machine code. It is compiled, or loaded, on the first call."""
    step.compile(STEP_SIGNATURE)
    result = step.overloads[STEP_SIGNATURE]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


class Team:
    """The calling thread and its helpers."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._board = aligned_zeros((_SHARES + threads * _LINE_WORDS,), np.int64)
        self._board[_THREADS] = threads
        self._address = address_of(self._board)
        self._helpers: dict[int, threading.Thread] = {}

    def ready(self) -> int:
        """Start any helper that is not spinning, and return the board for `take_step`."""
        for number in range(1, self.threads):
            if number not in self._helpers or not self._helpers[number].is_alive():
                entry_point(_help)  # so that no helper is left compiling
                name = f"gpugnok_team_{number}"
                helper = threading.Thread(target=self._serve, args=(number,), name=name)
                self._helpers[number] = helper
                helper.start()
        return self._address

    def dismiss(self) -> None:
        self._board[_DISMISSED] = 1

    def run(self, step: Any, state: int) -> None:
        function = entry_point(step)
        take_step(self.ready(), function, state)

    def _serve(self, number: int) -> None:
        _help(self._address, number, _IDLE_LOOKS)


_own = threading.local()


def team_of(threads: int) -> Team:
    """This thread's own team of that size, whose helpers may still be spinning."""
    team: Team | None = getattr(_own, "team", None)
    if team is None or team.threads != threads:
        if team is not None:
            team.dismiss()
        team = _own.team = Team(threads)
    return team


@typed_intrinsic
def call_step(_: Any, function: Any, state: Any, task: Any, thread: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.call_conv.get_function_type(types.int64, STEP_SIGNATURE)
        callee = builder.inttoptr(values[0], kind.as_pointer())
        result, error = (cgutils.alloca_once(builder, own.pointee) for own in kind.args[:2])
        builder.call(callee, [result, error, *values[1:]])
        return builder.load(result)

    return types.int64(types.int64, *STEP_SIGNATURE), emit


def _atomic(operation: str) -> Any:
    def define(_: Any, word: Any, value: Any) -> Any:
        signature = types.int64(word, types.int64)
        return signature, lambda c, builder, s, v: builder.atomic_rmw(operation, *v, "acq_rel")

    return typed_intrinsic(define)


#: Change a word atomically, and return what it held.
fetch_add, exchange = _atomic("add"), _atomic("xchg")


@typed_intrinsic
def _look(_: Any, word: Any) -> Any:
    return types.int64(word), lambda c, builder, s, v: builder.load_atomic(v[0], "acquire", 8)


@typed_intrinsic
def relax(_: Any, looks: Any) -> Any:
    """Wait a moment in a spin, after this many looks."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def call(name: str, result: Any) -> None:
            kind = ir.FunctionType(result, [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

        if platform.machine() in ("x86_64", "AMD64"):
            call("llvm.x86.sse2.pause", ir.VoidType())
        looks, last = values[0], values[0].type(_LOOKS_A_YIELD - 1)
        with builder.if_then(builder.icmp_signed("==", builder.and_(looks, last), last)):
            call("SwitchToThread" if os.name == "nt" else "sched_yield", ir.IntType(32))

    return types.void(types.int64), emit


@inner
def _take_tasks(board: Words, thread: int) -> int:
    """Work through this thread's share, whose data its cache is likely to hold, and then the
    others'. Returns how many tasks that was."""
    threads, done = board[_THREADS], 0
    for other in range(thread, thread + threads):
        share = advance(board, _SHARES + (other - threads * (other >= threads)) * _LINE_WORDS)
        left = _look(share)
        while left >> 32 < left & 0xFFFFFFFF:
            left = fetch_add(share, 1 << 32)
            if left >> 32 < left & 0xFFFFFFFF:
                # The step cannot change while one of its tasks is unfinished.
                call_step(board[_FUNCTION], board[_STATE], left >> 32, thread)
                done, left = done + 1, _look(share)
    if done:
        fetch_add(advance(board, _UNFINISHED), -done)
    return done


@compiled
def _help(board: int, thread: int, most_looks: int) -> None:
    looks = 0
    while looks < most_looks and not _look(advance(as_words(board), _DISMISSED)):
        looks = 0 if _take_tasks(as_words(board), thread) else looks + 1
        relax(looks)


@compiled
def take_step(board: int, function: int, state: int) -> int:
    """Plan a step and see all its tasks done. Returns its cycles."""
    words, header = as_words(board), _as_state(state)
    header.cycles = 0
    tasks, threads = call_step(function, state, PLAN, 0), words[_THREADS]
    if tasks < 2 or threads == 1 or header.cycles < _LEAST_SHARED_CYCLES:
        for task in range(tasks):
            call_step(function, state, task, 0)
        return header.cycles
    words[_FUNCTION], words[_STATE], words[_UNFINISHED] = function, state, tasks
    for thread in range(threads - 1, -1, -1):
        first, stop = tasks * thread // threads, tasks * (thread + 1) // threads
        exchange(advance(words, _SHARES + thread * _LINE_WORDS), first << 32 | stop)
    _take_tasks(words, tasks * 0)  # for a literal, Numba would compile it a second time
    looks = 0
    while _look(advance(words, _UNFINISHED)):
        looks += 1
        relax(looks)
    return header.cycles
