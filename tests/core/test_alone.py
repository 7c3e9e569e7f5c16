"""Core without plugins. `nox -s core` runs this with every plugin package removed."""

import subprocess
import sys

import pytest

import kodachi as kd


@kd.metric("labels", better="lower")
def error_rate(truth, predicted):
    return float((truth != predicted).mean())


def test_baseline_study_round_trips_without_plugins(penguins, tmp_path):
    study = kd.Study(penguins, target="species", cv=3)
    final = study.finalize(study.compare([kd.model("baseline")], metric=error_rate).best())
    assert final.scores["value"][0] == pytest.approx(1 - 152 / 344, abs=0.02)
    final.fitted.save(tmp_path / "model.kodachi")
    assert set(kd.load(tmp_path / "model.kodachi").predict(penguins)) == {"Adelie"}


def test_registry_imports_no_heavy_dependencies():
    script = "import sys, kodachi; assert not kodachi.registry().failures; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numba", "scipy", "sklearn", "distributed", "matplotlib"}.isdisjoint(modules)
