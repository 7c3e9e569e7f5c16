"""The conformance suite: checks that a component implements its protocol correctly.

Each check can run as a pytest test:

    @pytest.mark.parametrize("check", kodachi.testing.checks_for(MyModel()), ids=str)
    def test_conforms(check):
        check()
"""

from kodachi.testing.check import Check, ConformanceError, Verdict
from kodachi.testing.suite import assert_conforms, checks_for

__all__ = ["Check", "ConformanceError", "Verdict", "assert_conforms", "checks_for"]
