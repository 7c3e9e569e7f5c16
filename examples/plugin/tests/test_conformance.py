import pytest

from kodachi.testing import Check, checks_for
from kodachi_example import Even, NaiveBayes, Uplift, precision_times_recall

CHECKS = checks_for(Even(), Uplift(), NaiveBayes(), precision_times_recall)


@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_conforms(check: Check) -> None:
    check()
