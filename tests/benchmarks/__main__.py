"""Runs the cases, and prints each one's ratio, loss and peak memory."""

import argparse
import importlib
import os
import pkgutil
import platform
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from benchmarks import cases
from benchmarks.harness import measure_contender
from benchmarks.results import build_rows, update_results
from benchmarks.tables import MissingDataError


def main():
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex on 'area: case name'")
    parser.add_argument("--area", action="append", help="only this module of cases; repeatable")
    parser.add_argument("--long", action="store_true", help="also run the cases that take minutes")
    parser.add_argument("--data", help="a directory of Parquet files, listed in its datasets.json")
    parser.add_argument("--list", action="store_true", help="list the cases without running them")
    parser.add_argument("--ours", action="store_true", help="skip the peers")
    parser.add_argument("--save", type=Path, help="update the rows of this CSV file")
    parser.add_argument("--cpu", default=platform.machine(), help="the CPU's name, for --save")
    options = parser.parse_args()
    if options.data:
        os.environ["KODACHI_DATA"] = options.data
    warnings.simplefilter("ignore")
    for area in options.area or [module.name for module in pkgutil.iter_modules(cases.__path__)]:
        for case in importlib.import_module(f"{cases.__name__}.{area}").list_cases():
            title = f"{area}: {case.name}"
            if re.search(options.pattern, title) and (options.long or not case.long):
                print(title, flush=True)
                if not options.list:
                    run_case(area, case, options)


def run_case(area, case, options):
    try:
        contenders = list(case.contenders().items())
    except (MissingDataError, ImportError) as reason:
        print(f"  skipped: {reason}")
        return
    results = {}
    for name, contender in contenders[: 1 if options.ours else None]:
        results[name] = result = measure_contender(contender, warm_up=not results)
        loss = "" if result.loss is None else f"  loss {result.loss:.5g}"
        memory = "" if result.peak_mb is None else f"  peak +{result.peak_mb:,.0f} MB"
        print(f"  {name:<24}{result.seconds * 1e3:>12,.3f} ms{loss}{memory}", flush=True)
    ratios = compute_ratios(case, results)
    for peer, ratio, target in ratios:
        print(f"  {ratio:.2f}× {peer}, target {target:g}×{'' if ratio >= target else '  MISSED'}")
    if options.save and ratios:
        update_results(
            options.save, list(build_rows(area, case.name, results, ratios, options.cpu))
        )


def compute_ratios(case, results):
    """Each peer that has a target, with its time over ours and that target."""
    ours, *peers = results
    if not peers:
        return []
    fastest = min(peers, key=lambda peer: results[peer].seconds)
    targets = case.target if isinstance(case.target, Mapping) else {fastest: case.target}
    return [
        (peer, results[peer].seconds / results[ours].seconds, target)
        for peer, target in targets.items()
        if peer in results
    ]


if __name__ == "__main__":
    main()
