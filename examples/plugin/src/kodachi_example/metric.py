"""A Metric in the short form."""

import kodachi as kd
from kodachi.arrays import Codes, Floats
from kodachi.errors import UndefinedScoreError


@kd.metric("labels", better="higher")
def precision_times_recall(truth: Codes, predicted: Codes, weights: Floats, positive: int) -> float:
    """Return the weighted precision multiplied by the weighted recall."""
    is_positive, is_predicted_positive = truth == positive, predicted == positive
    if not (is_positive.any() and is_predicted_positive.any()):
        raise UndefinedScoreError("no row is positive, or none is predicted to be")
    true_positives = weights[is_positive & is_predicted_positive].sum()
    return float(
        true_positives
        / weights[is_predicted_positive].sum()
        * true_positives
        / weights[is_positive].sum()
    )
