import json
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.data.roles import ColumnRoles
from kodachi.errors import SettingError
from kodachi.model_selection import cross_validation
from kodachi.plugins import replace_param_paths

optuna = pytest.importorskip("optuna")


@pytest.fixture(scope="module")
def noisy_frame():
    """Thirty weak effects in 120 rows, on which ridge needs a strong penalty."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((120, 30))
    return pl.DataFrame(values).with_columns(y=0.2 * values.sum(axis=1) + rng.normal(0, 2, 120))


def get_scores(board):
    return board.table.select("model", "mean", "stopped_after").rows()


def test_tune_matches_grid_optimum_and_prunes(noisy_frame):
    study = kd.Study(noisy_frame, "y")
    grid_board = study.compare(kd.grid("linear", l2=np.logspace(-3, 4, 29).tolist()))
    board = study.tune("linear", n_trials=24)
    scores = dict(board.table.select("model", "mean").iter_rows())
    assert board.table["mean"][0] == pytest.approx(grid_board.table["mean"][0], rel=0.005)
    assert board.table["mean"][0] < 0.95 * scores["linear"]
    assert set(board.table["stopped_after"]) == {None, 2, 4}
    assert study.finalize().name == board.table["model"][0]


def test_tune_resumes_without_refitting(noisy_frame, tmp_path, monkeypatch):
    expected = get_scores(kd.Study(noisy_frame, "y", folder=tmp_path).tune("linear", n_trials=8))
    monkeypatch.setattr(cross_validation, "fit_predictor", None)
    assert get_scores(kd.Study.open(tmp_path, noisy_frame).tune("linear", n_trials=8)) == expected


def test_tune_on_executor_matches_local_search(noisy_frame):
    expected = get_scores(kd.Study(noisy_frame, "y", cv=4).tune("linear", n_trials=12))
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
        board = kd.Study(noisy_frame, "y", cv=4).tune("linear", n_trials=12, executor=executor)
    assert get_scores(board) == expected


def test_tune_searches_nested_paths_within_bounds(noisy_frame):
    space = {
        "transforms__0__k": optuna.distributions.IntDistribution(2, 6, step=2),
        "model__l2": (1000.001, 1000.002),
        "model__l1": [0, 0.5],
    }
    pipeline = kd.pipeline("select_top", "linear")
    board = kd.Study(noisy_frame, "y", cv=2).tune(pipeline, n_trials=6, space=space)
    trials = [board.model(name) for name in board.table["model"] if "l2=" in name]
    assert len({trial.model.l2 for trial in trials}) == 6
    assert all(1000.001 <= trial.model.l2 <= 1000.002 for trial in trials)
    assert {trial.transforms[0].k for trial in trials} <= {2, 4, 6}


def test_tune_stops_at_time_budget(noisy_frame):
    kd.fit("linear", noisy_frame, "y")
    board = kd.Study(noisy_frame, "y").tune("linear", n_trials=1000, time_budget=1)
    assert 2 <= board.table.height < 1000


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("baseline", {}, "no parameters to tune"),
        ("linear", {"space": {"l22": (1, 2)}}, "Did you mean 'l2'"),
        ("linear", {"space": {"l2": (-1.0, 2.0)}}, "l2 must be"),
        ("linear", {"space": {"l2": (0.0, 2.0, "log")}}, "range .* of l2 is invalid"),
        ("linear", {"space": {"l2": 3}}, "a list of choices; got 3"),
        ("linear", {"n_trials": 0}, "n_trials must be"),
    ],
)
def test_tune_rejects_invalid_arguments(noisy_frame, model, options, message):
    with pytest.raises(SettingError, match=message):
        kd.Study(noisy_frame, "y").tune(model, **options)


@pytest.mark.parametrize("name", sorted(set(kd.registry().models) - {"auto", "baseline"}))
def test_built_in_search_space_is_valid_at_its_bounds(noisy_frame, name):
    roles, model = ColumnRoles("y"), kd.model(name)
    space = model.get_search_space(
        roles.build_dataset(noisy_frame, roles.infer_target(noisy_frame))
    )
    assert space
    for path, values in space.items():
        for value in values if isinstance(values, list) else values[:2]:
            assert type(replace_param_paths(model, {path: value})) is type(model)


def test_grid_accepts_nested_paths():
    models = kd.grid(kd.pipeline("impute", "linear"), model__l2=[2, 3])
    assert [model.model for model in models] == [kd.model("linear", l2=l2) for l2 in (2, 3)]


def test_tune_command_finalizes_best_trial(noisy_frame, tmp_path):
    noisy_frame.write_csv(tmp_path / "table.csv")
    options = ["--target=y", "--model=linear", "--n-trials=4", "--space=l2=[50, 100]", "--cv=2"]
    command = [sys.executable, "-m", "kodachi", "tune", tmp_path / "table.csv", *options]
    result = json.loads(subprocess.check_output([*command, "--finalize", "--json"]))
    names = [row["model"] for row in result["leaderboard"]]
    assert result["model"] == names[0]
    assert {"linear(l2=50)", "linear(l2=100)"} & set(names)


def test_tune_prunes_on_latest_time_ordered_folds(noisy_frame):
    study = kd.Study(noisy_frame.with_row_index("day"), "y", time="day", cv=4)
    board = study.tune("linear", n_trials=8)
    name, score = board.table.filter(stopped_after=2).select("model", "mean").row(0)
    fold_scores = study.compare([board.model(name)]).fold_scores.filter(model=name)["score"]
    assert score == pytest.approx(fold_scores.tail(2).mean())
