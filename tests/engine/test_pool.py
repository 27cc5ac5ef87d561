"""The threads that run CPU passes."""

import weakref
from functools import partial

import numpy as np

from gpugnok.fallback.runtime import pool


def test_a_helper_that_wakes_late_does_not_keep_the_rows_alive(monkeypatch):
    waiting, rows = [], np.arange(4)
    monkeypatch.setattr(pool._pool, "submit", lambda *call: waiting.append(call))
    alive = weakref.ref(rows)
    totals = pool.share_out(range(4), partial(lambda x, at: sum(x[i] for i in at), rows), 2)
    del rows
    assert totals == [6] and len(waiting) == 1
    assert alive() is None
