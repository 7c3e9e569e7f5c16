"""The candidates that the installed models suggest for a table."""

from collections.abc import Sequence
from typing import Any

from kodachi.data import Dataset
from kodachi.errors import SettingError, warn
from kodachi.plugins.discovery import registry
from kodachi.protocols import Model, SuggestsCandidates


def suggest_candidates(data: Dataset) -> dict[str, Sequence[Model[Any]]]:
    """Return the suggested grid of each installed model that supports the task, by its name.

    A model that is not a `SuggestsCandidates` enters with its defaults.

    Args:
        data: The training set.

    Examples:
        >>> from kodachi.data import Column, Target
        >>> from kodachi.plugins import suggest_candidates
        >>> features = kd.Features([Column("x")], [np.arange(9.0)])
        >>> len(suggest_candidates(kd.Dataset(features, Target("y"), np.zeros(9)))["tree"])
        2
    """
    catalog = registry().models
    grids: dict[str, Sequence[Model[Any]]] = {}
    for name in catalog:
        try:
            model = catalog.make(name)
            if data.task in model.tasks:
                grid = model.candidates(data) if isinstance(model, SuggestsCandidates) else [model]
                grids[name] = list(grid)
        except SettingError:
            continue  # it has required parameters, such as a pipeline's steps
        except Exception as error:  # noqa: BLE001 - one broken plugin must not stop the others
            warn(f"Skipped the model {name!r}, because it raised {error!r}.")
    return grids
