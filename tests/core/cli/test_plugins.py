import json
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kodachi.cli.plugins import app
from kodachi.errors import SettingError
from kodachi.plugins import configure

KINDS = ["impurity", "splitter", "loss", "metric", "model", "resampler", "transform"]
WRONG_DIRECTION_METRIC = """
import kodachi as kd

@kd.metric("values", better="higher")
def gap(truth, predicted):
    return float(abs(truth - predicted).mean())
"""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()
    configure()


@pytest.fixture
def broken_install(tmp_path, monkeypatch):
    dist_info = tmp_path / "broken-1.0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[kodachi]\nbroken = no_such_module\n")
    monkeypatch.syspath_prepend(tmp_path)


def run_plugins(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.usefixtures("broken_install")
def test_list_shows_components_failures_and_blocked_plugins():
    Path("mine.py").write_text(WRONG_DIRECTION_METRIC)
    options = ("--plugin", "mine.py", "--block", "knn")
    text = " ".join(run_plugins("list", *options).stdout.split())
    for expected in ("models: tree", "metrics: gap", "Plugin 'broken' failed", "Blocked: knn."):
        assert expected in text
    listing = json.loads(run_plugins("list", "--json", *options).stdout)
    components = {plugin["name"]: plugin["parts"] for plugin in listing["plugins"]}
    assert components["mine.py"] == {"metrics": ["gap"]}
    assert "knn" not in components
    assert listing["blocked"] == ["knn"]
    assert [failure["plugin"] for failure in listing["failures"]] == ["broken"]


@pytest.mark.parametrize("name", ["metrics", "roc_auc", "fbeta(beta=2)", "core"])
def test_check_accepts_plugin_or_component(name):
    result = run_plugins("check", name)
    assert result.exit_code == 0
    assert " 0 failed" in result.stdout


def test_check_fails_invalid_file_with_remedy():
    Path("mine.py").write_text(WRONG_DIRECTION_METRIC)
    result = run_plugins("check", "mine.py")
    assert result.exit_code == 1
    assert "failed   gap: direction" in result.stdout
    assert "Declare better='lower'" in result.stdout
    assert run_plugins("check", "mine.py", "--skip", "direction").exit_code == 0


@pytest.mark.usefixtures("broken_install")
def test_check_fails_plugin_that_does_not_load():
    result = run_plugins("check", "broken")
    assert result.exit_code == 1
    assert "no_such_module" in result.stdout


def test_check_suggests_nearest_name():
    with pytest.raises(SettingError, match="Did you mean 'gini'"):
        run_plugins("check", "ginny")


@pytest.mark.parametrize("kind", KINDS)
def test_new_plugin_passes_conformance_checks(kind):
    """`nox -s third_party` also installs it, and runs its own tests and mypy."""
    run_plugins("new", "kodachi-My-Part", "--kind", kind)
    project = tomllib.loads(Path("kodachi-My-Part/pyproject.toml").read_text())["project"]
    assert project["entry-points"] == {"kodachi": {"my_part": "kodachi_my_part"}}
    result = run_plugins("check", "kodachi-My-Part/src/kodachi_my_part/__init__.py")
    assert result.exit_code == 0, result.stdout


@pytest.mark.parametrize(
    "name", ["../out", "a/b", "1st", "two words", "", "x" * 31, "gini", "cart", "class", "kd", "é"]
)
def test_new_rejects_invalid_name(name, tmp_path):
    with pytest.raises(SettingError, match=r"cannot be called|is taken"):
        run_plugins("new", name)
    assert not any(tmp_path.iterdir())


def test_new_does_not_overwrite():
    Path("mine").mkdir()
    with pytest.raises(SettingError, match="already exists"):
        run_plugins("new", "mine")
    assert not any(Path("mine").iterdir())
