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


@pytest.mark.parametrize(
    ("multiprocessors", "kilobytes"), [(132, 228), (3, 164), (3, 100)], ids=str
)
def test_plans_follow_the_cards_limits(monkeypatch, arithmetic, multiprocessors, kilobytes):
    monkeypatch.setattr(variable("multiprocessors"), "value", multiprocessors)
    monkeypatch.setattr(variable("shared_kilobytes"), "value", kilobytes)
    monkeypatch.setitem(mf.ops.backend.ENGINES, "cpu", emulator.EmulatedEngine())
    exact.Network([16, 128, 100, 1], 600, [1, 3]).check(arithmetic, "cpu")
    exact.Layer(600, 128, 100, "output").check(arithmetic, "cpu")


def check_network():
    exact.Network([7, 40, 33, 2], 200, [0, 6]).check(torch.float32, "cpu")


def check_switch():
    for switch in ("input", "output"):
        exact.Layer(1500, 40, 33, switch).check(torch.float32, "cpu")


# Dropping one of the other barriers can corrupt an index, which ends the process.
CHECKS = {"arithmetic.h": check_network, "sweep.h": check_network, "switch.cu": check_switch}
BARRIERS = [
    (name, number)
    for name in CHECKS
    for number, line in enumerate((emulator.KERNELS / name).read_text().splitlines(), 1)
    if re.search(r"__sync(threads|warp)\(\)", line)
]


@pytest.mark.parametrize(("name", "line"), BARRIERS)
def test_removing_a_barrier_from_the_real_kernels_gives_a_wrong_result(name, line):
    emulator.controls().shim_drop_barrier(bytes(emulator.KERNELS / name), line)
    try:
        with pytest.raises(AssertionError):
            CHECKS[name]()
    finally:
        emulator.controls().shim_drop_barrier(b"", 0)
