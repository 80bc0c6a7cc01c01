"""Runs the benchmark suite and prints its tables; docs/benchmarks.md explains them."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from bench import report
from bench.results import Result, load, regressions

HERE = Path(__file__).parent


def run(pytest_arguments: list[str], save: Path | None) -> tuple[int, list[Result]]:
    """Runs the suite, and returns pytest's exit status and the cases that were measured."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.json")
        options = [
            "-q",
            "--tb=short",
            "--disable-warnings",
            "--benchmark-quiet",
            f"--benchmark-json={path}",
        ]
        status = pytest.main([str(HERE / "test_speed.py"), *options, *pytest_arguments])
        if not path.exists() or not path.stat().st_size:
            return status, []
        if save:
            shutil.copy(path, save)
        return status, load([path])


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog="Other arguments go to pytest: -k EXPRESSION, --no-compile, --minutes N, --smoke.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--save", type=Path, metavar="FILE", help="keep the run")
    add("--load", type=Path, metavar="FILE", nargs="+", help="report saved runs; measure nothing")
    add("--compare", type=Path, metavar="FILE", help="fail if a ratio has fallen since this run")
    add("--tolerance", type=float, default=0.2, help="the relative fall to allow (default: 0.2)")
    add("--publish", type=Path, metavar="DOCS", nargs="?", const=HERE.parent / "docs",
        help="rewrite the tables in DOCS/benchmarks.md, and DOCS/figures/speed.png")  # fmt: skip
    options, pytest_arguments = parser.parse_known_args(arguments)
    if options.load and (pytest_arguments or options.save):
        parser.error("--load measures nothing, so it takes neither --save nor pytest's arguments")
    saved = load([options.compare]) if options.compare else []
    if options.save:
        options.save.parent.mkdir(parents=True, exist_ok=True)

    status, results = (
        (0, load(options.load)) if options.load else run(pytest_arguments, options.save)
    )
    if not results:
        return status
    print(f"\n{report.markdown(results)}")
    if options.publish and status != 0:
        print("\nNothing was published, because a case failed.")
    elif options.publish:
        report.publish(results, options.publish / "benchmarks.md")
        if headlines := [result for result in results if result.info["headline"]]:
            from bench.chart import draw  # only this needs matplotlib

            draw(headlines, options.publish / "figures" / "speed.png")
    if options.compare:
        fallen = regressions(saved, results, options.tolerance)
        print(f"\nRegressions against {options.compare}: {len(fallen)}", *fallen, sep="\n")
        status = status or int(bool(fallen))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
