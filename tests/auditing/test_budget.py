"""Many constraints share one budget, and the search keeps its power."""

import pytest
import torch

from monofast.auditing import audit
from tests.auditing.checks import Function, assert_genuine, mlp, rows


def test_evaluations_per_constraint_fall_as_constraints_are_added():
    def per_constraint(features):
        sizes = []
        audit(lambda x: sizes.append(len(x)) or x.sum(1), [1] * features, rows(50, features))
        return sum(sizes) / features

    few, some, many = map(per_constraint, (2, 32, 128))
    assert many < some / 3 and many < few / 7


FAULTS = {
    "narrow dip": lambda x: -4 * (x[:, 7] - 0.447).clamp(0, 1e-5),
    "notch": lambda x: -3 * (5e-5 - (x[:, 7] - 0.6180).abs()).relu(),
    "shallow dip": lambda x: -1.0002 * (x[:, 7] - 0.4).clamp(0, 0.1),
    "pocket": lambda x: x[:, 7:13].sub(0.7).square().sum(1).div(-0.04).exp().mul(-0.3),
    "far corner": lambda x: -x[:, 7] * (0.1 + x[:, -20:].mean(1)),
    "jump": lambda x: -1e-4 * (x[:, 7] > 0.55),
}


@pytest.mark.parametrize(
    ("fault", "dtype"), [*((fault, torch.float64) for fault in FAULTS), ("jump", torch.float32)]
)
def test_a_fault_in_one_of_many_constrained_features_is_found(fault, dtype):
    model = Function(lambda x: x[:, :60].sum(1) + FAULTS[fault](x))
    x = rows(200, 80, dtype=dtype)[2:]
    report = audit(model, dict.fromkeys(range(60), 1), x, bounds=(0, 1))
    assert_genuine(model, report)
    assert {example.feature for example in report.counterexamples} <= set(range(7, 13))


@pytest.mark.parametrize("call", [1, 2, 5, 9, 12, 40])
@pytest.mark.parametrize("shape", [(60, 3), (12, 5, 3)])
def test_ctrl_c_stops_the_audit_at_once(call, shape):
    calls = []

    def interrupt(x):
        calls.append(len(x))
        if len(calls) >= call:
            raise KeyboardInterrupt
        return x

    model = torch.nn.Sequential(Function(interrupt), mlp(3, 4, 1))
    with pytest.raises(KeyboardInterrupt):
        audit(model, [1, 1, 1], rows(60).view(shape))
    assert len(calls) == call and model.training
