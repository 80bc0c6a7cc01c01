"""Builds the CPU module under AddressSanitizer and UBSan, and runs pytest on it.

python -m tests.integration.sanitized PYTEST_ARGUMENTS
"""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build" / f"sanitized-{sys.implementation.cache_tag}"


def build():
    from tests.cuda import emulator

    sanitizers = shlex.join(emulator.SANITIZERS)
    environment = os.environ | {
        "CXX": emulator.COMPILER,
        "CXXFLAGS": f"-O0 -g1 {sanitizers}",
        "LDFLAGS": sanitizers,
        "MONOFAST_BUILD_CUDA": "0",
        "MONOFAST_BUILD_NATIVE": "1",
    }
    command = [sys.executable, "setup.py", "-q", "build_ext", "-b", FOLDER, "-t", FOLDER]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


def pytest(*arguments, **options):
    from tests.cuda import emulator

    return emulator.python("-m", __spec__.name, "--inside", *arguments, **options)


def _run_inside(arguments):
    """Puts the sanitized module where `import monofast` will find it, and then runs pytest."""
    import pytest
    import torch  # noqa: F401 (first, so that the module shares its OpenMP runtime)

    del os.environ["MONOFAST_EMULATE_CUDA"]
    (library,) = (FOLDER / "monofast").glob("_cpu.*")
    spec = importlib.util.spec_from_file_location("monofast._cpu", library)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    from monofast._native import native

    assert native.__file__ == str(library)
    # Only Python's streams are captured, so that a sanitizer's last words are heard.
    return pytest.main(["-q", "-p", "no:cacheprovider", "--capture=sys", *arguments])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        sys.exit(_run_inside(sys.argv[2:]))
    build()
    sys.exit(pytest(*sys.argv[1:]).returncode)
