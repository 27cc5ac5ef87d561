"""Python functions as C entry points. A parameter's annotation is its C type."""

import ctypes
import gc
import os
import traceback
from functools import cache

from gpugnok.kernels.emulator import execution
from tests.support.software_driver.machine import machine

Int, Long, Size, Text = ctypes.c_int, ctypes.c_longlong, ctypes.c_size_t, ctypes.c_char_p
Address = Handle = ctypes.c_size_t
IntOut, SizeOut, FloatOut = map(ctypes.POINTER, (Int, Size, ctypes.c_float))

# Statuses that the CUDA runtime and driver share.
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_DEVICE = 1, 2, 3, 100, 101
INVALID_HANDLE, NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS = 400, 500, 600, 700
NOT_SUPPORTED, UNKNOWN = 801, 999

#: By the symbol's name.
callbacks = {}


def entry_point(function, name=None, refusal=lambda: 0):
    """It returns a status, with None for success, unless `refusal` gives one first."""
    name = name or function.__name__

    def call(*arguments):
        with execution.lock:
            # A collection could free memory, and so run a stream from the middle of its own work.
            collecting = gc.isenabled()
            gc.disable()
            try:
                machine.calls[name] += 1
                return refusal() or function(*arguments) or 0
            except BaseException:  # it cannot pass through the C caller
                traceback.print_exc()
                return UNKNOWN
            finally:
                if collecting:
                    gc.enable()

    callbacks[name] = ctypes.CFUNCTYPE(Size, *function.__annotations__.values())(call)
    return function


def starts_cuda(function):
    return entry_point(function, refusal=_start)


def needs_context(function):
    return entry_point(function, refusal=lambda: _start() or open_context(machine.card))


def _start():
    """CUDA does not survive a fork."""
    if machine.cuda_status or not machine.cards:
        return machine.cuda_status or NO_DEVICE
    machine.owner = machine.owner or os.getpid()
    return 0 if machine.owner == os.getpid() else NOT_INITIALIZED


def open_context(card):
    card.has_context = card.has_context or card.free > 0
    return card.sticky_status if card.has_context else OUT_OF_MEMORY


def static_text(text):
    """The address of a C string that lives as long as the process."""
    return ctypes.addressof(_buffer(text))


@cache
def _buffer(text):
    return ctypes.create_string_buffer(text.encode())


def write_text(target, text):
    ctypes.memmove(target, text.encode() + b"\0", len(text) + 1)
