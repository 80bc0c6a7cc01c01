"""Runs the CUDA kernels' source on the host, and proves that the shim which does so can fail."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.cuda import emulator

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which(emulator.COMPILER), reason="needs Linux and g++"
    ),
]


@pytest.fixture(scope="module", autouse=True)
def built():
    emulator.build()


def test_every_test_that_takes_a_device_passes_on_the_emulated_kernels():
    options = ["-q", "-p", "no:cacheprovider", "--capture=sys"]  # so that a crash is heard
    result = emulator.python("-m", "pytest", *options, "-m", "cuda", "tests")
    assert result.returncode == 0


def plant(bug):
    script = (
        f"import ctypes; reverse = ctypes.CDLL({str(emulator.LIBRARY)!r}).planted_reverse\n"
        f"reverse.restype = ctypes.c_bool; assert reverse({os.fsencode(bug)}), 'wrong result'"
    )
    return emulator.python("-c", script, stderr=subprocess.PIPE, text=True)


def test_the_kernel_without_a_planted_bug_passes():
    assert plant("none").returncode == 0


@pytest.mark.parametrize(
    ("bug", "report"),
    [
        ("missing barrier", "wrong result"),
        ("global index", "heap-buffer-overflow"),
        ("shared index", "heap-buffer-overflow"),
        ("misaligned vector", "misaligned address"),
        ("misaligned ldmatrix", "ldmatrix reads a misaligned row"),
        ("bank conflict", "ldmatrix has a bank conflict"),
        ("divergent barrier", "warps of a block diverge"),
        ("divergent shuffle", "lanes of a warp diverge"),
    ],
)
def test_a_planted_bug_is_caught(bug, report):
    result = plant(bug)
    assert result.returncode != 0 and report in result.stderr
