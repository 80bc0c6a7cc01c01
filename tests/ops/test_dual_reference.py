"""The PyTorch references of the probes, the term and the dual step, against the kernels."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import monofast as mf
from monofast.ops import backend

pytestmark = pytest.mark.kernels

SIGNS = [1, 0, -1, 0, 1]
THREE_OUTPUTS = [SIGNS, [0] * 5, [0, -1, 1, 0, 0]]  # the second has no constraint
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
ORDERS = [
    *(("rows",), ("moved",), ("box",), ("box", "rows")),
    *(("rows", "moved", "box"), ("moved", "box", "rows")),
]
PINNED = {0: (-7.0, 9.0), 3: (0.25, 0.5)}
RULES = {
    "default": {},
    "fixed t": {"t": 0.3},
    "given rate for mu": {"dual_lr": 0.5},
    "the paper's": {"t": 0.3, "t_lr": 0.2, "dual_lr": 0.5, "alpha": 0.9},
}


@contextlib.contextmanager
def on_reference():
    """A scope like an installation that has no kernels."""
    with mock.patch.dict(backend.ENGINES, clear=True):
        yield


@contextlib.contextmanager
def on_kernels(device):
    """A scope that fails unless a kernel has run in it."""
    engine = backend.ENGINES[device]
    with mock.patch.object(engine, "context", wraps=engine.context) as context:
        yield
    assert context.called


def batch(rows, device, dtype=torch.float64):
    x = torch.randn(rows, 5, dtype=torch.float64) * torch.tensor([1, 3, 0.5, 2, 1]) + 1
    return x.to(device, dtype)


class Spy(nn.Module):
    """Takes the autograd fallback, accepts missing values, and keeps its inputs."""

    def __init__(self, outputs=1):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, outputs))
        self.seen = []

    def forward(self, x):
        self.seen.append(x.detach().clone())
        return self.net(x.nan_to_num(0, 0, 0))


def model_for(route, outputs, device, dtype=torch.float64):
    if route == "autograd":
        return Spy(outputs).to(device, dtype)
    activation = nn.ReLU() if route == "closed form" else nn.Tanh()
    return nn.Sequential(nn.Linear(5, 9), activation, nn.Linear(9, outputs)).to(device, dtype)


def assert_same_probes(device, x, step=0, **options):
    model = Spy().to(device, x.dtype)
    constraint = mf.MonotoneConstraint(model, SIGNS, n_probes=37, **options)
    constraint.counter[1] = step
    found = []
    for scope in on_kernels(device), on_reference():
        model.seen.clear()
        with scope:
            constraint(x)
        count = 37 * len(constraint.mu)
        found.append([points for points in model.seen if len(points) == count][-1])
    # One multiply-add may be fused on one side only, and its terms are as large as the box.
    eps = torch.finfo(x.dtype).eps
    width = 16 * torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    torch.testing.assert_close(*found, rtol=eps, atol=width, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sources", ORDERS, ids="+".join)
def test_the_probes_are_the_same_points(device, sources, dtype):
    for rows, bounds in itertools.product((1, 11, 300), (None, PINNED)):
        assert_same_probes(device, batch(rows, device, dtype), sources=sources, bounds=bounds)


@pytest.mark.parametrize(("seed", "step"), [(1, 0), (-1, 5), (2**63 - 1, 2**33), (-(2**63), 1)])
def test_every_bit_of_the_seed_and_the_step_counts_alike(device, seed, step):
    assert_same_probes(device, batch(20, device, torch.float32), step, seed=seed)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("missing", [torch.nan, torch.inf, -torch.inf])
def test_missing_values_give_the_same_probes(device, missing, dtype):
    x = batch(20, device, dtype)
    x[0, 1] = x[7, 2] = x[-1, 4] = missing  # the first and the last row are hashed
    assert_same_probes(device, x)
    x[:, 3] = missing  # a column that has no range
    assert_same_probes(device, x)


def run(constraint, steps):
    """Returns every term and gradient, and the state after each step.

    A step is a list of batches with their weights in the loss, and a value for `found_inf`.
    """
    record = {}
    for step, (passes, found_inf) in enumerate(steps):
        constraint.model.zero_grad()
        for index, (x, weight) in enumerate(passes):
            term = constraint(x)
            (weight * (term + constraint.model(x.detach()).square().mean())).backward()
            record[f"term {index} of step {step}"] = term.detach()
        for name, parameter in constraint.model.named_parameters():
            record[f"gradient of {name} in step {step}"] = parameter.grad
        constraint.step(found_inf)
        for name, value in constraint.state_dict().items():
            record[f"{name} after step {step}"] = value.clone()
    return record


def assert_same_run(device, constraint, steps):
    twin = copy.deepcopy(constraint)
    with on_kernels(device):
        expected = run(constraint, steps)
    with on_reference():
        actual = run(twin, steps)
    tolerance = 1e-9 if twin.mu.dtype == torch.float64 else 2e-4
    for name, value in expected.items():
        if value is None or not value.is_floating_point():
            torch.testing.assert_close(actual[name], value, rtol=0, atol=0, msg=name)
            continue
        size = float(value.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(
            {name: actual[name]}, {name: value}, rtol=0, atol=tolerance * size, equal_nan=True
        )
    return actual


def plain_steps(count, device, dtype=torch.float64, rows=23):
    return [([(batch(rows, device, dtype), 1.0)], None) for _ in range(count)]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("monotone", [[SIGNS], THREE_OUTPUTS], ids=["1 output", "3 outputs"])
@pytest.mark.parametrize("route", ["closed form", "row-wise", "autograd"])
@pytest.mark.parametrize("rule", RULES)
def test_training_follows_the_same_path(device, rule, route, monotone, dtype):
    model = model_for(route, len(monotone), device, dtype)
    constraint = mf.MonotoneConstraint(model, monotone, n_probes=19, **RULES[rule])
    assert_same_run(device, constraint, plain_steps(4, device, dtype))
    assert constraint.counter[1] == 4 and constraint.mu.any() and constraint.violation_rate.any()


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_half_precision_takes_the_same_steps(device, dtype):
    """The model is differentiated by autograd on both sides, and so is rounded alike."""
    constraint = mf.MonotoneConstraint(Spy().to(device, dtype), SIGNS, sources="rows")
    assert_same_run(device, constraint, plain_steps(3, device, dtype))


@pytest.mark.parametrize("route", ["closed form", "row-wise"])
@pytest.mark.parametrize("sources", ORDERS[:4], ids="+".join)
def test_a_pinned_and_decaying_box_moves_alike(device, sources, route):
    model = model_for(route, 1, device)
    constraint = mf.MonotoneConstraint(model, SIGNS, sources=sources, bounds=PINNED, box_decay=0.3)
    wide = [([(5 * batch(23, device), 1.0)], None)]
    record = assert_same_run(device, constraint, wide + plain_steps(2, device))
    first, last = record["box after step 0"], record["box after step 2"]
    shrunk = (last[0] > first[0]) | (last[1] < first[1])
    assert shrunk.tolist() == [False, True, False, False, False]  # free, and not pinned
    assert last[:, [*PINNED]].T.tolist() == [[*ends] for ends in PINNED.values()]


@pytest.mark.parametrize("route", ["closed form", "row-wise"])
def test_micro_batches_and_single_rows_are_weighted_alike(device, route):
    constraint = mf.MonotoneConstraint(model_for(route, 3, device), THREE_OUTPUTS)
    passes = [(batch(rows, device), weight) for rows, weight in ((9, 1024.0), (1, 3.0), (40, 0.5))]
    assert_same_run(device, constraint, [(passes, None), *plain_steps(2, device, rows=1)])


@pytest.mark.parametrize("size", [1e-9, 0.7, 1e9])
@pytest.mark.parametrize("route", ["closed form", "row-wise"])
def test_the_limits_of_the_default_rule_are_the_same(device, route, size):
    constraint = mf.MonotoneConstraint(model_for(route, 1, device), SIGNS)
    run(constraint, plain_steps(1, device))
    constraint.mu.mul_(size), constraint.t.mul_(size)
    constraint.first_mu[0] = 0  # as if `mu` had been set by hand
    assert_same_run(device, constraint, plain_steps(2, device))


@pytest.mark.parametrize("rule", ["default", "the paper's"])
@pytest.mark.parametrize("route", ["closed form", "row-wise"])
@pytest.mark.parametrize("fault", ["found_inf", "overflow", "NaN in x", "no pass"])
def test_a_spoiled_step_commits_nothing_and_leaves_no_trace(device, fault, route, rule):
    constraint = mf.MonotoneConstraint(model_for(route, 1, device), SIGNS, **RULES[rule])
    x, flag = 100 * batch(23, device), torch.ones((), device=device)
    spoiled = {
        "found_inf": ([(x, 1.0)], flag),
        "overflow": ([(x, torch.inf)], None),
        "NaN in x": ([(x.index_fill(0, flag.long(), torch.nan), 1.0)], None),
        "no pass": ([], None),
    }[fault]
    steps = [*plain_steps(1, device), spoiled, ([(batch(23, device), 1.0)], 0 * flag[None])]
    records = []
    for scope in on_kernels(device), on_reference():
        with scope:
            record = run(copy.deepcopy(constraint), steps)
        for name in constraint.state_dict():
            assert torch.equal(record[f"{name} after step 1"], record[f"{name} after step 0"]), name
        assert record["counter after step 2"][1] == 2
        assert fault != "NaN in x" or record["term 0 of step 1"].isnan()
        records.append({name: value for name, value in record.items() if "step 2" in name})
    torch.testing.assert_close(*records, rtol=1e-9, atol=1e-12)


def test_missing_values_that_the_model_accepts_train_alike(device):
    steps = plain_steps(3, device)
    steps[0][0][0][0][:, 3] = torch.nan
    steps[1][0][0][0][::3, 1] = torch.nan
    constraint = mf.MonotoneConstraint(model_for("autograd", 1, device), SIGNS)
    assert_same_run(device, constraint, steps)
    assert constraint.counter[1] == 3 and constraint.box.isfinite().all()


def test_the_two_do_not_drift_apart_in_a_long_training(device):
    first = mf.MonotoneConstraint(model_for("closed form", 1, device), SIGNS, n_probes=16)
    second, batches = copy.deepcopy(first), batch(200 * 8, device).view(200, 8, 5)
    for constraint, scope in (first, on_kernels(device)), (second, on_reference()):
        model = constraint.model
        optimizer = mf.PrimalDual(torch.optim.SGD(model.parameters(), 0.01), constraint)
        with scope:
            for x in batches:
                optimizer.zero_grad()
                ((model(x) + x[:, :1]).square().mean() + constraint(x)).backward()
                optimizer.step()
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=1e-7, atol=1e-9)


def test_a_constant_column_and_a_constant_output_train_alike(device):
    model, steps = model_for("closed form", 1, device), plain_steps(3, device)
    nn.init.zeros_(model[-1].weight), nn.init.zeros_(model[-1].bias)
    for ((x, _),), _ in steps:
        x[:, 0] = 2
    assert_same_run(device, mf.MonotoneConstraint(model, SIGNS), steps)
