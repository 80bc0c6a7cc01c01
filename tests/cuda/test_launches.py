"""What only the shim can see or change. test_emulated.py runs these in its process."""

import ctypes
import re
import warnings

import pytest
import torch

import monofast as mf
from tests import oracle
from tests.cuda import emulator, exact

pytestmark = [
    pytest.mark.skipif(not emulator.ACTIVE, reason="test_emulated.py runs this on the shim"),
    pytest.mark.usefixtures("device"),
]


def variable(name, kind=ctypes.c_int):
    return kind.in_dll(emulator.controls(), f"shim_{name}")


def penalty_step():
    model, x, twin, x64 = oracle.Case([5, 20, 12, 1], 40).build(torch.float32, "cpu")
    hinge = mf.monotone_hinge(model, x, [1, 0, -1, 0, 0], 1.0)
    hinge.sum().backward()
    oracle.assert_matches(hinge, oracle.hinge(twin, x64, [[1, 0, -1, 0, 0]], 1.0), torch.float32)


def test_a_step_is_six_launches_on_the_given_stream_and_restores_the_device():
    launches = variable("launches", ctypes.c_int64)
    before = launches.value
    penalty_step()
    assert launches.value - before == 6
    assert variable("last_stream", ctypes.c_size_t).value == emulator.STREAM
    assert variable("current_device").value == 0


def test_an_old_card_gets_the_right_answer_and_one_warning(monkeypatch):
    monkeypatch.setattr(variable("capability"), "value", 7)
    monkeypatch.setitem(mf.ops.backend.ENGINES, "cpu", emulator.EmulatedEngine())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        penalty_step()
        penalty_step()
    assert len(caught) == 1
    assert "this card has 7.0" in str(caught[0].message)


# The tile code's own. Dropping some of the others corrupts an index, which ends the process.
BARRIERS = [
    (path, number)
    for path in (emulator.KERNELS / "arithmetic.h", emulator.KERNELS / "sweep.h")
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"__sync(threads|warp)\(\)", line)
]


@pytest.mark.parametrize(("path", "line"), BARRIERS, ids=[f"{p.name}:{n}" for p, n in BARRIERS])
def test_removing_a_barrier_from_the_real_kernels_gives_a_wrong_result(path, line):
    problem = exact.Problem([7, 40, 33, 2], 200, [0, 6])
    emulator.controls().shim_drop_barrier(bytes(path), line)
    try:
        with pytest.raises(AssertionError):
            problem.check(torch.float32, "cpu")
    finally:
        emulator.controls().shim_drop_barrier(b"", 0)
