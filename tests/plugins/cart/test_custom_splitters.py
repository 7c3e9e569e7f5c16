import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import PluginError
from kodachi.protocols import LEFT, Search, Split
from support.third_party import (
    ExactSplitter,
    Presorted,
    are_trees_equal,
    build_dataset,
    make_mixed_frame,
)


def test_custom_exhaustive_splitter_matches_builtin():
    data = build_dataset(make_mixed_frame(1_000))
    custom, builtin = (
        kd.model("forest", n_estimators=3, splitter=splitter).fit(data, kd.Context()).trees
        for splitter in (ExactSplitter(), "exhaustive")
    )
    assert are_trees_equal(custom, builtin)


def test_presorted_splitter_stays_synchronized_through_follow():
    x = np.random.default_rng(0).normal(size=(2**13, 3))
    data = build_dataset(pl.DataFrame(x).with_columns(y=x.sum(axis=1)))
    model = kd.model("tree", splitter=Presorted())
    one, many = (model.fit(data, kd.Context(0, threads)) for threads in (1, 8))
    assert (one.n_leaves, one.depth) == (2**13, 13)  # only true medians give a perfect tree
    assert are_trees_equal(one.trees, many.trees)


def find_fixed_split(state, node, columns):
    return Split(1.0, state[0], state[1], LEFT)


@attrs.frozen
class FixedSplitter:
    column: int
    threshold: float

    def prepare(self, data, context):
        return Search(find_fixed_split, (self.column, self.threshold))


def predict_with_fixed_split(column, threshold):
    frame = pl.DataFrame({"x": [1.0, 2.0, 3.0, None], "y": [1.0, 2.0, 4.0, 5.0]})
    model = kd.model("tree", splitter=FixedSplitter(column, threshold), max_depth=1)
    return kd.fit(model, frame, target="y").predict(frame).to_list()


def test_grower_applies_raw_split_by_threshold():
    assert predict_with_fixed_split(0, 1.5) == [3.0, 3.0, 3.0, 3.0]
    assert predict_with_fixed_split(0, 2.5) == pytest.approx([8 / 3, 8 / 3, 4.0, 8 / 3])


@pytest.mark.parametrize(
    ("column", "threshold", "message"),
    [(1, 1.5, "Split.column"), (0, 9.0, "fewer than min_samples_leaf")],
)
def test_grower_rejects_invalid_split(column, threshold, message):
    with pytest.raises(PluginError, match=message):
        predict_with_fixed_split(column, threshold)
