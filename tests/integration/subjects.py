"""Each part of the library as a small module from rows to a loss, and ways to compare two runs."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import monofast as mf
from tests import backends, oracle

ROOT = Path(__file__).resolve().parents[2]
SIGNS = [1, 0, -1, 0, 0]
ROUTES = ["fused", "autograd"]
PENALTIES = [f"{op}-{route}" for op in ("partials", "hinge") for route in ROUTES]
CONSTRAINTS = [f"constraint-{route}" for route in ROUTES]
LAYERS = ["FusedMLP", "SwitchLinear", "SwitchMLP"]
_KERNELS = {
    "partials": "partials",
    "hinge": "hinge",
    "constraint": "lagrangian",
    "FusedMLP": "mlp",
    "SwitchLinear": "switch",
    "SwitchMLP": "switch",
}
every_subject = pytest.mark.parametrize("name", [*PENALTIES, *CONSTRAINTS, *LAYERS])
both_routes = pytest.mark.parametrize("route", ROUTES)


def network(route, bias=True):
    model = oracle.mlp(len(SIGNS), 9, 7, 1, bias=bias)
    if route == "autograd":
        model[1], model[3] = nn.Tanh(), nn.Softplus()
    return model


def active_constraint(model, **settings):
    """A constraint in the middle of training, whose term has a gradient."""
    constraint = mf.MonotoneConstraint(model, SIGNS, **{"n_probes": 16, **settings})
    constraint.mu.fill_(0.5), constraint.t.fill_(0.25), constraint.counter[1:].fill_(7)
    constraint.output_scale.fill_(1)
    constraint.box[0, [0, 2]], constraint.box[1, [0, 2]] = -5, 5
    return constraint


class Subject(nn.Module):
    def __init__(self, name, bias=True, draws_probes=True):
        super().__init__()
        self.op, _, route = name.partition("-")
        self.kernels = set() if route == "autograd" else backends.both_passes(_KERNELS[self.op])
        self.draws_probes = draws_probes
        if name == "SwitchLinear":
            self.model = mf.SwitchLinear(len(SIGNS), 7, bias)
        elif name == "SwitchMLP":  # smooth, so that rounding cannot move a row across a kink
            self.model = mf.SwitchMLP(SIGNS, (8, 8), activation="elu")
        else:
            self.model = network(route, bias)
        if name == "FusedMLP":
            self.model = mf.FusedMLP(*self.model)
        self.constraint = active_constraint(self.model) if self.op == "constraint" else None

    def rows(self, count, dtype=torch.float32):
        """Rows that are clear of the model's kinks, even when it is computed in `dtype`."""
        if not isinstance(self.model, nn.Sequential):
            return torch.randn(count, len(SIGNS))
        return oracle.clear_rows(nn.Sequential(*self.model), count, dtype).float()

    def forward(self, x):
        if self.op == "partials":
            return mf.input_partials(self.model, x, [0, 2]).square().mean()
        if self.op == "hinge":
            return mf.monotone_hinge(self.model, x, SIGNS, 4.0).square().sum()
        if self.op == "constraint":
            return self.constraint(x, probes=None if self.draws_probes else x)
        return (self.model(x) - 3).square().mean()


def twins(name, **options):
    subject = Subject(name, **options)
    return subject, copy.deepcopy(subject)


def outcome(subject, loss):
    """The loss, the gradients and, after its step, the state of a constraint."""
    subject.zero_grad()
    loss.backward()
    results = [[loss], [p.grad for p in subject.parameters()]]
    if subject.constraint is not None:
        assert subject.constraint.step()
        results += [[tensor] for tensor in dual_state(subject.constraint)]
    return results


def dual_state(constraint):
    names = ("mu", "t", "box", "output_scale", "counter")
    return [constraint.get_buffer(name).clone() for name in names]


def assert_all_match(actual, expected, dtype=torch.float32):
    for found, wanted in zip(actual, expected, strict=True):
        oracle.assert_matches(found, wanted, dtype)


def assert_identical(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)


class Training:
    """A model, its constraint and their optimizer."""

    def __init__(self, route="fused", optimizer=torch.optim.Adam, dtype=torch.float32, **options):
        torch.manual_seed(0)
        self.model = network(route).to(dtype)
        self.constraint = active_constraint(self.model)
        inner = optimizer(self.model.parameters(), **{"lr": 0.01, **options})
        self.optimizer = mf.PrimalDual(inner, self.constraint)

    def loss(self, x, **arguments):
        return task_loss(self.model, x) + self.constraint(x, **arguments)

    def step(self, x, **arguments):
        self.optimizer.zero_grad()
        self.loss(x, **arguments).backward()
        self.optimizer.step()

    def state(self):
        return [
            *(p.detach().clone() for p in self.model.parameters()),
            *dual_state(self.constraint),
        ]


def task_loss(model, x):
    """A target that goes against both signs."""
    return (model(x)[:, 0] - (x[:, 2] - x[:, 0])).square().sum() / max(len(x), 1)


def batches(count, rows=12, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, rows, len(SIGNS), generator=generator, dtype=dtype)
