"""Ctrl-C ends a fit as a KeyboardInterrupt, wherever it lands."""

import signal
import sys
import weakref

import numba
import numpy as np
import pytest

import gpugnok as gg
from gpugnok.engine.progress import Callback, with_callback

pytestmark = pytest.mark.host_only

X = np.random.default_rng(0).normal(size=(300, 2))


def fit(on_iteration):
    with with_callback(Callback(on_iteration)):
        gg.GradientBoostingRegressor(n_estimators=9, max_depth=1, device="cpu").fit(X, X[:, 0])


def test_one_that_lands_while_compiled_code_boxes_its_result():
    seen, returns_an_array = [], numba.njit(lambda values: values)
    returns_an_array(X)

    def call_compiled_code(now):
        sys.setprofile(press_in_numba)
        returns_an_array(X)
        seen.append(now.iteration)

    def press_in_numba(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "_numba_unpickle":
            sys.setprofile(None)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    try:
        with pytest.raises(KeyboardInterrupt):
            fit(call_compiled_code)
    finally:
        sys.setprofile(None)
    assert seen == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("iteration", [2, 9])
def test_one_that_a_finaliser_swallows(iteration):
    seen = []

    def press_in_finaliser(now):
        seen.append(now.iteration)
        if now.iteration == iteration:
            weakref.finalize(set(), lambda: signal.raise_signal(signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        fit(press_in_finaliser)
    assert seen[-1] == iteration
    fit(lambda now: seen.append(now.iteration))
    assert seen[-1] == 9


def test_a_programs_own_handler_stays():
    heard = []
    before = signal.signal(signal.SIGINT, lambda number, frame: heard.append(number))
    try:
        fit(lambda now: signal.raise_signal(signal.SIGINT))
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(heard) == 9
