"""The formula that combines the outputs of an ensemble's members."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Dataset

type Link = Literal["identity", "log"]

# Added to each probability before the logarithm, so that no member can veto a class.
PROBABILITY_OFFSET = 1e-5


class Combiner(NamedTuple):
    """`intercept` plus the weighted sum of outputs. The log link sums logs, and applies softmax."""

    weights: Floats
    intercept: Floats
    link: Link

    def combine_outputs(self, member_outputs: Iterable[Floats]) -> Floats:
        total = self.intercept
        for weight, outputs in zip(self.weights, member_outputs, strict=True):
            total = total + weight * apply_link(outputs, self.link)
        return compute_softmax(total) if self.link == "log" else total


def build_average(weights: Floats, data: Dataset) -> Combiner:
    """Return the weighted average of the members' values or probabilities."""
    return Combiner(weights / weights.sum(), np.zeros(data.target.n_outputs), "identity")


def build_stack(weights: Floats, prior: Floats) -> Combiner:
    """Return `prior` plus the weighted sum of each member's difference from `prior`.

    `weights` may have any sum: below 1 it shrinks toward the prior, and above 1 it sharpens.
    """
    link = get_stack_link(prior)
    return Combiner(weights, (1 - weights.sum()) * apply_link(prior, link), link)


def get_stack_link(prior: Floats) -> Link:
    return "log" if len(prior) > 1 else "identity"


def apply_link(outputs: Floats, link: Link) -> Floats:
    # C order, so that the sums of the softmax round in the same way for one row as for many.
    outputs = np.ascontiguousarray(outputs)
    return np.log(outputs + PROBABILITY_OFFSET) if link == "log" else outputs


def compute_softmax(scores: Floats) -> Floats:
    exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    probabilities: Floats = exponentials / exponentials.sum(axis=-1, keepdims=True)
    return probabilities
