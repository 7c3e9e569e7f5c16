"""Every installed component passes the conformance suite. nox also runs this without plugins."""

import pytest

import kodachi as kd
from kodachi.settings import get_default_params, replace_params
from kodachi.testing import assert_conforms

REGISTRY = kd.registry()
COMPONENTS = [
    pytest.param(catalog, name, id=f"{catalog.component_type}-{name}")
    for catalog_name, catalog in REGISTRY.catalogs.items()
    if catalog_name not in ("savables", "exporters", "adapters")
    for name in catalog
]
# The suite makes about a hundred fits, and each default fit of these makes dozens more.
QUICK_PARAMS = {
    "auto": {"models": ["tree(max_depth=2)", "boosting(n_estimators=10)"]},
    "calibrated": {"model": "boosting(n_estimators=10)", "cv": 2},
    "conformal": {"model": "boosting(n_estimators=10)", "dispersion_model": "baseline", "cv": 2},
    "ensemble": {"models": ["tree(max_depth=2)", "boosting(n_estimators=10)"], "cv": 2},
}


def test_registry_loads_every_plugin():
    assert REGISTRY.failures == []


@pytest.mark.parametrize(("catalog", "name"), COMPONENTS)
def test_builtin_component_conforms(catalog, name):
    if name == "pipeline":
        final_model = "tree" if "tree" in REGISTRY.models else "baseline"
        component = kd.pipeline("impute", "one_hot", final_model)
        assert_conforms(component, skip=["learns"] if final_model == "baseline" else [])
        return
    component = catalog.make(name, **QUICK_PARAMS.get(name, {}))
    if isinstance(get_default_params(component).get("n_estimators"), int):
        component = replace_params(component, {"n_estimators": 20})
    assert_conforms(component)
