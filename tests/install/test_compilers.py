"""Which toolchains give kernels, which give a pure-Python package, and which fail the build."""

import ast
import json
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from native_build import cuda, host
from tests.install import project

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="fakes tools with shell scripts")
needs_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture(autouse=True)
def no_user_flags(monkeypatch):
    for name in ("CXXFLAGS", "LDFLAGS", "TORCH_CUDA_ARCH_LIST", "MONOFAST_BUILD_CUDA"):
        monkeypatch.delenv(name, raising=False)


@needs_gcc
def test_gcc_is_supported(monkeypatch):
    monkeypatch.setenv("CXX", "g++")
    assert host.why_unsupported() is None


def test_windows_is_not_supported(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert "Windows" in host.why_unsupported()


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("echo 'cl : Command line warning D9002 : ignoring unknown option'", "D9002"),
        ("exit 1", "it gave no message"),
        pytest.param('exec g++ "$@" -std=c++11', "optional", marks=needs_gcc),
        pytest.param('exec g++ "$@" -lno_openmp', "-lno_openmp", marks=needs_gcc),
    ],
)
def test_a_compiler_that_lacks_something_is_not_supported(monkeypatch, tmp_path, body, complaint):
    monkeypatch.setenv("CXX", script(tmp_path / "cxx", body))
    assert complaint in host.why_unsupported()


@needs_gcc
def test_missing_python_headers_are_named(monkeypatch):
    monkeypatch.setenv("CXX", "g++")
    monkeypatch.setattr(host, "PYTHON_HEADERS", [])
    assert "Python.h" in host.why_unsupported()


def test_without_a_compiler_the_sdist_installs_and_records_why(tmp_path):
    source = project.sources(tmp_path / "source")
    make = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    assert project.python("-c", make, cwd=source, CXX="no-such-compiler").returncode == 0
    (sdist,) = source.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    needed = [*source.glob("csrc/*/*"), *source.glob("native_build/*.*")]
    assert packed >= {path.relative_to(source).as_posix() for path in needed}

    done = project.install(sdist, tmp_path / "site", CXX="no-such-compiler")
    assert done.returncode == 0, done.stdout
    record = json.loads((tmp_path / "site" / "monofast" / "build.json").read_text())
    assert record["why_no_kernels"] == "the C++ compiler 'no-such-compiler' was not found"


@pytest.mark.parametrize(
    ("value", "message"), [("1", "demands the native kernels"), ("no", "must be 0, 1 or unset")]
)
def test_the_kernels_can_be_demanded(tmp_path, value, message):
    variables = {"CXX": "no-such-compiler", "MONOFAST_BUILD_NATIVE": value}
    done = project.python("setup.py", "build", cwd=project.sources(tmp_path), **variables)
    assert done.returncode != 0 and message in done.stdout


@needs_gcc
def test_an_error_in_the_kernels_fails_the_build(tmp_path):
    source = project.sources(tmp_path / "source")
    for path in source.glob("csrc/*/*.cpp"):
        path.write_text("#error planted\n")
    done = project.install(source, tmp_path / "site", CXX="g++")
    assert done.returncode != 0
    assert "#error planted" in done.stdout and "MONOFAST_BUILD_NATIVE=0" in done.stdout


def codes(flags):
    return " ".join(flag.rpartition("=")[2] for flag in flags)


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("8.0 9.0a;10.0f,12.0+PTX", "sm_80 sm_90a sm_100f sm_120 compute_120"),
        ("Turing;Ampere 8.6", "sm_80 sm_86 compute_86"),
        ("Ampere+Tegra+PTX Hopper", "sm_87 compute_87 sm_90 compute_90"),
        ("Volta 7.5", ""),
    ],
)
def test_architectures_are_translated(listed, expected):
    assert codes(cuda.gencode_flags(listed)) == expected


@pytest.mark.parametrize("listed", ["sm_80", "ampere", "8", "8.0+PTX1", "8.0 native"])
def test_an_unknown_architecture_is_an_error(listed):
    with pytest.raises(ValueError, match="TORCH_CUDA_ARCH_LIST has the unknown entry"):
        cuda.gencode_flags(listed)


def test_every_name_that_this_torch_accepts_is_known():
    text = (Path(torch.__file__).parent / "utils" / "cpp_extension.py").read_text(encoding="utf-8")
    table = re.search(r"named_arches = collections.OrderedDict\((\[.*?\])\)", text, re.DOTALL)
    if table is None:
        pytest.skip("this torch keeps its names elsewhere")
    assert dict(ast.literal_eval(table[1])).keys() <= cuda.NAMED_ARCHITECTURES.keys()


@pytest.mark.parametrize(
    ("release", "cards", "expected"),
    [
        ("12.4", "9.0 8.6 8.6", "sm_86 sm_90 compute_90"),
        ("12.4", "12.0", "sm_90 compute_90"),  # newer than the compiler
        ("12.4", "", "sm_80 sm_90 compute_90"),
        ("12.4", "7.5", None),
        ("11.8", "9.0", None),
    ],
)
def test_native_means_this_machines_cards(monkeypatch, tmp_path, release, cards, expected):
    (tools := tmp_path / "bin").mkdir()
    script(tools / "nvcc", f"echo release {release} compute_75 compute_80 compute_86 compute_90")
    script(tools / "nvidia-smi", f"printf '%s\\n' {cards}")
    for name, value in {"CUDA_HOME": tmp_path, "PATH": tools}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "native")
    command = cuda.compiler.__wrapped__()
    assert (command and codes(command[1:])) == expected
