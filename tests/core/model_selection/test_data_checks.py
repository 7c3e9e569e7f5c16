import numpy as np
import polars as pl
import pytest

import kodachi as kd
from support.study_models import make_table

ROW_INDEX = pl.int_range(pl.len())
IS_Q = pl.col("y") == "q"


def list_findings(frame, target="y", **params):
    findings = kd.Study(frame, target, cv=None, detect=False, **params).findings
    return [(finding.kind, finding.column) for finding in findings]


@pytest.mark.parametrize(
    ("column", "is_id"),
    [
        (ROW_INDEX.cast(pl.String).alias("x"), True),
        ((ROW_INDEX + 1000).alias("x"), True),
        ((ROW_INDEX * 7919).alias("customer_id"), True),
        ((ROW_INDEX * 7919).alias("paid"), False),
        ((ROW_INDEX % 50).cast(pl.String).alias("x"), False),
        (pl.when(ROW_INDEX < 3).then(ROW_INDEX.cast(pl.String)).alias("x"), False),
    ],
)
def test_findings_detect_id_columns(column, is_id):
    frame = make_table(400).with_columns(column)
    assert list_findings(frame) == [("id", frame.columns[-1])] * is_id


@pytest.mark.parametrize(
    ("classes", "leak"),
    [
        (2, IS_Q),
        (2, IS_Q + pl.col("c") / 100),
        (2, pl.when(IS_Q).then("c")),
        (2, pl.col("y") + (ROW_INDEX % 30).cast(pl.String)),
        (4, pl.col("y").rank("dense") + pl.col("c") / 100),
        (0, pl.col("y").exp()),
        (0, pl.col("y").round().cast(pl.Int64) * 2 + pl.col("y")),
    ],
)
def test_findings_detect_target_leakage(classes, leak):
    assert list_findings(make_table(400, classes).with_columns(leak=leak)) == [("leak", "leak")]


def test_findings_detect_leakage_with_rare_positives():
    frame = (
        make_table(20_000)
        .with_columns(y=ROW_INDEX % 1000 == 0)
        .with_columns(leak=pl.col("y") * 1.5)
    )
    assert list_findings(frame) == [("leak", "leak")]


def test_findings_ignore_row_order_sorted_by_target():
    assert (
        list_findings(make_table(400).sort("y").with_columns(constant=1, parity=ROW_INDEX % 2))
        == []
    )


def test_findings_detect_duplicates_across_groups_only():
    duplicated = pl.concat([make_table().with_columns(key=ROW_INDEX)] * 2)
    assert list_findings(duplicated, ignore="key") == [("duplicates", None)]
    assert list_findings(duplicated, group="key") == []


def test_findings_use_training_set_only():
    frame = make_table(400).with_columns(row=ROW_INDEX)
    is_train = ROW_INDEX.is_in(kd.Study(frame, "y", ignore="row").train["row"].to_list())
    noise = np.random.default_rng(0).random(400) < 0.5
    leaking = frame.with_columns(leak=pl.when(is_train).then(IS_Q).otherwise(noise))
    assert list_findings(leaking, ignore="row") == [("leak", "leak")]


def test_findings_are_empty_for_penguins(penguins):
    assert list_findings(penguins, "species") == []


@pytest.mark.parametrize(
    ("sentinel", "step", "is_sentinel"),
    [(99999, 200, True), (-200, 5, True), (-1, 20, True), (0, 3, False), (20, 10, False)],
)
def test_findings_name_sentinel_targets(sentinel, step, is_sentinel):
    target = pl.when(ROW_INDEX % step == 0).then(sentinel).otherwise(pl.col("y").abs().clip(0, 12))
    findings = kd.Study(make_table(600, 0).with_columns(y=target), "y").findings
    assert [finding.kind for finding in findings] == ["sentinel"] * is_sentinel
    assert all(f"`missing` set to {sentinel}." in finding.message for finding in findings)
