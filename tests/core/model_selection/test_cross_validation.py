import gc
import signal
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import attrs
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import LimitError
from support.clusters import dask_client  # noqa: F401 - a fixture
from support.study_models import FaultyModel, Ridge, SharedRidge, drain_fit_log, make_table


def collect_results(board):
    names = board.table.filter(pl.col("error").is_null())["model"]
    return board.table.drop("seconds").rows(), [board.out_of_fold(n).rows() for n in names]


def test_compare_encodes_each_fold_once(monkeypatch):
    monkeypatch.setenv("KODACHI_THREADS", "1")
    drain_fit_log()
    kd.Study(make_table(), "y", cv=5).compare([Ridge(), Ridge(2.0), Ridge(3.0)])
    fits = drain_fit_log()
    assert (len(fits), len({id(data) for _, data in fits})) == (15, 5)


def test_compare_releases_encoded_folds(monkeypatch):
    monkeypatch.setenv("KODACHI_THREADS", "1")
    live_features, counts = weakref.WeakSet(), []

    @attrs.frozen
    class CountingRidge(Ridge):
        def fit(self, data, context):
            live_features.add(data.features)
            counts.append(len(live_features))
            return kd.model("baseline").fit(data, context)

    gc.disable()  # reference counting alone must free the folds
    try:
        kd.Study(make_table(), "y").compare([CountingRidge()])
    finally:
        gc.enable()
    assert counts == [1] * 10


def test_compare_reuses_stored_fold_results():
    study = kd.Study(make_table(), "y", cv=3)
    study.compare([Ridge()])
    drain_fit_log()
    study.compare([Ridge(), Ridge(2.0)], "f1")
    assert [model for model, _ in drain_fit_log()] == [Ridge(2.0)] * 3


def test_predict_together_matches_separate_fits():
    drain_fit_log()
    shared = kd.Study(make_table(), "y", cv=3).compare(kd.grid(SharedRidge(), l2=[2.0, 50.0]))
    assert sum(isinstance(model, tuple) for model, _ in drain_fit_log()) == 3
    separate = kd.Study(make_table(), "y", cv=3).compare(kd.grid(Ridge(), l2=[2.0, 50.0]))
    assert collect_results(shared)[1] == collect_results(separate)[1]


def test_overridden_fit_disables_predict_together():
    @attrs.frozen
    class ConstantRidge(SharedRidge):
        def fit(self, data, context):
            return kd.model("baseline").fit(data, context)

    board = kd.Study(make_table(), "y", cv=3).compare([ConstantRidge(), ConstantRidge(2.0)])
    assert board.table["mean"].n_unique() == 1


def test_invalid_variant_does_not_fail_its_group():
    models = kd.grid(kd.model("knn"), n_neighbors=[5, 5000])
    leaderboard = kd.Study(make_table(), "y", cv=3).compare(models).table
    assert leaderboard.filter(pl.col("error").is_not_null())["model"].to_list() == [
        "knn(n_neighbors=5000)"
    ]


def test_time_budget_ranks_completed_candidates():
    board = kd.Study(make_table(), "y", cv=3).compare(
        [FaultyModel("hangs"), Ridge()], time_budget=1.5
    )
    assert board.best() == Ridge()
    assert "time budget" in board.table["error"][-1]
    assert any("No score for FaultyModel" in note and "time budget" in note for note in board.notes)


def test_time_budget_does_not_apply_to_baseline():
    board = kd.Study(make_table(), "y").compare([FaultyModel("hangs")], time_budget=1e-9)
    assert board.table["model"][0] == "baseline"


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_keyboard_interrupt_cancels_fits():
    stopped = threading.Event()

    @attrs.frozen
    class InterruptingModel(FaultyModel):
        def fit(self, data, context):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            predictor = super().fit(data, context)
            stopped.set()
            return predictor

    study = kd.Study(make_table(), "y", validation=0.1)
    original_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            study.compare([InterruptingModel("hangs")])
    finally:
        signal.signal(signal.SIGINT, original_handler)
    assert stopped.wait(2)
    assert study.board is None


@pytest.mark.filterwarnings("always::RuntimeWarning")
def test_fold_warnings_are_deduplicated_into_notes(recwarn):
    hook = warnings.showwarning
    notes = kd.Study(make_table(), "y").compare([FaultyModel("warns")]).notes
    assert sum("rows is odd" in note for note in notes) == 1
    assert sum("a library's complaint" in note for note in notes) == 1
    assert (len(recwarn), warnings.showwarning) == (0, hook)


def test_auxiliary_column_is_feature_for_other_models():
    @attrs.frozen
    class AuxiliaryRidge(Ridge):
        auxiliary_columns: tuple = ("c",)

    drain_fit_log()
    models = [AuxiliaryRidge(), Ridge(), AuxiliaryRidge(auxiliary_columns=("absent",))]
    board = kd.Study(make_table(), "y", cv=2).compare(models)
    widths = {type(model): data.features.n_columns for model, data in drain_fit_log()}
    assert widths == {AuxiliaryRidge: 2, Ridge: 3}
    assert "no column 'absent'" in board.table["error"][-1]


def test_compare_rejects_predictions_over_memory_limit(monkeypatch):
    monkeypatch.setattr("kodachi.model_selection.cross_validation.MAX_PREDICTION_BYTES", 5000)
    with pytest.raises(LimitError, match="fewer models"):
        kd.Study(make_table(), "y").compare([Ridge()])


def build_models():
    trees = [kd.model("forest", n_estimators=5), kd.model("boosting", n_estimators=5)]
    return [*trees, "logistic", *kd.grid(kd.model("knn"), n_neighbors=[3, 9, 5000])]


def test_compare_is_deterministic_across_thread_counts(monkeypatch):
    def compare(threads, **where):
        monkeypatch.setenv("KODACHI_THREADS", str(threads))
        return collect_results(kd.Study(make_table(), "y", cv=4).compare(build_models(), **where))

    with ThreadPoolExecutor(3) as pool:
        assert compare(1) == compare(2) == compare(5) == compare(2, executor=pool)


def test_compare_is_deterministic_on_cluster(dask_client):  # noqa: F811
    local = kd.Study(make_table(), "y", cv=4).compare(build_models())
    remote = kd.Study(make_table(), "y", cv=4).compare(build_models(), executor=dask_client)
    assert collect_results(remote) == collect_results(local)
    assert remote.notes == local.notes


def test_compare_is_thread_safe():
    def compare(_):
        return collect_results(
            kd.Study(make_table(), "y", cv=4).compare([Ridge(), FaultyModel("fine")])
        )

    hook = warnings.showwarning
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(compare, range(8))
    assert all(other == first for other in others)
    assert warnings.showwarning is hook
