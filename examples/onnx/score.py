"""Score a CSV file with an exported model. This needs onnxruntime, and not kodachi.

Usage: python score.py MODEL.onnx ROWS.csv > predictions.csv
"""

import csv
import datetime as dt
import json
import math
import sys
from pathlib import Path

import numpy as np
import onnxruntime

MISSING_TOKENS = ("", "NA")


def parse_number(text, kind):
    """Return a cell as a double. Times are ISO 8601, and a zoned column's include their offset."""
    if text in MISSING_TOKENS:
        return math.nan
    if kind == "boolean":
        return {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0}[text.lower()]
    if kind in ("date", "datetime", "time"):
        instant = dt.datetime.fromisoformat(f"1970-01-01 {text}" if kind == "time" else text)
        return instant.replace(tzinfo=instant.tzinfo or dt.UTC).timestamp()
    return float(text)


def build_input(cells, kind):
    if kind == "category":
        return np.array(cells, object)  # an unseen string, such as "NA", is a missing value
    return np.array([parse_number(cell, kind) for cell in cells], np.float64)


def score_file(model_path, csv_path):
    session = onnxruntime.InferenceSession(model_path)
    metadata = session.get_modelmeta().custom_metadata_map
    with Path(csv_path).open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    inputs = {
        name: build_input([row[name] for row in rows], kind)
        for name, kind in json.loads(metadata["column_kinds"]).items()
    }
    names = [output.name for output in session.get_outputs()]
    columns = dict(zip(names, session.run(names, inputs), strict=True))
    if "probabilities" in columns:
        class_names = [f"probability_{label}" for label in json.loads(metadata["classes"])]
        columns |= zip(class_names, columns.pop("probabilities").T, strict=True)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*(values.tolist() for values in columns.values()), strict=True))


if __name__ == "__main__":
    score_file(*sys.argv[1:])
