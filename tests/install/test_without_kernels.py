"""Installs monofast with MONOFAST_BUILD_NATIVE=0, and runs much of the suite on that copy."""

import json
import sysconfig

import pytest

from tests.install import project

BINARY = f"_cpu{sysconfig.get_config_var('EXT_SUFFIX')}"
SUITE = [
    *("tests/ops", "tests/layers", "tests/network", "tests/test_functional.py"),
    *(f"tests/training/test_{name}.py" for name in ("constraint", "optimizer")),
    *(f"tests/integration/test_{name}.py" for name in ("autograd", "loops", "moved")),
    *(f"tests/integration/test_{name}.py" for name in ("precision", "saving", "state")),
    "tests/auditing/test_run.py",
]
SLOW = "compile or onnx or twelve_layers or first_use or new_process or lightning or million"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The installed package, built in a folder where earlier builds have left files behind."""
    folder = tmp_path_factory.mktemp("without_kernels")
    source = project.sources(folder / "source")
    for package in (source / "monofast", source / "build" / "lib" / "monofast"):
        package.mkdir(parents=True, exist_ok=True)
        (package / BINARY).write_text("stale")
    (source / "build" / "lib" / "monofast" / "since_deleted.py").touch()
    done = project.install(source, folder / "site", MONOFAST_BUILD_NATIVE="0")
    assert done.returncode == 0, done.stdout
    return folder / "site"


def test_the_package_is_pure_and_holds_nothing_stale(site):
    assert [*site.rglob("_cpu*"), *site.rglob("since_deleted.py")] == []
    (wheel,) = site.glob("monofast-*.dist-info/WHEEL")
    assert "Tag: py3-none-any" in wheel.read_text()
    assert [path.name for path in site.iterdir() if path != wheel.parent] == ["monofast"]


USE = """
import json, warnings, torch
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import monofast as mf
    x, signs = torch.randn(64, 3), [1, 0, -1]
    mlp = mf.FusedMLP(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    for model in mlp, mf.SwitchMLP(signs, (8,)):
        constraint = mf.MonotoneConstraint(model, signs)
        optimizer = mf.PrimalDual(torch.optim.SGD(model.parameters(), 0.1), constraint)
        term = torch.compile(constraint, backend="aot_eager", fullgraph=True)
        for call in constraint, term if model is mlp else constraint:
            optimizer.zero_grad()
            (model(x).square().mean() + call(x)).backward()
            optimizer.step()
        assert constraint.counter[1] == 2
        mf.audit(model, signs, x)
ours = [str(w.message) for w in caught if "monofast" in (w.filename + str(w.message)).lower()]
print(json.dumps([mf.__file__, str(mf.which_path(mlp, x)), ours]))
"""


def test_it_warns_once_and_says_what_runs(site):
    done = project.python("-c", USE, cwd=site)
    assert done.returncode == 0, done.stdout
    file, path, (warning,) = json.loads(done.stdout.splitlines()[-1])
    assert file == str(site / "monofast" / "__init__.py")
    assert "pytorch" in path and "without its native kernels" in path
    assert "no native kernels, because MONOFAST_BUILD_NATIVE was 0" in warning


def test_the_suite_passes(site, tmp_path):
    # Pytest puts the tests' parent first on the path, so the checkout's would hide this package.
    project.copy(["tests", "bench", "pyproject.toml"], tmp_path)
    (tmp_path / "monofast").symlink_to(site / "monofast")
    arguments = ["-q", "-p", "no:cacheprovider", "--tb=short", "-k", f"not ({SLOW})", *SUITE]
    done = project.python("-m", "pytest", *arguments, cwd=tmp_path, OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stdout
    assert "monofast has no native kernels" in done.stdout
