"""Fit a model with kodachi, and export it to `penguins.onnx` in the current directory."""

from pathlib import Path

import kodachi as kd

penguins = kd.read(Path(__file__).parents[1] / "data" / "penguins.csv")
fitted = kd.fit("boosting", penguins, target="species")
fitted.export("penguins.onnx")
