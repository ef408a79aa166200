"""Runs the benchmarks that are named, or all, and prints each result beside its target."""

import multiprocessing
import pkgutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import benchmarks
from benchmarks import harness


def main() -> int:
    found = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    table, failed = [], []
    for name in sys.argv[1:] or [name for name in found if not name.startswith("_")]:
        # A process each, so that none inherits another's threads and heap.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                table += [(*row, f"`{name}`") for row in process.submit(harness.run, name).result()]
            except Exception:
                traceback.print_exc()
                failed.append(name)
    print("\n| Measure | Result | Target | Benchmark |\n|---|---|---|---|")
    for row in table:
        print(f"| {' | '.join(row)} |")
    if failed:
        print(f"\nfailed: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
