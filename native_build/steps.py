"""The steps that compile and link each native module, as a ninja file."""

import shlex
from collections.abc import Iterable
from pathlib import Path

import pybind11
from ninja import ninja_syntax

from native_build import CSRC, cuda, env_flags, host, source_hash
from native_build.host import COMMON, HOST, OPENMP, SHARED

# The binding gains nothing from -O3 but compile time.
_BINDING = ["-O2", "-isystem", pybind11.get_include(), *host.PYTHON_HEADERS]
# The hash has a file to itself, so that editing a kernel does not recompile the binding.
HASH_SOURCE = CSRC / "binding" / "source_hash.cpp"


def hash_flag() -> str:
    return f'-DMONOFAST_SOURCE_HASH="{source_hash(CSRC)}"'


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
    cxx, user_flags = host.compiler(), env_flags("CXXFLAGS")
    compiler, module = [*cxx, *COMMON, *HOST, *OPENMP], CSRC / "cpu" / "module.cpp"
    build.compile(module, "cpu", [*compiler, *_BINDING, *user_flags])
    build.compile(HASH_SOURCE, "cpu", [*compiler, hash_flag(), *user_flags])
    for name, flags in host.INSTRUCTION_SETS.items():
        for source in sorted(set(CSRC.glob("cpu/*.cpp")) - {module}):
            own = [*flags, "-ffp-contract=fast", f"-DMONOFAST_ISA={name}"]
            build.compile(source, name, [*compiler, *own, *user_flags])
    build.link(target, [*cxx, *SHARED, *OPENMP, *env_flags("LDFLAGS")])


def add_cuda_module(build: NinjaFile, target: Path) -> None:
    compiler = [*host.compiler(), *COMMON, *HOST]
    nvcc = [*cuda.compiler(), f"-Xcompiler={','.join(HOST)}"]
    build.compile(CSRC / "cuda" / "module.cpp", "cuda", [*compiler, *_BINDING])
    build.compile(HASH_SOURCE, "cuda", [*compiler, hash_flag()])
    for source in sorted(CSRC.glob("cuda/*.cu")):
        build.compile(source, "cuda", [*nvcc, *COMMON, *env_flags("NVCCFLAGS")])
    # Static cudart lets the module import on a machine with no toolkit and no driver.
    build.link(target, [*nvcc, "-shared", "-cudart=static"])


ADD_MODULE = {"monofast._cpu": add_cpu_module, "monofast._cuda": add_cuda_module}
