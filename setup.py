"""Builds the native modules with ninja; docs/architecture.md describes the build."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import ninja
import pybind11
from ninja import ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"
CXX = shlex.split(os.environ.get("CXX", "c++"))
COMMON = ["-std=c++17", "-O3", f"-I{CSRC}"]
HOST = ["-fPIC", "-fvisibility=hidden", "-Wall"]
# The binding gains nothing from -O3 but compile time.
PYTHON = ["-O2", "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
MACOS = sys.platform == "darwin"
# On Linux this shares torch's thread pool. On macOS it would load a second runtime, which crashes.
OPENMP = [] if MACOS else ["-fopenmp"]
SHARED = ["-shared", *(["-undefined", "dynamic_lookup"] if MACOS else [])]

# Narrowest first. The linker keeps the first copy of an inline function, so in this order no
# caller can receive one that was compiled for a wider instruction set than its own.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *(f"-mavx512{part}" for part in ("f", "vl", "dq", "bw")),
    ]


def find_nvcc() -> str | None:
    if os.environ.get("MONOFAST_BUILD_CUDA") == "0":
        return None
    if home := os.environ.get("CUDA_HOME"):
        nvcc = shutil.which("nvcc", path=Path(home, "bin"))
    else:
        nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if nvcc is None:
        return None
    release = re.search(r"release (\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    if release and int(release[1]) < 12:
        print(f"monofast: leaving out the CUDA kernels, since {nvcc} is older than CUDA 12")
        return None
    return nvcc


def gencode_flags() -> list[str]:
    """Translates TORCH_CUDA_ARCH_LIST, leaving out cards older than the kernels support."""
    flags = []
    for entry in re.findall(r"[^;,\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST") or "8.0 9.0+PTX"):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST: expected entries like 9.0+PTX, got {entry!r}")
        major, minor, ptx = match.groups()
        if int(major) >= 8:
            kinds = ["sm", "compute"] if ptx else ["sm"]
            flags += [
                f"-gencode=arch=compute_{major}{minor},code={k}_{major}{minor}" for k in kinds
            ]
    return flags


def env_flags(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))


class NinjaFile:
    """Collects build steps; objects are linked in the order in which they were added."""

    def __init__(self) -> None:
        self.lines = [
            "rule compile\n  command = $run -MD -MF $out.d -c $in -o $out\n"
            "  depfile = $out.d\n  deps = gcc\n  description = $out",
            "rule link\n  command = $run $in -o $out\n  description = $out",
        ]
        self.objects: list[str] = []

    def compile(self, source: Path, variant: str, command: list[str]) -> None:
        self.objects.append(f"{variant}/{source.stem}.o")
        self._step("compile", self.objects[-1], [source], command)

    def link(self, target: Path, command: list[str]) -> None:
        self._step("link", target, self.objects, command)
        self.objects = []

    def _step(
        self, rule: str, target: str | Path, inputs: Iterable[str | Path], command: list[str]
    ) -> None:
        paths = " ".join(ninja_syntax.escape_path(str(path)) for path in inputs)
        self.lines.append(f"build {ninja_syntax.escape_path(str(target))}: {rule} {paths}")
        self.lines.append(f"  run = {ninja_syntax.escape(shlex.join(command))}")


def add_cpu_module(build: NinjaFile, target: Path) -> None:
    compiler, user_flags = [*CXX, *COMMON, *HOST, *OPENMP], env_flags("CXXFLAGS")
    module = CSRC / "cpu" / "module.cpp"
    build.compile(module, "cpu", [*compiler, *PYTHON, *user_flags])
    for name, flags in INSTRUCTION_SETS.items():
        for source in sorted(set(CSRC.glob("cpu/*.cpp")) - {module}):
            own = [*flags, "-ffp-contract=fast", f"-DMONOFAST_ISA={name}"]
            build.compile(source, name, [*compiler, *own, *user_flags])
    build.link(target, [*CXX, *SHARED, *OPENMP, *env_flags("LDFLAGS")])


def add_cuda_module(build: NinjaFile, target: Path) -> None:
    assert NVCC is not None
    nvcc = [NVCC, *gencode_flags(), f"-Xcompiler={','.join(HOST)}"]
    build.compile(CSRC / "cuda" / "module.cpp", "cuda", [*CXX, *COMMON, *HOST, *PYTHON])
    for source in sorted(CSRC.glob("cuda/*.cu")):
        build.compile(source, "cuda", [*nvcc, *COMMON, *env_flags("NVCCFLAGS")])
    # Static cudart lets the module import on a machine with no toolkit and no driver.
    build.link(target, [*nvcc, "-shared", "-cudart=static"])


NVCC = find_nvcc()
MODULES = {"monofast._cpu": add_cpu_module}
if NVCC and gencode_flags():
    MODULES["monofast._cuda"] = add_cuda_module


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        build = NinjaFile()
        for name, add_module in MODULES.items():
            add_module(build, Path(self.get_ext_fullpath(name)).resolve())
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(build.lines) + "\n")
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
        if subprocess.run([program, "-C", folder, *jobs], check=False).returncode:
            advice = "; MONOFAST_BUILD_CUDA=0 leaves out the CUDA kernels" if NVCC else ""
            raise CompileError(f"the compiler's messages are above{advice}")


setup(
    ext_modules=[Extension(name, sources=[]) for name in MODULES],
    cmdclass={"build_ext": BuildWithNinja},
)
