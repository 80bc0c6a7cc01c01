"""Loads the compiled CPU module, if this installation has one."""

import importlib
import warnings
from typing import Any

import torch  # noqa: F401 (first, so that the module shares torch's OpenMP runtime and threads)


def _load() -> Any:
    try:
        return importlib.import_module("monofast._cpu")
    except ModuleNotFoundError:
        warnings.warn(
            "monofast was installed without its native kernels, so it runs on PyTorch's ops. "
            "Results are the same, but slower. To get the kernels, reinstall it with GCC or Clang "
            "on Linux or macOS, and without MONOFAST_BUILD_NATIVE=0.",
            stacklevel=2,
        )
        return None


native = _load()
"""`monofast._cpu`, or None."""
