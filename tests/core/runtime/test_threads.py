import threading
import time

import attrs
import pytest

from kodachi.errors import CancelledError, SettingError
from kodachi.runtime import Context, get_thread_count, threads, write_atomically


@pytest.mark.parametrize("n_threads", [1, 2, 8])
def test_map_preserves_order_when_nested(n_threads):
    context = Context(threads=n_threads)
    table = context.map(lambda row: context.map(lambda column: (row, column), range(9)), range(9))
    assert table == [[(row, column) for column in range(9)] for row in range(9)]


def test_map_runs_items_concurrently():
    barrier = threading.Barrier(3, timeout=60)
    assert sorted(Context(threads=3).map(lambda item: barrier.wait(), range(3))) == [0, 1, 2]


@pytest.mark.parametrize(("n_outer", "n_inner"), [(4, 2), (4, 4), (2, 8), (8, 2)])
def test_nested_maps_use_all_threads(n_outer, n_inner):
    barrier = threading.Barrier(n_outer * n_inner, timeout=60)
    context = Context(threads=barrier.parties)
    outer, inner = (attrs.evolve(context, threads=count) for count in (n_outer, n_inner))
    table = outer.map(lambda _: inner.map(lambda _: barrier.wait(), range(n_inner)), range(n_outer))
    assert sorted(index for row in table for index in row) == list(range(barrier.parties))


def test_waiting_caller_joins_nested_map():
    context = Context(threads=4)
    started, barrier = threading.Barrier(2, timeout=60), threading.Barrier(4, timeout=60)

    def run_item(index):
        started.wait()
        return context.map(lambda _: barrier.wait(), range(4 * index))

    assert sorted(context.map(run_item, range(2))[1]) == [0, 1, 2, 3]


def test_nested_maps_respect_thread_limit_after_larger_map():
    barrier = threading.Barrier(16, timeout=60)
    Context(threads=16).map(lambda _: barrier.wait(), range(16))
    context, semaphore = Context(threads=3), threading.Semaphore(3)

    def hold_semaphore(_):
        assert semaphore.acquire(blocking=False)
        time.sleep(0.002)
        semaphore.release()

    context.map(lambda _: context.map(hold_semaphore, range(8)), range(8))


@pytest.mark.parametrize("error_type", [SystemExit, KeyboardInterrupt])
def test_map_propagates_base_exception_from_worker(error_type):
    barrier = threading.Barrier(2, timeout=60)

    def run_item(index):
        barrier.wait()
        if index == 1:
            raise error_type

    with pytest.raises(error_type):
        Context(threads=2).map(run_item, range(2))


def test_map_raises_first_error():
    with pytest.raises(KeyError, match="1"):
        Context(threads=4).map({0: "only"}.__getitem__, range(100))


def test_map_skips_remaining_items_after_cancel():
    context = Context(threads=1)
    started = []

    def cancel_child(item):
        started.append(item)
        context.child(item).cancel()

    with pytest.raises(CancelledError):
        context.map(cancel_child, range(100))
    assert started == [0]


def test_map_blocks_covers_range():
    assert Context().map_blocks(lambda *span: span, 10, 4) == [(0, 4), (4, 8), (8, 10)]


def test_child_seeds_are_distinct():
    seeds = {Context(seed).child(index).seed for seed in range(10) for index in range(10)}
    assert len(seeds) == 100


def test_get_thread_count_reads_environment_variable(monkeypatch):
    monkeypatch.setenv("KODACHI_THREADS", "5")
    assert get_thread_count() == 5
    monkeypatch.setenv("KODACHI_THREADS", "many")
    with pytest.raises(SettingError, match="KODACHI_THREADS is 'many'"):
        get_thread_count()


def test_cpu_count_respects_cgroup_quota(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(threads, "_CPU_QUOTA_PATH", tmp_path / "cpu.max")
    assert threads._count_available_cpus.__wrapped__() == 1


def test_write_atomically_keeps_old_file_on_error(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("old")

    def write_partially():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("ha")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_partially()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
