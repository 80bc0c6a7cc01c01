"""The suite's options; `python -m bench` passes them on."""

import time
from dataclasses import replace

import pytest
import torch

from bench.cases import CASES, smoke_cases

STARTED = time.monotonic()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--smoke", action="store_true", help="one small round of each sort of case")
    parser.addoption("--no-compile", action="store_true", help="leave out all that is compiled")
    parser.addoption("--minutes", type=float, help="start no case after this long")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    options = metafunc.config.option
    cases = smoke_cases() if options.smoke else CASES
    cases = [case for case in cases if case.device == "cpu" or torch.cuda.is_available()]
    if options.no_compile:
        cases = [replace(c, compiled_baseline=False) for c in cases if c.mode != "compiled"]
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", cases, ids=lambda case: case.name)


def pytest_runtest_setup(item: pytest.Item) -> None:
    minutes = item.config.option.minutes
    if minutes is not None and time.monotonic() - STARTED > 60 * minutes:
        pytest.skip("out of time")
