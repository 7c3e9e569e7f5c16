"""The summary of test scores at the top of a report."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kodachi.model_selection import Final
from kodachi.model_selection.data_checks import find_sentinel_targets
from kodachi.model_selection.records import Score
from kodachi.text import format_cell

_METRIC_TEMPLATES = {
    "accuracy": "It is correct on {percent} of the rows, and the baseline on {baseline_percent}.",
    "recall": "It finds {percent} of the rows that are {positive}.",
    "precision": "When it predicts {positive}, it is correct {percent} of the time.",
    "mae": "Its mean absolute error is {value}, and the baseline's is {baseline_value}.",
}


class Verdict(NamedTuple):
    """The comparison of a final model with the baseline, as sentences.

    Args:
        headline: Whether the model beats the baseline.
        metric_summary: An interpretation of accuracy, recall, precision and MAE, where present.
        score_details: The primary metric's value, confidence interval and baseline.
        warnings: Data check findings, a missed recall target, and any reuse of the test set.
        is_conclusive: True if the model clearly beats the baseline and there are no warnings.
    """

    headline: str
    metric_summary: str
    score_details: str
    warnings: list[str]
    is_conclusive: bool


def format_verdict(final: Final) -> Verdict:
    """Compare with the baseline: the paired interval of the primary metric's gain must exceed 0."""
    score, target = final.opening.scores[0], final.training.target.name
    sign = 1 if score.better == "higher" else -1
    if score.gain_low is not None:
        beats_baseline = score.gain_low > 0
    else:  # too few rows to bootstrap, or an evaluation of format version 1
        worst_bound = score.low if score.better == "higher" else score.high
        beats_baseline = worst_bound is not None and sign * (worst_bound - score.baseline) > 0
    if math.isnan(score.value):
        headline = f"The test set cannot show how well the model predicts {target}."
    elif math.isnan(score.baseline):
        headline = (
            f"The baseline's {score.metric} for {target} is undefined, so it cannot be compared."
        )
    elif beats_baseline:
        headline = f"The model predicts {target} clearly better than the baseline."
    elif sign * (score.value - score.baseline) > 0:
        headline = (
            f"The model may predict {target} better than the baseline; the test is inconclusive."
        )
    else:
        headline = f"The model predicts {target} no better than the baseline."
    warnings = [*_describe_findings(final), *_describe_missed_recall(final)]
    if (evaluation_count := len(final.openings)) > 1:
        warnings.append(
            f"The test set has been evaluated {evaluation_count} times, so selecting among those "
            "scores is optimistically biased. The reasons are listed with the test scores."
        )
    metric_summary = " ".join(_describe_metrics(final))
    return Verdict(
        headline,
        metric_summary,
        _format_score_details(final, score),
        warnings,
        beats_baseline and not warnings,
    )


def _describe_findings(final: Final) -> Iterator[str]:
    """Yield every finding. A rare sentinel may be in the test set alone, so it is checked too."""
    yield from (finding.message for finding in final.findings if finding.kind != "sentinel")
    if not final.opening.classes:
        truth = np.concatenate([final.training.truth, final.outcomes.truth])
        sentinels = list(find_sentinel_targets(final.training.target.name, truth))
        yield from map(
            str, sentinels or (each for each in final.findings if each.kind == "sentinel")
        )


def _describe_missed_recall(final: Final) -> Iterator[str]:
    if final.threshold is None or (min_recall := final.threshold.min_recall) is None:
        return
    decisions = final.decisions
    is_positive = decisions.truth == decisions.positive
    if not is_positive.any():
        return
    weights = None if decisions.weights is None else decisions.weights[is_positive]
    recall = np.average(decisions.predicted[is_positive] == decisions.positive, weights=weights)
    if recall < min_recall:
        yield (
            f"The test recall is {_format_percent(float(recall))}, which misses the target of "
            f"{100 * min_recall:g}%."
        )


def _format_score_details(final: Final, score: Score) -> str:
    interval = (
        ""
        if score.low is None
        else f"95% interval {format_cell(score.low)} to {format_cell(score.high)}; "
    )
    gain = (
        ""
        if score.gain_low is None
        else f" The 95% interval of the paired gain over it is {format_cell(score.gain_low)} to "
        f"{format_cell(score.gain_high)}."
    )
    return (
        f"On {len(final.outcomes.truth):,} held-out test rows, the "
        f"{score.metric} of {final.name} is {format_cell(score.value)} "
        f"({interval}{score.better} is better). "
        f"The baseline, which ignores all features, scores {format_cell(score.baseline)}.{gain}"
    )


def _describe_metrics(final: Final) -> Iterator[str]:
    opening = final.opening
    positive = None if opening.positive is None else opening.classes[opening.positive]
    for score in opening.scores:
        template = _METRIC_TEMPLATES.get(score.metric, "")
        lacks_positive_class = positive is None and "{positive}" in template
        # A tuned decision threshold trades accuracy away, so accuracy would mislead.
        is_thresholded_accuracy = score.metric == "accuracy" and final.threshold is not None
        if template and not (
            math.isnan(score.value) or lacks_positive_class or is_thresholded_accuracy
        ):
            yield template.format(
                percent=_format_percent(score.value),
                baseline_percent=_format_percent(score.baseline),
                value=format_cell(score.value),
                baseline_value=format_cell(score.baseline),
                positive=positive,
            )


def _format_percent(fraction: float) -> str:
    """Format with enough decimals that only 1 rounds to 100% and only 0 to 0%."""
    margin = min(fraction, 1 - fraction)
    decimals = math.ceil(-math.log10(100 * margin)) if 1e-9 < margin < 1e-3 else 1
    return f"{fraction:.{decimals}%}"
