"""The constraint's small kernels against the CPU's, which tests/training holds to the formulas."""

import pytest
import torch

import monofast as mf
from tests import oracle
from tests.cuda import emulator
from tests.cuda.training import Trainer, assert_same_training
from tests.spy import Spy


def probe(x):
    """The probes that are drawn from `x`, the term, and the box after a step."""
    spy = Spy(x.shape[1]).to(x.device, x.dtype)
    monotone = dict.fromkeys(range(0, x.shape[1], 2), 1)
    constraint = mf.MonotoneConstraint(spy, monotone, in_features=x.shape[1], n_probes=37)
    term = constraint(x)
    term.backward()
    constraint.step()
    return spy.seen, term.cpu(), constraint.box.cpu()


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (700, 1), (130, 13), (9000, 7), (70, 1100)], ids=str)
def test_the_probes_are_the_cpus_and_the_box_is_the_extent(device, dtype, shape):
    x = torch.randn(shape).to(dtype)
    probes, _, box = probe(x.to(device))
    with emulator.uninstalled():
        expected, *_ = probe(x)
    assert torch.equal(box, torch.stack(x.aminmax(dim=0)).to(box.dtype))
    torch.testing.assert_close(probes, expected)  # a fused multiply-add may change the last bit


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_in_any_slice_of_a_large_batch_shows(device, bad):
    for row in (1, 4321, 8998):
        x = torch.randn(9000, 7)
        x[row, 5] = bad
        _, term, box = probe(x.to(device))
        assert term.isnan() and box.isinf().all()


@pytest.mark.parametrize(
    "inputs", [5, 50], ids=["few multipliers", "more multipliers than threads"]
)
def test_training_follows_the_cpus(device, inputs):
    actual = Trainer(device, inputs).state_after(4)
    with emulator.uninstalled():
        expected = Trainer("cpu", inputs).state_after(4)
    assert_same_training(actual, expected)


def test_a_step_never_reads_a_value_or_copies_to_the_host(device):
    trainer = Trainer(device)
    trainer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.constraint(trainer.x).backward()
        trainer.optimizer.step()
    names = {event.name for event in profile.events()}
    assert "aten::new_empty" in names
    assert not names & {"aten::_local_scalar_dense", "aten::nonzero", "aten::_to_copy"}
    assert trainer.state()["counter"][1] == 2
