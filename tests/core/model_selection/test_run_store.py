import datetime as dt
import hashlib
import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import KodachiWarning, SettingError, StudyError
from kodachi.model_selection.hashing import hash_columns
from kodachi.model_selection.run_store import DirectoryRunStore
from support.study_models import FaultyModel, Ridge, drain_fit_log, make_table

VERSION_1_DIRECTORY = Path(__file__).parent / "run_version_1"


def create_study(run_directory, frame=None, **params):
    return kd.Study(
        make_table() if frame is None else frame, "y", folder=run_directory, **{"cv": 3} | params
    )


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    study = create_study(tmp_path_factory.mktemp("run"), source={"file": "年齢.csv"})
    board = study.compare(["logistic", "logistic(l2=100)", FaultyModel()], ["roc_auc", "precision"])
    return study, board, study.finalize(threshold=kd.RecallAtLeast(0.8))


@pytest.fixture
def run_directory(completed_run, tmp_path):
    return shutil.copytree(completed_run[0].folder, tmp_path / "run")


def test_open_restores_complete_study(completed_run, run_directory):
    study, board, final = completed_run
    opened = kd.Study.open(run_directory, make_table())
    assert kd.Study.source_of(run_directory) == {"file": "年齢.csv"}
    assert opened.train.equals(study.train)
    assert opened.procedure == study.procedure
    assert opened.board.table.equals(board.table)
    assert opened.board.out_of_fold().equals(board.out_of_fold())
    assert (opened.board.notes, opened.board.best()) == (board.notes, board.best())
    assert (repr(opened.final.openings), opened.final.model) == (repr(final.openings), final.model)
    assert np.array_equal(opened.final.decisions.predicted, final.decisions.predicted)
    for fitted in (opened.final.fitted, kd.load(run_directory / "model.kodachi")):
        assert fitted.predict(make_table()).equals(final.fitted.predict(make_table()))


def test_run_directory_has_only_strict_json_and_safetensors(run_directory):
    files = [path for path in run_directory.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors", ".kodachi"}
    assert not list(run_directory.rglob(".*"))
    for path in run_directory.rglob("*.json"):
        assert json.loads(path.read_text(), parse_constant=pytest.fail)["version"] == 2


def test_resumed_study_refuses_second_evaluation(completed_run, run_directory):
    study = create_study(run_directory)
    repeated = study.finalize(threshold=kd.RecallAtLeast(0.8))
    assert (len(repeated.openings), repeated.scores.equals(completed_run[2].scores)) == (1, True)
    with pytest.raises(StudyError, match="already evaluated"):
        study.finalize("baseline")
    study.finalize("baseline", reopen="curious", metric="accuracy")
    assert kd.load(run_directory / "model.kodachi").description == "baseline"
    assert kd.Study.open(run_directory, make_table()).final.openings[1].reason == "curious"
    assert kd.load(run_directory / "openings/1/model.kodachi").description.startswith("logistic")


def test_concurrent_processes_record_one_evaluation(tmp_path):
    """Both processes compute their scores, then wait at a barrier before saving them."""
    make_table().write_parquet(tmp_path / "data.parquet")
    create_study(tmp_path / "run", cv=None)
    script = """if True:
        import sys, polars, kodachi
        from kodachi.model_selection.run_store import DirectoryRunStore
        save_evaluation = DirectoryRunStore.save_evaluation
        def save_after_barrier(*arguments):
            print("ready", flush=True)
            input()
            return save_evaluation(*arguments)
        DirectoryRunStore.save_evaluation = save_after_barrier
        study = kodachi.Study.open("run", polars.read_parquet("data.parquet"))
        study.finalize("baseline", threshold=float(sys.argv[1]), metric="accuracy")
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, threshold], cwd=tmp_path, text=True, **pipes
        )
        for threshold in ("0.1", "0.9")
    ]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    for process in processes:
        print(file=process.stdin, flush=True)
    errors = sorted(process.communicate()[1] for process in processes)
    assert errors[0] == ""
    assert "already evaluated" in errors[1]
    assert [path.name for path in (tmp_path / "run/openings").iterdir()] == ["1"]


def test_compare_resumes_after_interruption(tmp_path, monkeypatch):
    monkeypatch.setenv("KODACHI_THREADS", "1")
    models = [Ridge(), Ridge(2.0)]
    save_fold_result = DirectoryRunStore.save_fold_result

    def save_until_interrupted(run_directory, component_hash, fold, result):
        if fold == 2:
            raise KeyboardInterrupt
        save_fold_result(run_directory, component_hash, fold, result)

    with monkeypatch.context() as patch:
        patch.setattr(DirectoryRunStore, "save_fold_result", save_until_interrupted)
        with pytest.raises(KeyboardInterrupt):
            create_study(tmp_path).compare(models)
    drain_fit_log()
    resumed = create_study(tmp_path).compare(models)
    assert len(drain_fit_log()) == 2
    assert resumed.table.drop("seconds").equals(
        create_study(None).compare(models).table.drop("seconds")
    )


def test_compare_refits_corrupt_or_outdated_fold_results(tmp_path, monkeypatch):
    create_study(tmp_path).compare([Ridge()])
    for path in tmp_path.glob("fits/*-1.safetensors"):
        path.write_bytes(path.read_bytes()[:-9])
    drain_fit_log()
    create_study(tmp_path).compare([Ridge()])
    assert len(drain_fit_log()) == 1
    monkeypatch.setattr(
        "kodachi.model_selection.cross_validation.get_kodachi_version", lambda: "99"
    )
    create_study(tmp_path).compare([Ridge()])
    assert len(drain_fit_log()) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame[1:], "199 usable rows instead of 200"),
        (lambda frame: frame.reverse(), "modified columns"),
        (lambda frame: frame.with_columns(b=frame["b"].scatter(7, 0.5)), "modified columns: 'b'"),
        (lambda frame: frame.drop("c"), "missing columns: 'c'"),
        (lambda frame: frame.with_columns(d=1), "new columns: 'd'"),
    ],
)
def test_open_rejects_changed_data(run_directory, change, message):
    for reopen in (create_study, kd.Study.open):
        with pytest.raises(StudyError, match=message):
            reopen(run_directory, change(make_table()))


def test_open_accepts_other_column_order_and_chunking(completed_run, run_directory):
    frame = make_table().select(pl.col("y").cast(pl.Categorical), "c", "b", "a")
    opened = kd.Study.open(run_directory, pl.concat([frame[:50], frame[50:]], rechunk=False))
    assert opened.train.columns == completed_run[0].train.columns


def test_hash_columns_matches_documented_algorithm():
    frame = pl.DataFrame(
        {"t": ["é", None, ""], "n": [1, None, 3], "d": [dt.date(1970, 1, 3), None, None]}
    )
    hash_inputs = {
        "t": b"category" + struct.pack("<3q", 2, -1, 0) + "é".encode(),
        "n": b"number\0\1\0" + struct.pack("<2d", 1, 3),
        "d": b"date\0\1\1" + struct.pack("<d", 2),
    }
    assert hash_columns(frame, ()) == {
        n: hashlib.sha256(r).hexdigest() for n, r in hash_inputs.items()
    }


@pytest.mark.parametrize("param", [{"seed": 1}, {"cv": 4}, {"test": 0.3}, {"positive": "p"}])
def test_study_rejects_directory_with_other_parameters(run_directory, param):
    before = {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}
    with pytest.raises(StudyError, match=f"holds a run with {next(iter(param))}="):
        create_study(run_directory, **param)
    assert before == {
        path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()
    }


def test_final_keeps_its_leaderboard_after_later_comparison(completed_run, run_directory):
    study = create_study(run_directory)
    study.compare([Ridge()])
    assert study.board.table["model"][0] == "Ridge"
    assert study.final.board.table.equals(completed_run[1].table)


def test_study_rejects_invalid_directory_or_source(tmp_path):
    (tmp_path / "model.kodachi").write_text("user data")
    with pytest.raises(StudyError, match="would overwrite"):
        create_study(tmp_path)
    with pytest.raises(StudyError, match="not a run directory"):
        kd.Study.open(tmp_path, make_table())
    with pytest.raises(StudyError, match="Cannot write"):
        create_study(tmp_path / "model.kodachi")
    with pytest.raises(SettingError, match="plain JSON"):
        create_study(tmp_path / "new", source={"path": object()})
    assert (tmp_path / "model.kodachi").read_text() == "user data"


@pytest.mark.parametrize(
    "name",
    [
        "study/plan.json",
        "study/split.safetensors",
        "boards/1/board.json",
        "openings/1/opening.json",
        "openings/1/test.safetensors",
        "chosen.json",
    ],
)
@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": 1}'])
def test_open_names_corrupt_file(run_directory, name, content):
    (run_directory / name).write_bytes(content)
    with pytest.raises(StudyError, match=f"{Path(name).name} is missing or corrupt"):
        _ = kd.Study.open(run_directory, make_table()).final


def test_open_rejects_newer_format_version(run_directory):
    (run_directory / "study/plan.json").write_text('{"version": 3}')
    with pytest.raises(StudyError, match="Upgrade"):
        kd.Study.open(run_directory, make_table())


def test_finalize_stores_scores_of_unserializable_model(tmp_path):
    study = create_study(tmp_path)
    study.compare([Ridge()])
    with pytest.warns(KodachiWarning, match="scores but not the model"):
        final = study.finalize()
    opened = kd.Study.open(tmp_path, make_table())
    assert opened.final.scores.equals(final.scores)
    with pytest.raises(StudyError, match="pass the object itself"):
        opened.board.best()
    repeated = opened.finalize(Ridge())
    assert np.array_equal(repeated.fitted.outputs(make_table()), final.fitted.outputs(make_table()))


def test_open_reads_format_version_1(penguins, tmp_path):
    study = kd.Study.open(shutil.copytree(VERSION_1_DIRECTORY, tmp_path / "run"), penguins)
    final = study.final
    assert [evaluation.reason for evaluation in final.openings] == [None, "recall matters more"]
    assert final.board.best() == final.model == kd.model("logistic", l2=2.0)
    assert final.board.out_of_fold().height == study.train.height == 266
    assert final.fitted.threshold == final.threshold.value
    stored = final.scores.filter(metric="recall")["value"].item()
    assert kd.registry().metrics.make("recall").score(final.decisions) == stored
    assert final.threshold.min_recall == float(final.threshold.rule.split()[3].rstrip(","))
    assert final.opening.scores[0].gain_low is None


def test_format_version_1_resumes_without_detection(tmp_path):
    """The parameters of a version 1 run are those of `detect=False`, without the newer keys."""
    frame = pl.concat([make_table()] * 3).with_row_index("id").with_columns(t=pl.col("id") // 2)
    study = kd.Study(frame, "y", time="t", positive="p", detect=False, folder=tmp_path)
    path = tmp_path / "study/plan.json"
    manifest = json.loads(path.read_text()) | {"version": 1}
    del manifest["structure"], manifest["settings"]["detect"]
    path.write_text(json.dumps(manifest))
    resumed = kd.Study(frame, "y", time="t", folder=tmp_path)
    assert resumed.train.equals(study.train)
    assert (resumed.procedure, resumed.target) == (study.procedure, study.target)
    data = resumed._training.build_dataset()
    assert [column.name for column in data.features.columns] == ["id", "a", "b", "c"]
    assert data.groups is None
