import numpy as np
import polars as pl

import kodachi as kd
from kodachi.reporting import format_verdict
from support.study_models import Ridge, make_table

ROW_INDEX = pl.int_range(pl.len())


def perturb_test_rows(frame, **changes):
    """Return a study whose split is that of `frame`, with `changes` applied to its test rows."""
    frame = frame.with_columns(row=ROW_INDEX)
    is_train = pl.col("row").is_in(kd.Study(frame, "y", ignore="row").train["row"].to_list())
    changed = frame.with_columns(
        pl.when(is_train).then(name).otherwise(value) for name, value in changes.items()
    )
    return kd.Study(changed, "y", ignore="row", cv=3)


def test_verdict_uses_paired_gain():
    x, noise = np.random.default_rng(0).standard_normal((2, 10_000))
    final = kd.Study(pl.DataFrame({"x": x, "y": 0.2 * x + noise}), "y").finalize(
        Ridge(), metric="rmse"
    )
    score = final.opening.scores[0]
    assert score.low < score.baseline < score.high
    assert 0 < score.gain_low < score.baseline - score.value < score.gain_high
    assert "clearly better" in format_verdict(final).headline


def test_verdict_names_sentinel_in_test_set_only():
    target = pl.when(ROW_INDEX % 40 == 0).then(99999).otherwise("y")
    study = perturb_test_rows(make_table(600, 0), y=target)
    assert study.findings == ()
    (warning,) = format_verdict(study.finalize(Ridge())).warnings
    assert "`missing` set to 99999" in warning


def test_verdict_reports_missed_recall():
    for shift, is_missed in ((3, False), (-1, True)):
        study = perturb_test_rows(make_table(600), a=pl.col("a") + shift)
        verdict = format_verdict(study.finalize(Ridge(), threshold=kd.RecallAtLeast(0.9)))
        assert ["misses the target of 90%" in each for each in verdict.warnings] == [
            True
        ] * is_missed
