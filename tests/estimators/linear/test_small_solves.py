"""Small solves keep BLAS to one thread, and leave it as they found it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from scipy.linalg import lapack
from threadpoolctl import threadpool_limits

import gpugnok as gg
from gpugnok.algos.linear import small_solves
from tests.support.linear_samples import one_hot

pytestmark = pytest.mark.host_only


def counts():
    return {library.get_num_threads() for library in small_solves._libraries()}


@pytest.fixture(autouse=True)
def two_threads():
    with threadpool_limits(2, "blas"):
        yield


@pytest.mark.parametrize("kind", [gg.Ridge, gg.LogisticRegression])
def test_a_fit_factors_on_one_thread(kind, monkeypatch):
    (X, y), seen, factor = one_hot(1100), set(), lapack.dpotrf
    monkeypatch.setattr(lapack, "dpotrf", lambda *a, **k: seen.update(counts()) or factor(*a, **k))
    kind(device="cpu").fit(X, 1.0 * (y > y.mean()))
    assert seen == {1} and counts() == {2}


def test_the_last_of_overlapping_fits_restores_the_count():
    first, second = small_solves.blas_threads_for(10), small_solves.blas_threads_for(10)
    first.__enter__()
    with pytest.raises(KeyError), second:
        first.__exit__(None, None, None)
        assert counts() == {1}
        raise KeyError
    with small_solves.blas_threads_for(1000):
        assert counts() == {2}


def test_the_limit_holds_on_whichever_thread_fits():
    def inside():
        with small_solves.blas_threads_for(10):
            return counts()

    with ThreadPoolExecutor(1) as pool:
        assert inside() == pool.submit(inside).result() == {1}
    assert counts() == {2}


def test_a_fit_on_another_thread_leaves_the_limit_to_its_caller():
    def inside():
        with small_solves.blas_threads_for(10):
            pass

    with ThreadPoolExecutor(1) as pool:
        pool.submit(inside).result()
        with threadpool_limits(1, "blas"):  # while that thread lives
            assert counts() == {1}
