"""The CUDA compiler: where it is, and which cards it builds for."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

_DEFAULT_ARCHITECTURES = "8.0 9.0+PTX"
_OLDEST_MAJOR = 8

# The names in torch/utils/cpp_extension.py. Torch itself is absent under build isolation.
NAMED_ARCHITECTURES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


@functools.cache
def compiler() -> list[str] | None:
    """Returns nvcc and its architecture flags, or None if the CUDA kernels are left out."""
    nvcc = None if os.environ.get("MONOFAST_BUILD_CUDA") == "0" else _find_nvcc()
    if nvcc is None:
        return None
    release = re.search(r"release (\d+)", _output_of(nvcc, "--version"))
    if release is None or int(release[1]) < 12:
        reason = f"{nvcc} is not the compiler of CUDA 12 or newer"
    else:
        listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
        listed = installed_architectures(nvcc) if listed == "native" else listed
        if flags := gencode_flags(listed or _DEFAULT_ARCHITECTURES):
            return [nvcc, *flags]
        reason = f"they need compute capability {_OLDEST_MAJOR}.0, and {listed!r} is older"
    print(f"monofast: leaving out the CUDA kernels, because {reason}", file=sys.stderr)
    return None


def gencode_flags(listed: str) -> list[str]:
    """Translates a TORCH_CUDA_ARCH_LIST, leaving out cards older than the kernels support."""
    flags = []
    for entry in re.findall(r"[^;,\s]+", listed):
        name, suffix, rest = entry.partition("+PTX")
        for number in (NAMED_ARCHITECTURES.get(name, name) + suffix + rest).split():
            match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)*", number)
            if not match:
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST has the unknown entry {entry!r}. Use numbers such as "
                    f"8.6 or 9.0+PTX, the word native alone, or {', '.join(NAMED_ARCHITECTURES)}."
                )
            major, minor, ptx = match.groups()
            if int(major) >= _OLDEST_MAJOR:
                for kind in ["sm", "compute"] if ptx else ["sm"]:
                    flags.append(f"-gencode=arch=compute_{major}{minor},code={kind}_{major}{minor}")
    return [*dict.fromkeys(flags)]


def installed_architectures(nvcc: str) -> str:
    """Lists this machine's cards, if any. A card that `nvcc` does not know gets older PTX."""
    cards = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    known = [int(n) for n in re.findall(r"compute_(\d+)", _output_of(nvcc, "--list-gpu-arch"))]
    found = [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", cards, re.M)]
    numbers = sorted({max((n for n in known if n <= card), default=card) for card in found})
    return " ".join(f"{n // 10}.{n % 10}" for n in numbers) + "+PTX" if numbers else ""


def _find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def _output_of(*command: str) -> str:
    """Returns what a program prints, or nothing if it is missing or fails."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return ""
