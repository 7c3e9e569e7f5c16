"""Pins the file names and keys that a run directory is written with to the format's."""

import json
import re
from pathlib import Path

import attrs
import polars as pl
import pytest
import safetensors

import kodachi as kd
from kodachi.model_selection.run_format import STORED_KEYS

VERSION_1_DIRECTORY = Path(__file__).parent / "run_version_1"
GAIN_KEYS = {"/scores/gain_low", "/scores/gain_high"}
VERSION_2_KEYS = {
    "boards/1/board.json": {"/standings/stopped_after"},
    "study/plan.json": {
        "/settings/detect",
        "/settings/roles/encoding",
        "/settings/roles/exposure",
        "/structure",
    }
    | {f"/structure/{key}" for key in ("copies", "key", "time", "excluded")},
    "openings/1/opening.json": GAIN_KEYS | {"/coverage"},
    "openings/2/opening.json": GAIN_KEYS | {"/coverage", "/threshold/min_recall"},
}


def iter_json_keys(value, prefix=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}/{key}"
            yield from iter_json_keys(item, f"{prefix}/{key}")
    elif isinstance(value, list):
        for item in value:
            yield from iter_json_keys(item, prefix)


def read_keys(path):
    if path.suffix == ".json":
        return set(iter_json_keys(json.loads(path.read_bytes())))
    if path.suffix != ".safetensors":
        return set()
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {key: json.loads(text) for key, text in (file.metadata() or {}).items()}
        return {*file.keys(), *iter_json_keys(metadata)}


def read_layout(directory):
    return {
        re.sub("[0-9a-f]{32}", "HASH", path.relative_to(directory).as_posix()): read_keys(path)
        for path in directory.rglob("*.*")
    }


def test_written_keys_extend_format_version_1(penguins, tmp_path):
    frame = penguins.drop_nulls("sex")
    study = kd.Study(frame, "sex", cv=2, folder=tmp_path, source={"file": "penguins.csv"})
    study.compare(["baseline"], "accuracy")
    study.finalize()
    study.finalize(threshold=0.4, reopen="adds a threshold")
    expected = read_layout(VERSION_1_DIRECTORY)
    for name, keys in VERSION_2_KEYS.items():
        expected[name] |= keys
    assert read_layout(tmp_path) == expected


def test_optional_test_arrays_match_format_version_1(tmp_path):
    index = pl.int_range(200, eager=True)
    frame = pl.DataFrame({"x": index % 7, "y": index / 3, "w": index + 1, "g": index, "t": index})
    study = kd.Study(frame, "y", cv=None, weight="w", group="g", time="t", folder=tmp_path)
    study.finalize("baseline", metric="mae")
    expected = {"truth", "outputs", "baseline", "weights", "groups", "time"}
    assert read_keys(tmp_path / "openings/1/test.safetensors") == expected


def test_version_1_run_resumes_with_its_own_classes(tmp_path):
    frame = pl.DataFrame({"x": range(60), "y": ["Yes", "Yes", "yes", "No"] * 15})
    assert kd.Study(frame, "y", cv=2, folder=tmp_path).target.classes == ("No", "Yes")
    plan = json.loads((tmp_path / "study/plan.json").read_text()) | {"version": 1}
    plan["settings"]["roles"]["positive"] = None
    del plan["settings"]["roles"]["encoding"]
    (tmp_path / "study/plan.json").write_text(json.dumps(plan))

    for study in (kd.Study(frame, "y", cv=2, folder=tmp_path), kd.Study.open(tmp_path, frame)):
        assert study.target.classes == ("No", "Yes", "yes")


@pytest.mark.parametrize("record_type", STORED_KEYS)
def test_stored_keys_cover_every_field(record_type):
    assert STORED_KEYS[record_type].keys() == attrs.fields_dict(record_type).keys()
