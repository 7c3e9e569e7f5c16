import os
from pathlib import Path

import polars as pl
import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parents[1]

# A first example may have to compile, so no deadline applies.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of public data sets, which are not part of the repository."""
    directory = Path(os.environ.get("KODACHI_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public data sets are absent; set KODACHI_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def real_data(data_directory):
    """Reads a public data set by name."""
    return lambda name: pl.read_parquet(data_directory / f"{name}.parquet")


@pytest.fixture(scope="session")
def penguins_csv():
    return ROOT / "examples" / "data" / "penguins.csv"


@pytest.fixture(scope="session")
def penguins(penguins_csv):
    return pl.read_csv(penguins_csv, null_values="NA")
