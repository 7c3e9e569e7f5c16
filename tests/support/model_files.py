"""Opens and rewrites model files as docs/model-files.md describes them, without kodachi's code.

As a program, `model_files.py COUNT SEED SCRATCH FILE...` tries COUNT mutations of each FILE.
"""

import collections
import faulthandler
import hashlib
import json
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import safetensors.numpy

import kodachi as kd

EDGE_INTEGERS = [0, 1, -1, 2, 3, 63, 64, 255, 2**31 - 1, -(2**31), 2**62, -(2**63)]
EDGE_FLOATS = [np.nan, np.inf, -np.inf, 1e308, -1e308, 5e-324, 0.5, -0.0]
EDGE_JSON_VALUES = [
    None,
    True,
    "",
    "x",
    "\ud800",
    [],
    {},
    [[]],
    10**30,
    *EDGE_INTEGERS,
    *EDGE_FLOATS,
]


def read_model_file(path):
    arrays = safetensors.numpy.load_file(path)
    del arrays["sha256"]
    return json.loads(arrays.pop("document.json").tobytes()), arrays


def write_model_file(path, document, arrays, version="1"):
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    arrays = arrays | {"document.json": np.frombuffer(text, np.uint8)}
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        shape = ",".join(map(str, array.shape))
        digest.update(f"{name}\0{array.dtype.str[1:]}\0{shape}\0".encode() + array.tobytes())
    arrays["sha256"] = np.frombuffer(digest.digest(), np.uint8)
    Path(path).write_bytes(safetensors.numpy.save(arrays, {"kodachi_format": version}))


def mutate_array(array, rng):
    array = array.copy()
    cells, choice = array.reshape(-1), rng.random()
    if choice < 0.15 or not cells.size:
        reshaped = [array.T, cells, array[None], np.empty((0, 2**40), array.dtype)]
        if array.ndim:
            reshaped += [array[1:], array[:0], array[::-1], array[..., :-1], array.repeat(2, -1)]
        return rng.choice([*reshaped, array.astype(rng.choice("?bifd"))]).copy()
    index = rng.randrange(cells.size)
    if choice < 0.3:
        cells.view(np.uint8)[rng.randrange(array.nbytes)] ^= 1 << rng.randrange(8)
    elif choice < 0.6:
        cells[index] = np.array(cells[rng.randrange(cells.size)] + np.int8(rng.randint(-1, 1)))
    else:
        edge_value = rng.choice(EDGE_INTEGERS + (EDGE_FLOATS if array.dtype.kind == "f" else []))
        cells[index if choice < 0.9 else slice(None)] = np.array(edge_value).astype(array.dtype)
    return array


def iter_json_entries(value):
    """Yield every (container, key) in a JSON value."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_json_entries(value[key])


def mutate_document(document, rng):
    entries = list(iter_json_entries(document))
    predictor_entries = (
        list(iter_json_entries(document["predictor"]))
        if "kind" in str(document.get("predictor"))
        else []
    )
    (container, key), choice = (
        rng.choice(rng.choice([entries, predictor_entries or entries])),
        rng.random(),
    )
    if choice < 0.15:
        del container[key]
    elif choice < 0.3 and isinstance(container, list):
        container.append(json.loads(json.dumps(container[key])))
    elif choice < 0.5:
        same_type_values = [
            other[other_key]
            for other, other_key in entries
            if type(other[other_key]) is type(container[key])
        ]
        container[key] = json.loads(json.dumps(rng.choice(same_type_values)))
    else:
        container[key] = json.loads(json.dumps(rng.choice(EDGE_JSON_VALUES)))


def mutate_model(document, arrays, rng):
    document, arrays = json.loads(json.dumps(document)), dict(arrays)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if rng.random() < 0.3 or not arrays:
            mutate_document(document, rng)
        elif (name := rng.choice(sorted(arrays))) and rng.random() < 0.02:
            del arrays[name]
        else:
            arrays[name] = mutate_array(arrays[name], rng)
    return document, arrays


def make_frame(schema, n_rows):
    """Rows of the schema's types, with nulls, and spread widely enough to reach most leaves."""
    rng = np.random.default_rng(0)

    def make_column(column):
        if column.is_category:
            return pl.Series(rng.choice(np.array([*column.categories, None]), n_rows).tolist())
        numbers = pl.Series(10 ** rng.uniform(0, 4.5, n_rows)).scatter(n_rows - 1, None)
        return numbers.cast(pl.Int64).cast(column.dtype)

    return pl.DataFrame({column.name: make_column(column) for column in schema.columns})


def exercise_model(fitted, frame):
    fitted.predict(frame)
    fitted.predict(frame[:3])
    fitted.predict_row(frame.row(0, named=True))
    fitted.explain(frame[:1])
    str(fitted.predictor)


def run_mutations(path, count, seed, scratch_path):
    """Count the rejected and accepted mutations. Any other exception or a timeout is a failure."""
    original, frame = read_model_file(path), make_frame(kd.load(path).schema, 1_100)
    exercise_model(kd.load(path), frame)
    outcome_counts = collections.Counter()
    for number in range(count):
        print(f"{Path(path).name}, mutation {number}", file=sys.stderr)
        faulthandler.dump_traceback_later(120, exit=True)
        write_model_file(scratch_path, *mutate_model(*original, random.Random(f"{seed} {number}")))
        try:
            exercise_model(kd.load(scratch_path), frame)
        except kd.KodachiError:
            outcome_counts["rejected"] += 1
        else:
            outcome_counts["accepted"] += 1
    faulthandler.cancel_dump_traceback_later()
    return outcome_counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count, seed, scratch_path, *paths = sys.argv[1:]
    print(json.dumps({path: run_mutations(path, int(count), seed, scratch_path) for path in paths}))
