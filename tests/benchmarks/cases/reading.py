"""Reading clean files, against Polars' own readers, which validate and infer far less."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import Case, Contender
from kodachi.reading import read

WITHIN_THREE_TIMES = 1 / 3
WORDS = ["the", "quick", "fox", "naïve", "Zürich", "rain,", "a longer run of words", "north-east"]


def generate_floats(rng, rows=380_000, columns=28):
    return pl.DataFrame(rng.normal(size=(rows, columns)).round(6))


def generate_integers(rng):
    return pl.DataFrame(rng.integers(0, 10 ** (1 + np.arange(28) % 5), size=(930_000, 28)))


def generate_categories(rng, rows=1_000_000, columns=11):
    words = pl.Series(WORDS)
    return pl.DataFrame({f"c{i}": words[rng.integers(0, len(words), rows)] for i in range(columns)})


def generate_prose(rng, rows=380_000):
    review = pl.concat_str(pl.all(), separator=" ").alias("review")
    return generate_categories(rng, rows, 30).select(review, stars=rng.integers(1, 6, rows))


def generate_mixed(rng, rows=1_500_000):
    timestamps = pl.Series(rng.integers(16 * 10**8, 17 * 10**8, rows) * 10**6).cast(pl.Datetime)
    amounts = pl.Series(rng.normal(size=rows).round(4)).set(pl.Series(rng.random(rows) < 0.1), None)
    return generate_categories(rng, rows, 1).with_columns(
        at=timestamps, day=timestamps.dt.date(), paid=rng.random(rows) < 0.5, amount=amounts
    )


def build_contenders(make, name, write, peer):
    directory = tempfile.TemporaryDirectory()
    write(make(np.random.default_rng(0)), Path(directory.name, name))
    # Each contender references the directory, which is removed with the last of them.
    return {
        "kodachi": Contender(lambda: read(Path(directory.name, name))),
        "polars": Contender(lambda: peer(Path(directory.name, name))),
    }


def make_csv_case(title, make, *, dates=False, quote_style=None):
    write = partial(pl.DataFrame.write_csv, quote_style=quote_style)
    peer = partial(pl.read_csv, try_parse_dates=dates)
    return Case(title, partial(build_contenders, make, "t.csv", write, peer), WITHIN_THREE_TIMES)


def list_cases():
    yield make_csv_case("100 MB CSV, floats", generate_floats)
    yield make_csv_case("100 MB CSV, integers", generate_integers)
    yield make_csv_case("100 MB CSV, categories", generate_categories)
    yield make_csv_case(
        "100 MB CSV, all quoted", partial(generate_categories, columns=9), quote_style="always"
    )
    yield make_csv_case("100 MB CSV, prose", generate_prose)
    yield make_csv_case("100 MB CSV, dates and nulls", generate_mixed, dates=True)
    yield make_csv_case(
        "100 MB CSV, 2,000 columns", partial(generate_floats, rows=5_300, columns=2_000)
    )
    parquet = partial(
        build_contenders, generate_floats, "t.parquet", pl.DataFrame.write_parquet, pl.read_parquet
    )
    yield Case("Parquet, 380k × 28", parquet, WITHIN_THREE_TIMES)
