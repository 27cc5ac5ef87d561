"""Ctrl-C during a run: it is never lost, and never raised where it would do harm."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_UNSAFE_MODULES = (
    *("numba.core.serialize", "namedtuple_"),  # boxing a compiled result would raise SystemError
    "contextlib",  # it would leave a generator suspended, with any lock that it holds
    *("weakref", "_weakrefset"),  # Python would print it and go on
    *("signal", "enum", __name__),  # it would keep the handler from being put back
)

_pressed = False


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """In the block, a Ctrl-C that cannot be raised at once waits for `stop_if_interrupted`.

    So does one that Python swallows, as in a finaliser. A program's own handler is left alone.
    """
    global _pressed
    if not _on_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        signal.signal(signal.SIGINT, _on_interrupt)
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        finally:
            pressed, _pressed = _pressed, False
    if pressed:
        raise KeyboardInterrupt


def stop_if_interrupted() -> None:
    # While one is on its way out, the clean-up must not be stopped too.
    if _pressed and _on_main_thread() and not isinstance(sys.exception(), KeyboardInterrupt):
        raise KeyboardInterrupt


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    global _pressed
    _pressed = True
    if frame is None or not frame.f_globals.get("__name__", "").startswith(_UNSAFE_MODULES):
        raise KeyboardInterrupt


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
