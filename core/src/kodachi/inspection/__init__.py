"""Model-agnostic inspection: permutation importance and partial dependence."""

from kodachi.inspection.dependence import partial_dependence
from kodachi.inspection.permutation import permutation_importance

__all__ = ["partial_dependence", "permutation_importance"]
