"""Running a test in a process of its own, with the driver installed and CUDA not yet started.

The processes are forked from one server that has done the imports, so each costs little.
"""

import contextlib
import faulthandler
import functools
import io
import multiprocessing
import os
import pickle
import sys
import traceback
import warnings
from multiprocessing import forkserver
from unittest import mock

import gpugnok as gg
from tests.support.software_driver.linking import obstacle

TIME_LIMIT = 600  # cold caches build every kernel twice


def isolated(test):
    """Its arguments are pickled. It may change what it likes, as its process ends with it."""

    @functools.wraps(test)
    def run(**arguments):
        import cloudpickle  # by value, the test keeps pytest's rewritten assertions
        import pytest

        if reason := obstacle():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        context = _context()
        receiver, sender = context.Pipe(duplex=False)
        call = cloudpickle.dumps(functools.partial(test, **arguments))
        process = context.Process(target=_child, args=(call, sender))
        process.start()
        sender.close()
        try:
            failure = receiver.recv() if receiver.poll(TIME_LIMIT) else "the test hangs"
        except EOFError:
            failure = "the test's process died"
        finally:
            process.kill()
            process.join()
            receiver.close()
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.software_driver.preload"])
    # Before Python 3.12.8 the server does not inherit the search path.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        forkserver.ensure_running()
    return context


def _child(call, sender):
    """Sends a traceback, or None. What the test prints, and errors in finalizers, go with it."""
    import tests.support.software_driver.preload  # noqa: F401 (the server hides its errors)

    faulthandler.enable()
    gg.set_config(on_fault="raise")
    warnings.simplefilter("error", gg.FallbackWarning)
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            pickle.loads(call)()
    except BaseException:  # pytest's failures are no Exceptions
        sender.send(f"{traceback.format_exc()}\n{output.getvalue()}")
    else:
        sender.send(None)
