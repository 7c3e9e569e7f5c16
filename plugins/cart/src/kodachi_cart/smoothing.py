"""Hierarchical shrinkage: regularizes each node's value toward those of its ancestors."""

import attrs
import numpy as np

from kodachi.arrays import Codes, Floats
from kodachi.compiling import kernel
from kodachi.trees import SparseValues, Trees


def shrink_values(tree: Trees, smoothing: float) -> Trees:
    """Scale each parent-to-child difference by `w / (w + smoothing)`, for parent weight sum `w`."""
    if isinstance(tree.stored_values, SparseValues):
        return attrs.evolve(
            tree, value=tree.stored_values._replace(smoothing=np.full(1, smoothing))
        )
    values = np.empty(tree.value.shape)
    _shrink_values(tree.left, tree.mass, tree.value, smoothing, values)
    return attrs.evolve(tree, value=values)


@kernel(allocates=False)
def _shrink_values(
    left: Codes, weight_sums: Floats, raw: Floats, smoothing: float, values: Floats
) -> None:
    for output in range(raw.shape[1]):
        values[0, output] = raw[0, output]
    for parent in range(len(left)):
        if left[parent]:
            retained = weight_sums[parent] / (weight_sums[parent] + smoothing)
            raw_parent, parent_values = raw[parent], values[parent]
            for child in range(left[parent], left[parent] + 2):
                raw_child, child_values = raw[child], values[child]
                for output in range(len(child_values)):
                    child_values[output] = (
                        parent_values[output] - retained * raw_parent[output]
                    ) + (retained * raw_child[output])
