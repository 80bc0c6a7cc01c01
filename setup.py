"""Decides which native modules this machine can build; docs/install.md lists the variables."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup

sys.path.insert(0, str(Path(__file__).resolve().parent))  # pip leaves this folder off the path

from native_build import commands, cuda, host


def why_no_kernels() -> str | None:
    """Says why the package must be pure Python, or returns None if the kernels can be built."""
    wanted = os.environ.get("MONOFAST_BUILD_NATIVE", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"monofast: MONOFAST_BUILD_NATIVE must be 0, 1 or unset, got {wanted!r}")
    reason = "MONOFAST_BUILD_NATIVE was 0" if wanted == "0" else host.why_unsupported()
    if reason and wanted == "1":
        sys.exit(f"monofast: MONOFAST_BUILD_NATIVE=1 demands the native kernels, but {reason}")
    return reason


if reason := why_no_kernels():
    print(f"monofast: leaving out the native kernels, because {reason}", file=sys.stderr)
    modules = []
else:
    modules = ["monofast._cpu", *(["monofast._cuda"] if cuda.compiler() else [])]

setup(
    ext_modules=[Extension(name, sources=[]) for name in modules],
    cmdclass={"build_py": commands.BuildPackage, "build_ext": commands.BuildModules},
    options={"build_py": {"why_no_kernels": reason}},
)
