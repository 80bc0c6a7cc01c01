"""Tells which version of csrc/ this Python code belongs with.

In a checkout that is the csrc/ beside the package. An installed package has no csrc/, so the build
leaves a record in it. The build runs this file too, so it imports only the standard library.
"""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

_RECORD = "build.json"
_SUFFIXES = (".h", ".cpp", ".cu")


class Provenance(NamedTuple):
    source_hash: str | None
    """None for a copy of the package that has neither the record nor the sources."""
    why_no_kernels: str | None = None
    checkout: Path | None = None


def source_hash(csrc: Path) -> str:
    """Hashes the names and the text of the sources, whatever their location and line endings."""
    digest = hashlib.sha256()
    files = {
        path.relative_to(csrc).as_posix(): path
        for path in csrc.rglob("*")
        if path.suffix in _SUFFIXES and not path.name.startswith(".")  # an editor's lock file
    }
    for name in sorted(files):
        text = files[name].read_bytes().replace(b"\r\n", b"\n")
        digest.update(name.encode() + b"\0" + text + b"\0")
    return digest.hexdigest()[:16]


def write_record(package: Path, source_hash: str, why_no_kernels: str | None) -> None:
    record = {"source_hash": source_hash, "why_no_kernels": why_no_kernels}
    (package / _RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def provenance_of(package: Path) -> Provenance:
    # The record comes first, because other projects install a csrc/ of their own in site-packages.
    if (package / _RECORD).is_file():
        return Provenance(**json.loads((package / _RECORD).read_text(encoding="utf-8")))
    csrc = package.parent / "csrc"
    if (csrc / "binding" / "source_hash.cpp").is_file():
        return Provenance(source_hash(csrc), checkout=package.parent)
    return Provenance(None)
