"""`python -m bench`: one smoke run, and the report on it. Nothing here depends on a timing."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.__main__ import main
from bench.cases import CASES
from bench.report import TITLES
from bench.results import load

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    """The saved run, and what the command printed."""
    path = tmp_path_factory.mktemp("bench") / "run.json"
    command = [sys.executable, "-m", "bench", "--smoke", "--save", path]
    # pytest-benchmark measures nothing in what it takes for a parallel worker.
    alone = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    done = subprocess.run(command, cwd=ROOT, env=alone, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return path, done.stdout


@pytest.fixture
def invented(smoke, tmp_path):
    """Writes a run of the first case, whose targets are 2.5× and 4×, with these timings."""

    def write(name, ours):
        run = json.loads(smoke[0].read_text())
        del run["benchmarks"][1:]
        seconds = {"monofast": ours, "autograd": [10, 20, 10], "closed form": [6, 12, 6]}
        run["benchmarks"][0]["extra_info"].update(
            seconds=seconds, baselines=["autograd", "closed form"], flops=30, gemm_rate=20
        )
        (tmp_path / name).write_text(json.dumps(run))
        return str(tmp_path / name)

    return write


def test_smoke_run_reports_every_kind_and_measures_its_targets(smoke):
    path, printed = smoke
    assert all(TITLES[case.kind] in printed for case in CASES)
    for result in load([path]):
        for over, _, measure in result.targets:
            assert over == "cooper" or result.ratio(over, measure) > 0


def test_report_judges_against_the_fastest_baseline(invented, capsys):
    assert main(["--load", invented("met.json", [2, 4, 2])]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("2 of 2", "5.00×", "fastest 3.00× ≥ 2.5", "75%"))
    assert main(["--load", invented("missed.json", [3, 6, 3])]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("0 of 2", "**fastest 2.00× < 2.5**"))


def test_compare_fails_only_on_a_fallen_ratio(invented, capsys):
    compare = ["--compare", invented("saved.json", [2, 4, 2]), "--load"]
    assert main([*compare, invented("noisy.json", [2.2, 4.4, 9])]) == 0
    assert main([*compare, invented("faster.json", [1, 2, 1])]) == 0
    assert main([*compare, invented("slower.json", [3, 6, 3])]) == 1
    assert "seconds over closed form, 3.00× to 2.00×" in capsys.readouterr().out


def test_compare_refuses_runs_with_no_case_in_common(invented):
    other = Path(invented("other.json", [2, 4, 2]))
    other.write_text(other.read_text().replace("cpu-hinge", "cuda-hinge"))
    with pytest.raises(ValueError, match="no case in common"):
        main(["--compare", str(other), "--load", invented("run.json", [2, 4, 2])])


def test_publish_replaces_the_tables_and_keeps_the_prose(smoke, invented, tmp_path):
    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    before = page.read_text(encoding="utf-8")
    (tmp_path / "figures").mkdir()
    for run in (str(smoke[0]), invented("last.json", [2, 4, 2])):
        assert main(["--load", run, "--publish", str(tmp_path)]) == 0

    head, _, rest = page.read_text(encoding="utf-8").partition("<!-- cpu results -->")
    block, _, tail = rest.partition("<!-- end of cpu results -->")
    assert before.startswith(head) and before.endswith(tail) and head and tail
    assert "fastest 3.00× ≥ 2.5" in block and TITLES["audit"] not in block
    assert (tmp_path / "figures" / "speed.png").read_bytes().startswith(b"\x89PNG")
