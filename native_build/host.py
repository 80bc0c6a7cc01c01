"""The C++ compiler: its flags, and whether it can build the kernels at all."""

import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from native_build import CSRC, env_flags

COMMON = ["-std=c++17", "-O3", f"-I{CSRC}"]
HOST = ["-fPIC", "-fvisibility=hidden", "-Wall"]
PYTHON_HEADERS = ["-isystem", sysconfig.get_path("include")]
_MACOS = sys.platform == "darwin"
# On Linux this shares torch's thread pool. On macOS it would load a second runtime, which crashes.
OPENMP = [] if _MACOS else ["-fopenmp"]
SHARED = ["-shared", *(["-undefined", "dynamic_lookup"] if _MACOS else [])]

# Narrowest first. The linker keeps the first copy of an inline function, so in this order no
# caller can receive one that was compiled for a wider instruction set than its own.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *(f"-mavx512{part}" for part in ("f", "vl", "dq", "bw")),
    ]


def compiler() -> list[str]:
    default = next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")
    return env_flags("CXX") or [default]


def why_unsupported() -> str | None:
    """Says why the kernels cannot be built here, or returns None if they can.

    The test program includes nothing from csrc/. An error in the kernels therefore fails the
    build, and is never taken for an unsupported compiler.
    """
    if sys.platform in ("win32", "cygwin"):
        return "the kernels cannot be built on Windows"
    cxx = compiler()
    if shutil.which(cxx[0]) is None:
        return f"the C++ compiler {cxx[0]!r} was not found"
    widest = [*INSTRUCTION_SETS.values()][-1]
    flags = [*COMMON, *HOST, *OPENMP, *PYTHON_HEADERS, *widest, *SHARED, *env_flags("CXXFLAGS")]
    source = Path(__file__).with_name("requirements.cpp")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "requirements.so")
        command = [*cxx, *flags, str(source), "-o", str(library), *env_flags("LDFLAGS")]
        try:
            run = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        except OSError as error:
            return f"the C++ compiler {cxx[0]!r} could not be run ({error.strerror})"
        if run.returncode == 0 and library.exists():  # MSVC ignores flags that it does not know
            return None
    complaint = _first_error((run.stderr + run.stdout).decode(errors="replace"))
    return f"{shlex.join(cxx)!r} could not build a small test program ({complaint})"


def _first_error(output: str) -> str:
    lines = output.strip().splitlines() or ["it gave no message"]
    line = next((line for line in lines if "error" in line or "cannot find" in line), lines[0])
    return line.rpartition("error: ")[2].strip()
