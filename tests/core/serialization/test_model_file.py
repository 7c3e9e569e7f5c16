import datetime as dt
import os
import signal
import subprocess
import sys
import textwrap
from typing import ClassVar

import attrs
import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import kodachi as kd
from kodachi.errors import LimitError, ModelFileError
from kodachi.limits import MAX_MODEL_FILE_BYTES, MAX_MODEL_NESTING
from support.model_files import read_model_file, write_model_file

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs resource limits and signals")


@pytest.fixture
def model_path(tmp_path, penguins):
    path = tmp_path / "penguins.kodachi"
    kd.fit("baseline", penguins, target="species").save(path)
    return path


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        (["01", "1", "年齢\0\n"], pl.String),
        (["b", "a"], pl.Categorical),
        (["b", "a"], pl.Categorical(pl.Categories("grades", "school", pl.UInt8))),
        (["low", "high"], pl.Enum(["low", "unused", "high"])),
        ([True, False], pl.Boolean),
        ([-1, 2], pl.Int8),
        ([2**64 - 1, 2**64 - 2], pl.UInt64),
        ([2**100, 1], pl.Int128),
        ([0.1, 2.0], pl.Float32),
        ([0.5, 2.0], pl.Float16),
        ([0.1, np.inf], pl.Float64),
    ],
    ids=str,
)
def test_labels_round_trip_with_dtype(tmp_path, labels, dtype):
    frame = pl.DataFrame({"y": pl.Series([*labels, labels[0]], dtype=dtype)}).with_row_index()
    fitted = kd.fit("baseline", frame, target="y", task="classification")
    fitted.save(tmp_path / "model")
    predicted = kd.load(tmp_path / "model").predict(frame)

    assert predicted.dtype == frame["y"].dtype
    assert predicted.to_list() == [frame["y"][0]] * frame.height


def test_schema_threshold_and_description_round_trip(tmp_path):
    timestamp = dt.datetime(2024, 3, 1, 12)
    frame = pl.DataFrame(
        {
            "^x.*$": [1.5, None, 2.0],
            "<b>": ["a", "", None],
            "flag": [True, False, None],
            "day": [timestamp.date()] * 3,
            "zoned": pl.Series([timestamp] * 3).dt.replace_time_zone("Asia/Tokyo"),
            "clock": [timestamp.time()] * 3,
            "span": [dt.timedelta(1)] * 3,
            "nothing": [None] * 3,
            "y": ["no", "yes", "yes"],
        }
    )
    fitted = kd.fit("baseline", frame, target="y", positive="no").with_threshold(0.3)
    fitted.save(tmp_path / "model")
    loaded = kd.load(tmp_path / "model")

    assert (loaded.schema, loaded.threshold, repr(loaded)) == (fitted.schema, 0.3, repr(fitted))
    assert loaded.predict(frame).to_list() == ["no"] * 3


def test_params_are_saved_as_json(tmp_path, penguins):
    @attrs.frozen
    class Part:
        q: float

    @attrs.frozen
    class Wrapped:
        tasks: ClassVar = ("classification",)
        parts: tuple = (Part(1.5), "gini", len)
        limit: object = np.int64(3)

        def fit(self, data, context):
            return kd.model("baseline").fit(data, context)

    kd.fit(Wrapped(), penguins, target="species").save(tmp_path / "model")
    settings = kd.load(tmp_path / "model").settings

    assert settings["limit"] == 3
    assert settings["parts"][:2] == [{"description": "Part(q=1.5)", "settings": {"q": 1.5}}, "gini"]


def test_save_writes_format_2_keys(model_path):
    document, arrays = read_model_file(model_path)

    assert list(document) == [
        "written_by",
        "description",
        "settings",
        "threshold",
        "columns",
        "target",
        "predictor",
        "read_options",
        "test_scores",
        "training",
    ]
    assert list(document["training"]) == ["effective_rows", "weight", "group", "time"]
    assert list(document["read_options"]) == ["missing", "decimal", "date_order", "units"]
    assert list(document["columns"][0]) == ["name", "kind", "categories", "time_zone"]
    assert list(document["target"]) == ["name", "task", "classes", "dtype", "positive", "exposure"]
    assert list(document["target"]["dtype"]) == ["name", "arguments"]
    assert list(document["predictor"]) == ["kind", "version", "data", "parts"]
    assert set(arrays) == {
        "predictor/outputs",
        *(f"training/{name}" for name in ("baseline", "keys", "counts")),
    }


def test_read_options_round_trip_and_default_in_format_1(model_path):
    options = {"missing": ["-200"], "decimal": ",", "units": {"mass": "kg"}}
    attrs.evolve(kd.load(model_path), read_options=options).save(model_path)
    assert kd.load(model_path).read_options == options

    document, arrays = read_model_file(model_path)
    del document["read_options"]
    write_model_file(model_path, document, arrays, version="1")
    assert kd.load(model_path).read_options == {}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_save_keeps_file_mode(model_path, mode):
    model_path.chmod(mode)
    kd.load(model_path).save(model_path)

    assert model_path.stat().st_mode & 0o777 == mode


def test_save_is_deterministic(model_path, tmp_path):
    kd.load(model_path).save(tmp_path / "again")

    assert (tmp_path / "again").read_bytes() == model_path.read_bytes()


def test_load_accepts_documented_format(model_path):
    document, arrays = read_model_file(model_path)
    write_model_file(
        model_path, document, arrays | {"predictor/outputs": np.array([0.0, 1.0, 0.0])}
    )

    assert kd.load(model_path).predictor.outputs.tolist() == [0, 1, 0]


def test_load_rejects_every_truncation_and_byte_flip(model_path):
    content = model_path.read_bytes()
    for offset in range(len(content)):
        changed = content[:offset] + bytes([content[offset] ^ 2]) + content[offset + 1 :]
        for corrupt in (content[:offset], changed):
            model_path.write_bytes(corrupt)
            with pytest.raises(ModelFileError, match=r"penguins\.kodachi"):
                kd.load(model_path)


def test_load_rejects_other_file_types(tmp_path, penguins_csv):
    safetensors.numpy.save_file({"weights": np.zeros(3)}, tmp_path / "other")
    header = b'{"__metadata__":{"kodachi_format":"1"},'
    header += b'"a":{"dtype":"%s","shape":[],"data_offsets":[0,%d]}}'
    for name, size in ((b"BF16", 2), (b"F8_E4M3", 1)):
        text = header % (name, size)
        (tmp_path / f"odd{size}").write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))
    for path in (penguins_csv, tmp_path / "other", tmp_path / "odd1", tmp_path / "odd2"):
        with pytest.raises(ModelFileError, match="not a kodachi model file"):
            kd.load(path)
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(ModelFileError, match=r"no such file|is a directory"):
            kd.load(path)


def test_load_rejects_oversized_file(model_path):
    os.truncate(model_path, MAX_MODEL_FILE_BYTES + 1)  # sparse, so it uses no disk space
    with pytest.raises(LimitError, match="the limit is"):
        kd.load(model_path)
    model_path.unlink()


def test_load_requests_upgrade_for_newer_version(model_path):
    document, arrays = read_model_file(model_path)
    write_model_file(model_path, document, arrays, version="3")
    with pytest.raises(ModelFileError, match=r"format 3.*Upgrade kodachi"):
        kd.load(model_path)
    document["predictor"]["version"] = 99
    write_model_file(model_path, document, arrays)
    with pytest.raises(ModelFileError, match=r"version 99.*Upgrade"):
        kd.load(model_path)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["predictor", "kind"], "os.system", "no installed plugin"),
        (["predictor", "version"], "1", "mistyped"),
        (["threshold"], 0.5, "threshold"),
        (["read_options", "decimal"], "x", "read options"),
        (["columns", 0, "name"], "year", "duplicate column names"),
        (["columns", 0, "name"], "\ud800", "not JSON"),
        (["columns", 0, "categories"], ["b", "a"], "not sorted"),
        (["columns", 0, "kind"], "list", "mistyped"),
        (
            ["columns", 1],
            {"name": "t", "kind": "datetime", "categories": [], "time_zone": "Moon"},
            "zone",
        ),
        (["target", "positive"], 3, "positive class"),
        (["target", "classes"], ["a", "a", "b"], "not sorted"),
        (["target", "classes"], [1, 2, 3], "labels"),
        (["target", "dtype", "name"], "Object", "type of its labels"),
        (["target", "task"], "regression", "has classes"),
    ],
)
def test_load_rejects_invalid_document(model_path, path, value, message):
    document, arrays = read_model_file(model_path)
    container = document
    for key in path[:-1]:
        container = container[key]
    container[path[-1]] = value
    write_model_file(model_path, document, arrays)
    with pytest.raises(ModelFileError, match=message):
        kd.load(model_path)


def test_load_rejects_deep_nesting(model_path):
    document, arrays = read_model_file(model_path)
    for _ in range(MAX_MODEL_NESTING + 1):
        document["predictor"] = document["predictor"] | {"parts": [document["predictor"]]}
    for content, message in ((document, "nesting depth"), (b"[" * 100_000, "not JSON")):
        write_model_file(model_path, content, arrays)
        with pytest.raises(ModelFileError, match=message):
            kd.load(model_path)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (kd.State("constant", 1, {"code": len}), "plain JSON"),
        (kd.State("constant", 1, arrays={"outputs": np.array([len])}), "arrays of numbers"),
    ],
)
def test_save_of_invalid_state_preserves_existing_file(model_path, monkeypatch, state, message):
    fitted, before = kd.load(model_path), model_path.read_bytes()
    monkeypatch.setattr(type(fitted.predictor), "to_state", lambda self: state)
    with pytest.raises(ModelFileError, match=message):
        fitted.save(model_path)

    assert model_path.read_bytes() == before


def test_save_rejects_unwritable_path(model_path, tmp_path):
    for path in (tmp_path / "absent" / "model", tmp_path, model_path / "model"):
        with pytest.raises(ModelFileError, match="Cannot write"):
            kd.load(model_path).save(path)


SAVE_WITH_FILE_SIZE_LIMIT = """
    import resource, signal, sys
    import kodachi as kd

    fitted = kd.load(sys.argv[1])
    signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
    fitted.save(sys.argv[1])
"""


@posix_only
def test_save_on_full_disk_preserves_existing_file(model_path):
    before = model_path.read_bytes()
    process = run_python(SAVE_WITH_FILE_SIZE_LIMIT, model_path, "SIG_IGN")

    assert "ModelFileError: Cannot write" in process.stderr
    assert model_path.read_bytes() == before
    assert list(model_path.parent.iterdir()) == [model_path]


@posix_only
def test_killed_save_preserves_existing_file(model_path):
    before = model_path.read_bytes()
    process = run_python(
        SAVE_WITH_FILE_SIZE_LIMIT, model_path, "SIG_DFL"
    )  # which kills at the 301st byte

    assert process.returncode == -signal.SIGXFSZ
    assert sorted(path.stat().st_size for path in model_path.parent.iterdir()) == [300, len(before)]
    assert model_path.read_bytes() == before
