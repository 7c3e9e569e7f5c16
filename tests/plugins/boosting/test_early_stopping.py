"""The early-stopping rule."""

import numpy as np
import pytest

from kodachi_boosting.early_stopping import should_stop_early


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize(
    ("validation_loss", "expected"),
    [
        ([1.0, 1.0], False),
        ([1.0, 1.0, 1.0], True),
        ([1.0, 0.5, 0.6, 0.7], True),
        ([1.0, 0.5, 0.4, 0.7], False),
        ([1.0, 0.5, 0.5, 0.4996], True),
        ([1.0, 0.5, 0.5, 0.499], False),
        ([1.0, 1e-5, 1e-6, 1e-7], True),
    ],
)
def test_should_stop_early_uses_relative_tolerance(validation_loss, expected, scale):
    assert should_stop_early(scale * np.array(validation_loss), early_stopping_rounds=2) is expected
