"""Loads the compiled modules, if this installation has them and they match its source."""

import importlib
import warnings
from pathlib import Path
from typing import Any

import torch  # noqa: F401 (first, so that the module shares torch's OpenMP runtime and threads)

from monofast._provenance import provenance_of

_EXPECTED = provenance_of(Path(__file__).resolve().parent)


class StaleBinaryError(ImportError):
    """A compiled module was built from another version of the source."""


def checked(module: Any) -> Any:
    """Returns a compiled module, unless it might read its arguments differently from this code."""
    found = getattr(module, "SOURCE_HASH", "unknown")
    if _EXPECTED.source_hash in (None, found):
        return module
    if _EXPECTED.checkout is None:
        advice = "Delete it, and install monofast again with `pip install --force-reinstall`"
    else:
        advice = f"Rebuild it with `pip install -e .` in {_EXPECTED.checkout}, or delete it"
    raise StaleBinaryError(
        f"{module.__file__} was built from another version of monofast's source (its hash is "
        f"{found}, and this version's is {_EXPECTED.source_hash}). {advice}.",
        name=module.__name__,
        path=module.__file__,
    )


def load(name: str) -> Any:
    """Imports and checks the compiled module `monofast.<name>`."""
    return checked(importlib.import_module(f"monofast.{name}"))


def _load_cpu() -> Any:
    # A pure-Python installation does not look for a binary: any it found would be another's.
    reason = _EXPECTED.why_no_kernels
    if reason is None:
        try:
            return load("_cpu")
        except ModuleNotFoundError:
            reason = "none were built for this version of Python"
    warnings.warn(
        f"monofast has no native kernels, because {reason}. It runs on PyTorch's ops, which give "
        "the same results more slowly. To get the kernels, reinstall it on Linux or macOS with "
        "GCC or Clang, and with MONOFAST_BUILD_NATIVE=1 in the environment.",
        stacklevel=2,
    )
    return None


native = _load_cpu()
"""`monofast._cpu`, or None."""
