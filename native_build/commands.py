"""The two setuptools commands: one lays out the Python package, and one runs ninja."""

import os
import shutil
import subprocess
from pathlib import Path

from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

from native_build import CSRC, ROOT, cuda, source_hash, write_record


class BuildPackage(build_py):
    """Copies the package, with a record of this build and with nothing from an earlier one."""

    why_no_kernels: str | None = None  # setup.py sets it

    def run(self) -> None:
        checkout, package = ROOT / "monofast", Path(self.build_lib, "monofast").resolve()
        if self.editable_mode or package == checkout:
            if self.why_no_kernels:
                for binary in checkout.glob("*.so"):
                    binary.unlink()
            super().run()
            return
        # A wheel takes all that lies here, including old binaries and modules since deleted.
        if package.exists():
            shutil.rmtree(package)
        super().run()
        write_record(package, source_hash(CSRC), self.why_no_kernels)


class BuildModules(build_ext):
    def build_extensions(self) -> None:
        import ninja  # here, because a pure-Python build needs neither ninja nor pybind11

        from native_build.steps import ADD_MODULE, NinjaFile

        build = NinjaFile()
        for module in self.extensions:
            ADD_MODULE[module.name](build, Path(self.get_ext_fullpath(module.name)).resolve())
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(build.lines) + "\n", encoding="utf-8")
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
        if subprocess.run([program, "-C", folder, *jobs], check=False).returncode:
            advice = "MONOFAST_BUILD_NATIVE=0 installs monofast without its kernels"
            if cuda.compiler():
                advice += ", and MONOFAST_BUILD_CUDA=0 without those for CUDA"
            raise CompileError(f"the compiler's messages are above. {advice}.")
