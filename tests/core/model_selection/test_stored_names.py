"""Run folders key their fold results by component hash, so a hash must survive a refactoring."""

import json
from pathlib import Path

import pytest

import kodachi as kd
from kodachi.model_selection.hashing import hash_component

RELEASED_HASHES = json.loads(
    Path(__file__).with_name("component_hashes_version_1.json").read_text("utf-8")
)


@pytest.mark.parametrize("key", RELEASED_HASHES)
def test_hash_component_matches_run_format_1(key):
    catalog_name, component_name = key.split("/")
    component = kd.registry().catalogs[catalog_name][component_name]()
    assert hash_component(component) == RELEASED_HASHES[key]
