"""Large models run or are refused, and a refusal leaves no file."""

import sqlite3

import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.data import Column, Schema, Target
from kodachi.errors import ExportError, PluginError, SettingError
from kodachi.graph import concatenate
from kodachi.trees import concatenate_trees
from support.export_engines import run_sql


@attrs.frozen
class GraphPredictor:
    build: object

    def to_graph(self, inputs, columns):
        return self.build(inputs)


def wrap_graph(build, names=("x",)):
    return kd.Fitted(GraphPredictor(build), Schema(tuple(map(Column, names)), Target("y")), "graph")


def square_repeatedly(values, count):
    for _ in range(count):
        values = values * values
    return values


@pytest.fixture(scope="module")
def tree(penguins):
    return kd.fit("tree", penguins, "species")


def test_sql_runs_tree_deeper_than_expression_limit(sql_engine):
    frame = pl.DataFrame({"x": np.arange(1_200), "y": np.arange(1_200) % 2})
    fitted = kd.fit("tree", frame, "y")
    assert fitted.predictor.depth > 1_000
    sql_engine.assert_matches(fitted, frame[::37], 0)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_sql_runs_more_trees_than_column_limit(sql_engine, task):
    frame = pl.DataFrame({"x": np.arange(30), "y": np.arange(30) // 10})
    fitted = kd.fit(kd.model("forest", n_estimators=21, max_depth=1), frame, "y", task=task)
    trees = concatenate_trees([fitted.predictor.trees] * 100)
    fitted = attrs.evolve(fitted, predictor=attrs.evolve(fitted.predictor, trees=trees))
    sql_engine.assert_matches(fitted, frame, 0)


def test_sql_runs_long_chain(sql_engine):
    fitted = wrap_graph(lambda inputs: square_repeatedly(inputs, 100))
    result = sql_engine.predict(fitted, pl.DataFrame({"x": [-1.0, 0.0]}))
    assert result["prediction"].to_list() == [1, 0]


def test_sql_runs_wide_linear_model(sql_engine):
    values = np.random.default_rng(0).normal(size=(20, 1_011))
    frame = pl.DataFrame(values, [*(f"x{index}" for index in range(1_010)), "y"])
    sql_engine.assert_matches(kd.fit("linear", frame, "y"), frame.head(3))


@pytest.mark.parametrize(
    ("dialect", "build", "message"),
    [
        ("sqlite", lambda x: (x + np.arange(2_001)).softmax().sum(), "columns.*SQLite is 2,000"),
        ("postgres", lambda x: (x + np.arange(1_700)).softmax().sum(), "PostgreSQL is 1,664"),
        ("duckdb", lambda x: square_repeatedly(x, 600), "depth.*DuckDB is 1,000"),
    ],
)
def test_sql_refusal_names_limit(tmp_path, dialect, build, message):
    with pytest.raises(ExportError, match=message):
        wrap_graph(build).export(tmp_path / "model.sql", dialect=dialect)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("names", "name", "options", "message"),
    [
        (["x", "X"], "m.sql", {}, "'x' and 'X'.*ignores case"),
        (["x" * 63 + "a", "x" * 63 + "b"], "m.sql", {"dialect": "postgres"}, "63 bytes"),
        (["x"], "m.sql", {"keep": ["prediction"]}, "same name"),
        (["x\0"], "m.sql", {}, "NUL"),
        (["prediction"], "m.onnx", {}, "cannot be named 'prediction'"),
        (["x"], "m.pmml", {}, r"ends in \.onnx or \.sql"),
    ],
)
def test_export_rejects_names(tmp_path, names, name, options, message):
    with pytest.raises(ExportError, match=message):
        wrap_graph(lambda inputs: inputs.sum(), names).export(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        ("knn", "m.onnx", "'knn' cannot be exported. Use 'boosting'"),
        (kd.model("ensemble", models=["tree", "knn"], method="mean"), "m.sql", "'knn' cannot"),
        (kd.model("mlp", epochs=1), "m.sql", "'mlp' cannot be exported to SQL. Export to ONNX"),
        (kd.pipeline("text_features", "tree"), "m.onnx", "'text_features'.*'note'.*`ignore`"),
    ],
)
def test_export_names_unsupported_component(penguins, tmp_path, model, name, message):
    notes = pl.format("the penguin with the number {} was seen here", pl.row_index())
    fitted = kd.fit(model, penguins.with_columns(note=notes), "species")
    (path := tmp_path / name).write_text("earlier export")
    with pytest.raises(ExportError, match=message):
        fitted.export(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier export"


def test_export_rejects_intervals_without_graph(tmp_path):
    class BoundedPredictor(GraphPredictor):
        coverage = 0.9

        def predict(self, features, context):
            return features.matrix()

        def predict_interval(self, features, context):
            return features.matrix() + np.array([-1, 1])

    fitted = attrs.evolve(wrap_graph(None), predictor=BoundedPredictor(lambda inputs: inputs))
    with pytest.raises(ExportError, match="intervals of BoundedPredictor"):
        fitted.export(tmp_path / "model.onnx")


@pytest.mark.parametrize("build", [lambda x: 1.0, lambda x: concatenate([x, x])])
def test_export_rejects_invalid_graph(tmp_path, build):
    with pytest.raises(PluginError, match="to_graph"):
        wrap_graph(build).export(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("name", "options"),
    [("m.onnx", {"dialect": "sqlite"}), ("m.sql", {"dialect": "mysql"}), ("m.sql", {"table": ""})],
)
def test_export_rejects_options(tree, tmp_path, name, options):
    with pytest.raises(SettingError, match=next(iter(options))):
        tree.export(tmp_path / name, **options)


@pytest.mark.parametrize("table", ["stage0", 'it\'s "x"; --'])
def test_sql_selects_kept_columns_of_named_table(sql_engine, tree, penguins, tmp_path, table):
    path, frame = tmp_path / "model.sql", penguins.with_columns(id=np.arange(penguins.height))
    tree.export(path, dialect=sql_engine.name, table=table, keep="id")
    result = run_sql(sql_engine.name, path.read_text(), frame, table).sort("id")
    assert result.columns[:2] == ["id", "prediction"]
    assert result["prediction"].to_list() == tree.predict(penguins).to_list()


def test_sqlite_reports_absent_column(tree, penguins, tmp_path):
    tree.export(path := tmp_path / "model.sql", schema="main")
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        run_sql("sqlite", path.read_text(), penguins.select("year"))
