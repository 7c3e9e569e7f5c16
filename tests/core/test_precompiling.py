import os
import subprocess
import sys

import pytest

import kodachi as kd
from kodachi.plugins import configure
from kodachi.precompiling import Step, list_steps, run_steps

PLUGIN = """
import attrs, numpy as np
import kodachi as kd
from kodachi.compiling import kernel

@kernel
def count_rows(values):
    return len(values)

@attrs.frozen
class Counting:
    tasks = ("regression",)

    def fit(self, data, context):
        count_rows(np.zeros(data.n_rows))
        return kd.model("baseline").fit(data, context)

@kd.hookimpl
def kodachi_models():
    return {"counting": Counting}
"""


@pytest.fixture
def plugin_file(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    configure(files=[tmp_path / "mine.py"])
    yield
    configure()


def test_run_steps_compiles_new_plugin_and_reports_failures(plugin_file, tmp_path, monkeypatch):
    monkeypatch.setenv("KODACHI_CACHE", str(tmp_path / "cache"))
    (step,) = [step for step in list_steps() if step.label == "the models of mine.py"]
    failures = run_steps([Step("a faulty step", int, "x"), step], kd.Context(threads=1))
    assert [failure.partition("(")[0] for failure in failures] == ["a faulty step: ValueError"]
    assert len(list(tmp_path.glob("cache/count_rows-*"))) == 1


def test_compile_command_rejects_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    result = subprocess.run(
        [sys.executable, "-m", "kodachi", "compile"],
        env=os.environ | {"KODACHI_CACHE": str(tmp_path / "file" / "cache")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "Set KODACHI_CACHE to a writable directory" in result.stderr
