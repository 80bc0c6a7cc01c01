"""What nvcc made of the kernels, read from the built module. None of this needs a GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.cuda import emulator

SITE = Path(sysconfig.get_path("platlib"))
TOOLS = os.pathsep.join([os.environ["PATH"], *map(str, SITE.glob("nvidia/*/bin"))])
TILE_KERNELS = [
    f"{job}_{way}" for job in ("jacobian", "mlp", "switch") for way in ("forward", "backward")
]
# The SASS instruction of each arithmetic, named as in the kernels' mangled names.
PRODUCTS = {
    "7Float32": None,
    "4Tf32": "HMMA.1688.F32.TF32",
    "8BFloat16": "HMMA.16816.F32.BF16",
    "7Float16": "HMMA.16816.F32",
}
default_build = pytest.mark.skipif("TORCH_CUDA_ARCH_LIST" in os.environ, reason="other cards")


def tool(name):
    return shutil.which(name, path=TOOLS) or pytest.skip(f"needs {name}")


def cuobjdump(*options):
    spec = importlib.util.find_spec("monofast._cuda") or pytest.skip("built without CUDA")
    command = [tool("cuobjdump"), *options, spec.origin]
    return subprocess.check_output(command, text=True, env=os.environ | {"PATH": TOOLS})


@default_build
def test_built_for_ampere_hopper_and_later():
    assert set(re.findall(r"sm_\d+", cuobjdump("--list-elf"))) == {"sm_80", "sm_90"}
    assert set(re.findall(r"sm_\d+", cuobjdump("--list-ptx"))) == {"sm_90"}


@default_build
def test_no_kernel_spills_or_declares_shared_memory():
    pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)"
    usage = re.findall(pattern, cuobjdump("--dump-resource-usage"))
    assert len(usage) >= len(TILE_KERNELS) * len(PRODUCTS)
    for name, registers, stack, shared, local in usage:
        # The plans count on 128 registers, and on no shared memory but the driver's kilobyte.
        assert (int(stack), int(local)) == (0, 0), name
        assert int(registers) <= 128 and int(shared) <= 1024, name


def test_tensor_cores_do_the_products_except_in_true_float32():
    tool("nvdisasm")
    newest = max(re.findall(r"sm_\d+", cuobjdump("--list-elf")))
    _, *functions = cuobjdump("--dump-sass", "--gpu-architecture", newest).split("Function : ")
    found = {code.split()[0]: set(re.findall(r"HMMA\S+", code)) for code in functions}
    for kernel in TILE_KERNELS:
        for arithmetic, instruction in PRODUCTS.items():
            names = [name for name in found if f"{kernel}_kernel" in name and arithmetic in name]
            assert names, (kernel, arithmetic)
            assert all(found[name] == {instruction} - {None} for name in names)


def test_the_module_imports_without_a_driver_and_says_why_it_cannot_run():
    module = pytest.importorskip("monofast._cuda")
    assert module.unusable(1000).startswith("CUDA could not query the device: ")


def test_the_shim_has_a_twin_of_every_instruction_and_no_other_file_has_ptx():
    def names(path):
        return set(re.findall(r"(?:inline_*|_MMA\()\s*(?:\S+ )?(\w+)[(,]", path.read_text()))

    real = emulator.KERNELS / "ptx.h"
    assert names(real) - {"name", "shape"} == names(emulator.SHIM / "cuda" / "ptx.h")
    assert [p for p in emulator.KERNELS.iterdir() if re.search(r"\basm\b", p.read_text())] == [real]


def test_emulated_fragment_layouts_are_those_of_cute(tmp_path):
    cutlass = importlib.util.find_spec("cutlass_library") or pytest.skip("needs nvidia-cutlass")
    headers = Path(cutlass.origin).parent / "source" / "include"
    source, program = emulator.SHIM / "layouts_check.cu", tmp_path / "check"
    subprocess.run(
        [tool("nvcc"), "-std=c++17", "-w", "-I", headers, source, "-o", program], check=True
    )
    # Per lane: A, B and C of two 16-bit products and one TF32, and 8 elements of two loads.
    cells = 32 * (2 * (8 + 4 + 4) + (4 + 2 + 4) + 2 * 8)
    assert subprocess.check_output(program, text=True) == f"{cells} compared, 0 different\n"
