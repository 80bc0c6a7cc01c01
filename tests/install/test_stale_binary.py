"""A compiled module from another version of the source is refused."""

import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from monofast import _native
from monofast._provenance import provenance_of, source_hash, write_record
from monofast.ops.backend.cuda import CudaEngine
from tests.install import project

HASH = source_hash(project.ROOT / "csrc")


@pytest.fixture
def csrc(tmp_path):
    return project.copy(["csrc"], tmp_path) / "csrc"


def test_the_hash_ignores_the_location_line_endings_and_an_editors_files(csrc):
    for path in csrc.glob("*/*.h"):
        path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    for name in (".#simd.h", "simd.h~", "simd.h.orig"):
        (csrc / "cpu" / name).write_text("stray")
    assert source_hash(csrc) == HASH


def test_the_hash_follows_the_text_and_the_name_of_each_kind_of_file(csrc):
    hashes = [HASH]
    for suffix in ("h", "cpp", "cu"):
        path = next(csrc.glob(f"*/*.{suffix}"))
        path.write_bytes(path.read_bytes() + b" ")
        hashes.append(source_hash(csrc))
        path.rename(path.with_stem("renamed"))
        hashes.append(source_hash(csrc))
    assert len(set(hashes)) == len(hashes)


def test_the_record_comes_before_a_csrc_beside_the_package(csrc):
    (package := csrc.parent / "monofast").mkdir()
    assert provenance_of(package).source_hash == HASH
    write_record(package, "recorded", None)
    assert provenance_of(package).source_hash == "recorded"


def test_another_projects_csrc_is_ignored(tmp_path):
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc" / "theirs.cpp").touch()
    assert provenance_of(tmp_path / "monofast").source_hash is None


def imported(folder, **variables):
    return project.python("-c", "import monofast", cwd=folder, **variables)


@pytest.mark.kernels
def test_a_checkout_refuses_the_installed_binary_once_its_source_changes(tmp_path):
    checkout = project.copy(["monofast", "csrc"], tmp_path / "checkout")
    site = project.copy(["monofast"], tmp_path / "site")
    binary = shutil.copy(_native.native.__file__, site / "monofast")
    done = imported(checkout, PYTHONPATH=str(site))
    assert (done.returncode, done.stdout) == (0, "")
    (checkout / "csrc" / "jobs" / "new.h").touch()
    error = imported(checkout, PYTHONPATH=str(site)).stdout
    assert f"StaleBinaryError: {binary} was built from another version" in error
    assert f"`pip install -e .` in {checkout}" in error


@pytest.mark.kernels
def test_an_installed_package_refuses_a_binary_that_differs_from_its_record(tmp_path):
    package = project.copy(["monofast"], tmp_path) / "monofast"
    shutil.copy(_native.native.__file__, package)
    write_record(package, HASH, None)
    done = imported(tmp_path)
    assert (done.returncode, done.stdout) == (0, "")
    write_record(package, "another", None)
    error = imported(tmp_path).stdout
    assert "StaleBinaryError" in error and "pip install --force-reinstall" in error


@pytest.mark.parametrize("attributes", [{}, {"SOURCE_HASH": "another"}])
def test_a_stale_cuda_module_is_an_error_and_not_a_fallback(monkeypatch, attributes):
    module = SimpleNamespace(__name__="monofast._cuda", __file__="_cuda.so", **attributes)
    monkeypatch.setitem(sys.modules, "monofast._cuda", module)
    with pytest.raises(_native.StaleBinaryError, match=r"_cuda\.so was built from another version"):
        CudaEngine().supports("switch_stage", torch.ones(1), (), 0)
