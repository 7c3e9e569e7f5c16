import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.linalg  # noqa: F401 - loads SciPy's BLAS before the limits are read
from threadpoolctl import threadpool_info, threadpool_limits

from kodachi.runtime import Context, blas, limit_blas_threads


def get_blas_limits():
    return {entry["num_threads"] for entry in threadpool_info() if entry["user_api"] == "blas"}


@pytest.fixture
def user_limit():
    with threadpool_limits(2, user_api="blas"):
        if get_blas_limits() != {2}:
            pytest.skip("BLAS cannot use two threads here")
        yield


def test_limit_applies_on_other_thread_inside_user_limit(user_limit):
    assert Context().run_interruptibly(limit_blas_threads()(get_blas_limits)) == {1}
    assert get_blas_limits() == {2}


def test_limit_is_restored_by_last_thread_to_exit(user_limit):
    first, second = limit_blas_threads(), limit_blas_threads()
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first.__enter__).result()
        second_thread.submit(second.__enter__).result()
        first_thread.submit(first.__exit__, None, None, None).result()
        assert second_thread.submit(get_blas_limits).result() == {1}
        second_thread.submit(second.__exit__, None, None, None).result()
        assert get_blas_limits() == {2}


class ThreadLocalLibrary(threading.local):
    internal_api = "mkl"
    num_threads = 4

    def set_num_threads(self, count):
        self.num_threads = count


def test_thread_local_limit_covers_map_workers(monkeypatch):
    library, barrier = ThreadLocalLibrary(), threading.Barrier(3, timeout=60)
    monkeypatch.setattr(blas, "_list_libraries", lambda: [library])

    def read_limit(_):
        barrier.wait()
        return library.num_threads

    with limit_blas_threads():
        assert Context(threads=3).map(read_limit, range(3)) == [1, 1, 1]
    assert Context(threads=3).map(read_limit, range(3)) == [4, 4, 4]
