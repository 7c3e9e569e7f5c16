import pytest

from kodachi.model_selection.ranking import list_ties
from kodachi.model_selection.records import ComponentKey, LeaderboardEntry


def make_entries(*means_and_margins):
    best = means_and_margins[0][0]
    return [
        LeaderboardEntry(
            ComponentKey("model", "model", ""),
            None,
            mean_scores=(mean,),
            std_error=0.005,
            gap=abs(mean - best),
            gap_low=abs(mean - best) - margin,
        )
        for mean, margin in means_and_margins
    ]


@pytest.mark.parametrize(
    ("better", "means_and_margins", "expected"),
    [
        ("lower", [(0.3, 0), (0.31, 0.02), (0.32, 0.01), (0.33, 0.1)], [True, True, False, False]),
        ("lower", [(0.02, 0), (0.03, 0.02), (0.26, 0.5)], [True, True, False]),
        ("higher", [(1.0, 0), (0.99, 0.02), (0.6, 0.5)], [True, True, False]),
    ],
)
def test_ties_end_at_first_significant_or_large_gap(better, means_and_margins, expected):
    assert list_ties(make_entries(*means_and_margins), better) == expected
