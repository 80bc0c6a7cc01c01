"""A copy of the project to build from, and the pip commands that the tests run on it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILT_FROM = ["monofast", "csrc", "native_build", "setup.py", "pyproject.toml", "MANIFEST.in"]
_VARIABLES = ("MONOFAST_BUILD_NATIVE", "CXXFLAGS", "LDFLAGS")


def copy(names, folder):
    folder.mkdir(exist_ok=True)
    for name in names:
        if (ROOT / name).is_dir():
            built = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(ROOT / name, folder / name, ignore=built)
        else:
            shutil.copy(ROOT / name, folder / name)
    return folder


def sources(folder):
    return copy([*BUILT_FROM, "README.md", "CHANGELOG.md"], folder)


def python(*arguments, cwd, **variables):
    """Runs Python without the caller's build variables. Both streams go to `stdout`."""
    inherited = {name: value for name, value in os.environ.items() if name not in _VARIABLES}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=inherited | {"MONOFAST_BUILD_CUDA": "0"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def install(source, target, **variables):
    """Installs with this environment's build tools, so that the tests need no network."""
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", "--no-compile"]
    command = ["-m", "pip", "install", *options, "--target", target, source]
    return python(*command, cwd=target.parent, **variables)
