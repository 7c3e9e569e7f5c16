"""Clusters and process pools against local threads. Their workers linger, so this area is last."""

import atexit
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import kodachi as kd
from benchmarks.harness import Case, Contender
from benchmarks.tables import generate_table
from kodachi.runtime import get_thread_count
from support.clusters import loopback_client


@functools.cache
def start_executor(kind):
    """Workers with as many threads between them as a local run has. They stay until the end."""
    stack = ExitStack()
    atexit.register(stack.close)
    if kind == "Dask":
        return stack.enter_context(loopback_client(get_thread_count()))
    spawn = multiprocessing.get_context("spawn")
    return stack.enter_context(ProcessPoolExecutor(get_thread_count(), mp_context=spawn))


def build_contenders(work, kind, rows):
    run = functools.partial(work, generate_table(rows))
    return {
        "kodachi": Contender(lambda: run(start_executor(kind))),
        "local threads": Contender(lambda: run(None)),
    }


def compare_models(table, executor):
    models = [kd.model("tree"), kd.model("forest", n_estimators=10), kd.model("logistic")]
    return kd.Study(table.train, table.target, cv=10).compare(models, executor=executor)


def fit_forest(table, executor):
    model = kd.model("forest", n_estimators=50)
    return kd.fit(model, table.train, table.target, executor=executor)


def list_cases():
    # There is no target but parity, which processes on the same cores can only approach.
    for kind in ("Dask", "a process pool"):
        for name, work in (("compare", compare_models), ("forest", fit_forest)):
            for size, rows in (("20k", 20_000), ("200k", 200_000)):
                make = functools.partial(build_contenders, work, kind, rows)
                is_long = rows > 20_000 or kind != "Dask"
                yield Case(f"{name} on {kind}, {size} × 28", make, long=is_long)
