"""Multi-process Dask clusters that listen on the loopback interface only."""

import logging
from contextlib import contextmanager

import pytest
lazy from distributed import Client, LocalCluster

LOOPBACK = "127.0.0.1"


@contextmanager
def loopback_client(workers=2):
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        host=LOOPBACK,
        protocol="tcp://",
        scheduler_port=0,
        scheduler_kwargs={"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
        dashboard_address=None,
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="session")
def dask_client():
    pytest.importorskip("distributed")
    with loopback_client() as client:
        yield client
