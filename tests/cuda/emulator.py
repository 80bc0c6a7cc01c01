"""Builds the CUDA module's source for the host, on the shim, and runs Python with it."""

import ctypes
import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

from monofast import _native
from monofast.ops import backend
from monofast.ops.backend.cuda import CudaEngine

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "csrc" / "cuda"
SHIM = Path(__file__).resolve().parent / "shim"
FOLDER = ROOT / "build" / f"emulated-{sys.implementation.cache_tag}"
LIBRARY = FOLDER / "_cuda.so"
ACTIVE = os.environ.get("MONOFAST_EMULATE_CUDA") == "1"
STREAM = 0x5EED  # a made-up handle, which every launch must pass on

COMPILER = "g++"  # the scheduler's __builtin_setjmp is missing from Clang on some processors
COMMON = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", f"-I{SHIM}", f"-I{ROOT / 'csrc'}"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build():
    import ninja.ninja_syntax
    import pybind11

    from native_build import steps

    python = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    kernels = ["-x", "c++", "-O1", "-g1", *SANITIZERS]
    sources = {KERNELS / "module.cpp": [*python, "-fvisibility=hidden"]}
    sources[steps.HASH_SOURCE] = [steps.hash_flag()]
    sources |= dict.fromkeys([*KERNELS.glob("*.cu"), SHIM / "planted.cu"], kernels)
    sources |= {path: ["-O3", "-fno-semantic-interposition"] for path in SHIM.glob("*.cpp")}
    lines = [
        f"rule compile\n  command = {COMPILER} $flags -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc\n  description = $out",
        f"rule link\n  command = {COMPILER} -shared {shlex.join(SANITIZERS)} $in -o $out",
        f"build {LIBRARY.name}: link {' '.join(sorted(f'{path.name}.o' for path in sources))}",
    ]
    for path, flags in sources.items():
        lines.append(f"build {path.name}.o: compile {ninja.ninja_syntax.escape_path(str(path))}")
        lines.append(f"  flags = {ninja.ninja_syntax.escape(shlex.join([*COMMON, *flags]))}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "build.ninja").write_text("\n".join(lines) + "\n")
    program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
    jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
    subprocess.run([program, "-C", FOLDER, "-j", jobs], check=True)


def python(*arguments, **options):
    """Runs Python with AddressSanitizer as its allocator.

    Every tensor then has guard zones around it, and starts out filled with NaNs.
    """
    libraries = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    asan = (
        "detect_leaks=0:malloc_context_size=0:malloc_fill_byte=255:max_malloc_fill_size=100000000"
    )
    environment = {
        "LD_PRELOAD": ":".join(libraries),
        "ASAN_OPTIONS": asan,
        "MONOFAST_EMULATE_CUDA": "1",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=False, **options)


class EmulatedEngine(CudaEngine):
    """The CUDA engine on host tensors, in a process that `python` started."""

    @functools.cached_property
    def module(self):
        spec = importlib.util.spec_from_file_location("_cuda", LIBRARY)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return _native.checked(module)

    def stream(self, device):
        return STREAM


ENGINE, _HOST = EmulatedEngine(), backend.ENGINES.get("cpu")


def installed():
    """A scope in which host tensors go to the emulated kernels."""
    return mock.patch.dict(backend.ENGINES, cpu=ENGINE)


def uninstalled():
    """A scope in which host tensors go to the CPU's kernels again."""
    return mock.patch.dict(backend.ENGINES, cpu=_HOST)


def controls():
    """The shim's own variables and functions."""
    return ctypes.CDLL(str(LIBRARY))


if __name__ == "__main__":
    build()
    sys.exit(python(*sys.argv[1:]).returncode)
