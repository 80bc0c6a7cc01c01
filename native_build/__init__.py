"""Builds the native modules for setup.py. It is not installed, and it never imports torch."""

import os
import runpy
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CSRC = ROOT / "csrc"

# By its path, because importing anything from the package would import torch.
_provenance = runpy.run_path(str(ROOT / "monofast" / "_provenance.py"))
source_hash, write_record = _provenance["source_hash"], _provenance["write_record"]


def env_flags(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))
