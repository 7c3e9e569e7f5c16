import importlib
import sys
import threading
from importlib.metadata import EntryPoint

import pytest

import kodachi as kd
from kodachi.errors import PluginError, SettingError
from kodachi.plugins import Registry, configure, load_file

MODEL_PLUGIN = """
import kodachi as kd
from kodachi.fitting.baseline import Baseline

@kd.hookimpl
def kodachi_models():
    return {"%s": Baseline}
"""
METRIC_PLUGIN = """
import kodachi as kd

@kd.metric("values", better="lower")
def %s(truth, predicted):
    return float(abs(truth - predicted).max())
"""
HOOK_PREFIX = "import kodachi as kd\n@kd.hookimpl\ndef "


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    modules = set(sys.modules)
    yield
    monkeypatch.undo()
    for name in sys.modules.keys() - modules:
        if name.startswith(("plugin_", "kodachi_file_")):
            del sys.modules[name]
    configure()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that installs a one-module distribution in pip's layout."""
    monkeypatch.syspath_prepend(tmp_path)

    def install_distribution(name, source, entry=None):
        (tmp_path / f"plugin_{name}.py").write_text(source)
        dist_info = tmp_path / f"plugin_{name}-1.0.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(f"Name: plugin_{name}\nVersion: 1.0\n")
        (dist_info / "entry_points.txt").write_text(f"[kodachi]\n{entry or name} = plugin_{name}\n")
        importlib.invalidate_caches()
        configure()

    return install_distribution


def test_registry_discovers_installed_plugin_and_origin(install):
    install("good", MODEL_PLUGIN % "mine")
    assert kd.registry().models.plugin_by_name["mine"] == "good"
    assert kd.registry().origins["good"] == "plugin_good 1.0"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def broken(:", "SyntaxError"),
        (HOOK_PREFIX + "kodachi_models(): return 1 / 0", "ZeroDivisionError"),
        (HOOK_PREFIX + "kodachi_models(): return ['a']", "must return a mapping"),
        (HOOK_PREFIX + "kodachi_models(): pass", "must return a mapping"),
        (HOOK_PREFIX + "kodachi_models(): return {'a': 3}", "class or function"),
        (HOOK_PREFIX + "kodachi_models(): return {'a': dict}", "no method 'fit'"),
        (HOOK_PREFIX + "kodachi_models(extra): return {}", "extra"),
        (HOOK_PREFIX + "kodachi_modles(): return {}", "Did you mean 'kodachi_models'"),
        ("def kodachi_models(): return {}", "not marked with @kodachi.hookimpl"),
        (MODEL_PLUGIN % "baseline", "is already registered by plugin 'core'"),
    ],
)
def test_registry_reports_and_isolates_broken_plugin(install, source, reason):
    install("abroken", source)
    install("good", MODEL_PLUGIN % "mine")
    with pytest.warns(kd.KodachiWarning, match=f"Plugin 'abroken' failed: .*{reason}"):
        registry = kd.registry()
    assert [failure.plugin for failure in registry.failures] == ["abroken"]
    assert (registry.models.plugin_by_name["baseline"], registry.models.plugin_by_name["mine"]) == (
        "core",
        "good",
    )
    with pytest.raises(SettingError, match=r"Known: .*'mine'.*Plugin 'abroken' failed"):
        kd.model("absent")


def test_registry_keeps_valid_components_of_partly_invalid_plugin(install):
    install("mixed", (MODEL_PLUGIN % "mine").replace("Baseline}", "Baseline, 'bad': None}"))
    with pytest.warns(kd.KodachiWarning, match="'bad'"):
        assert "mine" in kd.registry().models


def test_make_rejects_nonconforming_factory_result(install):
    install("odd", HOOK_PREFIX + "kodachi_models(): return {'odd': lambda: 3}")
    with pytest.raises(PluginError, match=r"plugin 'odd' does not implement Model.*lacks 'tasks'"):
        kd.model("odd")


def test_registry_keeps_builtin_on_duplicate_plugin_name(install):
    install("duplicate", MODEL_PLUGIN % "mine", entry="core")
    with pytest.warns(kd.KodachiWarning, match="kodachi .* has a plugin of the same name"):
        assert "baseline" in kd.registry().models


@pytest.mark.parametrize("is_imported_by_user", [False, True])
def test_registry_is_usable_during_plugin_import(install, is_imported_by_user):
    install("zlater", MODEL_PLUGIN % "later")
    install("eager", "import kodachi as kd\nBASE = kd.model('later')\n" + MODEL_PLUGIN % "eager")
    if is_imported_by_user:
        importlib.import_module("plugin_eager")
    assert {"eager", "later"} <= kd.registry().models.keys()
    assert kd.registry().failures == []


def test_registry_is_complete_in_every_thread(install):
    install(
        "slow",
        "import time\ntime.sleep(0.1)\nimport kodachi\nkodachi.registry()" + MODEL_PLUGIN % "slow",
    )
    results = []

    def query_registry(importing):
        if importing:
            importlib.import_module("plugin_slow")
        results.append("slow" in kd.registry().models)

    threads = [
        threading.Thread(target=query_registry, args=[n == 0], daemon=True) for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert results == [True] * 4
    assert kd.registry().failures == []


@pytest.mark.parametrize("source", ["argument", "environment"])
def test_blocked_plugin_is_never_imported(install, monkeypatch, source):
    install("excluded", MODEL_PLUGIN % "mine")
    monkeypatch.setenv("KODACHI_BLOCK", "excluded, knn" if source == "environment" else "knn")
    configure(block=["excluded"] if source == "argument" else [])
    with pytest.raises(SettingError, match="Blocked plugins: 'excluded', 'knn'"):
        kd.model("mine")
    assert "plugin_excluded" not in sys.modules


@pytest.mark.parametrize("name", ["bosting", "core"])
def test_configure_rejects_blocking_unknown_or_core_plugin(name):
    with pytest.raises(SettingError, match=f"no blockable plugin '{name}'"):
        configure(block=[name])


@pytest.mark.parametrize("source", ["argument", "environment"])
def test_configure_without_autoload_loads_only_builtins_and_files(
    install, monkeypatch, tmp_path, source
):
    install("excluded", MODEL_PLUGIN % "mine")
    (tmp_path / "local.py").write_text(MODEL_PLUGIN % "local")
    if source == "environment":
        monkeypatch.setenv("KODACHI_AUTOLOAD", "0")
    configure(files=[tmp_path / "local.py"], autoload=False if source == "argument" else None)
    assert {"baseline", "local"} <= kd.registry().models.keys()
    assert "plugin_excluded" not in sys.modules


def test_configure_rejects_invalid_autoload_variable(monkeypatch):
    monkeypatch.setenv("KODACHI_AUTOLOAD", "no")
    with pytest.raises(SettingError, match="0 or 1"):
        configure()


def test_registry_finds_public_decorated_functions_without_hook(install):
    install("lender", METRIC_PLUGIN % "lent")
    source = (
        "from plugin_lender import lent as borrowed\n"
        + METRIC_PLUGIN % "worst"
        + METRIC_PLUGIN % "_hidden"
    )
    install("short", source)
    owners = kd.registry().metrics.plugin_by_name
    assert [name for name in owners if owners[name] == "short"] == ["worst"]


def test_load_file_accepts_name_of_module_or_plugin(tmp_path):
    for stem in ("random", "metrics"):
        (tmp_path / f"{stem}.py").write_text(
            "import random\nrandom.seed\n" + METRIC_PLUGIN % f"{stem}_1"
        )
        assert load_file(tmp_path / f"{stem}.py") == f"{stem}.py"
    assert {"random_1", "metrics_1"} <= kd.registry().metrics.keys()


def test_load_file_replaces_components_after_edit(tmp_path):
    file = tmp_path / "mine.py"
    for name in ("before", "before", "after"):
        file.write_text(METRIC_PLUGIN % name)
        load_file(file)
    assert {"before", "after"} & kd.registry().metrics.keys() == {"after"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "Cannot read the plugin file"),
        ("x = 1\ny = x / 0", r"mine\.py, line 2: ZeroDivisionError"),
        ("x = 1\ndef f(:", r"SyntaxError.*line 2"),
        ("x = 1", "it defines no component"),
        (MODEL_PLUGIN % "baseline" + METRIC_PLUGIN % "worst", "already registered"),
    ],
)
def test_load_file_failure_leaves_registry_unchanged(tmp_path, source, message):
    if source is not None:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(PluginError, match=message):
        load_file(tmp_path / "mine.py")
    assert "mine.py" not in kd.registry().origins
    assert "worst" not in kd.registry().metrics


def test_load_file_rejects_duplicate_file_name(tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "mine.py").write_text(METRIC_PLUGIN % directory)
    with pytest.raises(PluginError, match="have the same name"):
        configure(files=[tmp_path / "a" / "mine.py", tmp_path / "b" / "mine.py"])


def test_registry_instance_loads_only_its_entry_points():
    registry = Registry([EntryPoint("core", "kodachi.builtin", "kodachi")])
    assert registry.load() == []
    assert set(registry.models.plugin_by_name.values()) == {"core"}
