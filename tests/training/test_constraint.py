import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import monofast as mf
from tests import oracle
from tests.spy import Spy
from tests.training.states import same_state, snapshot


def train_step(constraint, x, **arguments):
    constraint(x, **arguments).backward()
    constraint.step()


@pytest.mark.parametrize("general", [False, True], ids=["fused", "autograd"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_term_is_the_lagrangian_of_slopes_per_box_width(device, dtype, general):
    model, x, twin, x64 = oracle.Case([4, 12, 9, 2], 30).build(dtype, device)
    if general:
        model.register_forward_hook(lambda *_: None)
    signs = [[1, 0, -1, 0], [0, 0, 1, 0]]
    low, high = np.array([0.0, 1, -2, 3]), np.array([5.0, 2, 0.5, 3])
    constraint = mf.MonotoneConstraint(model, np.array(signs), 0.2, bounds=(low, high))
    mu, t = torch.rand(3, 3), torch.rand(3, 3)
    constraint.mu.copy_(mu), constraint.t.copy_(t)
    term = constraint(x[:4], probes=x.view(3, 10, 4))

    slopes = oracle.signed_partials(twin, x64, signs).view(3, 10, 3) * torch.tensor([5, 2.5, 2.5])
    expected = (mu * ((t[:, None] - slopes).relu().mean(1) - 0.2 * t.double())).sum()
    oracle.assert_matches(term, expected, dtype)
    upstream = torch.tensor(3.0)
    oracle.assert_matches(
        oracle.gradients(term, upstream, model.parameters()),
        oracle.gradients(expected, upstream, twin.parameters()),
        dtype,
    )


def test_slopes_are_measured_in_the_committed_box(device):
    model = nn.Linear(2, 1).to(device)
    nn.init.constant_(model.weight, -1)
    constraint = mf.MonotoneConstraint(model, [1, 0], 0, t=0.5, sources="rows")
    x = torch.tensor([[0.0, 0], [2, 1]], device=device)
    train_step(constraint, x)
    constraint.mu.fill_(1)
    assert constraint(x).item() == constraint(10 * x).item() == 2.5


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("sources", [("rows", "moved", "box"), ("box",)], ids=len)
def test_one_fused_call_trains_as_autograd_does(device, sources, create_graph):
    model, x, _, _ = oracle.Case([5, 70, 9, 2], 33).build(torch.float64, device)
    model[0].bias.requires_grad_(False)
    hooked = copy.deepcopy(model)
    hooked.register_forward_hook(lambda *_: None)
    results = []
    for network in (model, hooked):
        constraint = mf.MonotoneConstraint(
            network, [1, 0, -1, 0, 0], sources=sources, n_probes=21, out_features=2
        )
        for _ in range(3):
            term = constraint(x)
            trained = [p for p in network.parameters() if p.requires_grad]
            grads = torch.autograd.grad(3 * term, trained, create_graph=create_graph)
            constraint.step()
        assert term > 0
        results.append([term, *grads, constraint.mu, constraint.t, constraint.box])
    for fused, general in zip(*results, strict=True):
        oracle.assert_matches(fused, general, torch.float64)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_probes_cover_the_rows_the_moved_rows_and_the_box(device, dtype):
    spy = Spy(19).to(device, dtype)
    x = (torch.rand(70, 19) * torch.arange(1.0, 20) - 3).to(dtype)
    x[:, 5] = 2
    mf.MonotoneConstraint(spy, {0: 1, 17: -1}, in_features=19, n_probes=4000)(x.to(device))
    rows, moved, box = spy.seen.double().view(3, 4000, 19)
    x, free = x.double(), [i for i in range(19) if i not in (0, 17)]
    low, high = x.aminmax(dim=0)

    assert torch.equal(rows.unique(dim=0), x.unique(dim=0))
    assert torch.equal(moved[:, free], rows[:, free])
    changed = moved[:, [0, 17]] != rows[:, [0, 17]]
    assert changed.all(1).double().mean() == pytest.approx(0.5, abs=0.04)
    assert changed.double().mean(0).tolist() == pytest.approx([0.75, 0.75], abs=0.04)
    assert ((low <= spy.seen) & (spy.seen <= high)).all()
    unit = ((box - low) / (high - low))[:, high > low]
    assert (unit.sort(0).values - torch.linspace(0, 1, 4000)[:, None]).abs().max() < 0.04
    assert (unit.T.corrcoef() - torch.eye(18)).abs().max() < 0.08


def test_probes_follow_from_the_seed_the_step_and_the_batch(device):
    spy, x = Spy(3).to(device), torch.rand(8, 3, device=device)
    random_state = torch.get_rng_state()

    def draw(constraint, x):
        constraint(x)
        return spy.seen

    first, other = (
        mf.MonotoneConstraint(spy, [1, 0, 0], bounds=(0, 1), sources="box", seed=seed)
        for seed in (0, 1)
    )
    probes = draw(first, x)
    assert torch.equal(draw(first, x), probes)
    assert not torch.equal(draw(other, x), probes)
    assert not torch.equal(draw(first, x / 2), probes)
    train_step(first, x)
    assert not torch.equal(draw(first, x), probes)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_box_is_the_range_seen_except_where_bounds_speak(device):
    model = oracle.mlp(3, 4, 1).to(device)
    constraint = mf.MonotoneConstraint(model, {"a": 1}, feature_names="abc", bounds={"b": (0, 1)})
    batches = torch.randn(5, 200, 3)
    for x in batches[:3]:
        train_step(constraint, x.to(device))
    (constraint(batches[3].to(device)) + constraint(batches[4].to(device))).backward()
    constraint.step()
    expected = torch.stack(batches.flatten(0, 1).aminmax(dim=0))
    expected[:, 1] = torch.tensor([0, 1])
    assert torch.equal(constraint.box.cpu(), expected)


def test_bounds_that_could_be_misread():
    def box(bounds):
        model = nn.Linear(2, 1)
        return mf.MonotoneConstraint(model, [1, 1], feature_names="ab", bounds=bounds).box.tolist()

    labelled = pd.Series({"b": 1, "a": 0}), pd.Series({"b": 3, "a": 2})
    for bounds in (labelled, ((0, 1), (2, 3)), [[0, 1], [2, 3]], np.array([[0, 1], [2, 3]])):
        assert box(bounds) == [[0, 1], [2, 3]]
    for bounds in ([(0, 1), (2, 3)], ((0, 1), (0, 1)), [[0, 1], [0, 1]]):
        with pytest.raises(ValueError, match="looks like one range per feature"):
            box(bounds)


def test_the_box_forgets_the_free_columns_of_an_embedding(device):
    constraint = mf.MonotoneConstraint(oracle.mlp(2, 4, 1).to(device), [1, 0])
    x = torch.tensor([[0.0, 0], [1, 1]], device=device, requires_grad=True)
    train_step(constraint, x)
    train_step(constraint, x + 10)
    oracle.assert_matches(constraint.box, torch.tensor([[0, 0.1], [11, 11]]), torch.float32)
    assert x.grad is None


def test_calling_it_changes_nothing(device):
    constraint = mf.MonotoneConstraint(oracle.mlp(3, 8, 1).to(device), [1, -1, 0])
    before, x = snapshot(constraint), torch.randn(5, 3, device=device)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            constraint(x)
    assert not constraint.step()
    assert same_state(constraint.state_dict(), before)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["x", "weight", "upstream"])
@pytest.mark.parametrize("general", [False, True], ids=["fused", "autograd"])
def test_nan_and_infinity_show_and_never_enter_the_state(device, general, place, bad):
    model = oracle.mlp(3, 8, 1).to(device)
    if general:
        model[1] = nn.Tanh()
    constraint = mf.MonotoneConstraint(model, [1, -1, 0], n_probes=4)
    x = torch.randn(100, 3, device=device)
    train_step(constraint, x)
    before, broken, weights = snapshot(constraint), x * 2, copy.deepcopy(model.state_dict())
    if place != "upstream":
        (broken if place == "x" else model[2].weight.data)[0, 2] = bad
    term = constraint(broken)
    assert term.isnan() == (place != "upstream")
    (term * (bad if place == "upstream" else 1)).backward()
    constraint.step()
    assert same_state(constraint.state_dict(), before)

    model.load_state_dict(weights)
    train_step(constraint, x)
    assert constraint.counter[1] == 2 and constraint.mu.isfinite().all()
    assert torch.equal(constraint.box, before["box"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("monotone", "rows"), [([1, 0], 0), ([0, 0], 5), ({}, 5)])
def test_an_empty_batch_and_no_constraint_contribute_nothing(monotone, rows):
    model = oracle.mlp(2, 4, 1)
    constraint = mf.MonotoneConstraint(model, monotone)
    optimizer = mf.PrimalDual(torch.optim.SGD(model.parameters(), lr=1), constraint)
    constraint.mu.fill_(1)
    before = snapshot(constraint), snapshot(model)
    term = constraint(torch.randn(rows, 2))
    term.backward()
    optimizer.step()
    assert term.shape == () and term == 0
    assert all(map(same_state, before, (constraint.state_dict(), model.state_dict())))


@pytest.mark.parametrize("x", [torch.ones(1, 2), torch.ones(2).expand(3, 6, 2), torch.ones(2)])
def test_one_row_and_constant_columns_still_train(device, x):
    model = nn.Linear(2, 1, device=device)
    nn.init.constant_(model.weight, -0.5)
    constraint = mf.MonotoneConstraint(model, [1, 0])
    optimizer = mf.PrimalDual(torch.optim.Adam(model.parameters(), lr=0.05), constraint)
    x = x.to(device)
    for _ in range(150):
        optimizer.zero_grad()
        ((model(x) - 1).square().mean() + constraint(x)).backward()
        optimizer.step()
    assert model.weight[0, 0] > 0


def test_state_holds_no_parameters_and_keeps_its_precision():
    model = oracle.mlp(3, 4, 1)
    constraint = mf.MonotoneConstraint(model, [1, -1, 0])
    assert not list(constraint.parameters())
    assert not any("weight" in key for key in constraint.state_dict())
    assert constraint.mu.shape == constraint.t.shape == (3, 2)
    constraint.t.fill_(1 + 2**-20)
    nn.ModuleList([model, constraint]).to(torch.bfloat16)
    assert constraint.t.dtype == torch.float32 and (constraint.t == 1 + 2**-20).all()
    model.double()
    train_step(constraint, torch.randn(4, 3, dtype=torch.float64))
    assert constraint.mu.dtype == constraint.box.dtype == torch.float64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"alpha": 1}, r"alpha must be in \[0, 1\)"),
        ({"alpha": -0.1}, r"alpha must be in \[0, 1\)"),
        ({"alpha": float("nan")}, r"alpha must be in \[0, 1\)"),
        ({"t": 0}, "t must be positive"),
        ({"t_lr": 0.1}, "t_lr needs t"),
        ({"dual_lr": -1}, "dual_lr must be positive"),
        ({"n_probes": 0}, "n_probes must be from 1"),
        ({"sources": ["box", "grid"]}, "sources must be"),
        ({"sources": None}, "sources must be"),
        ({"bounds": (0, 1e300)}, "bounds must be finite in torch.float32"),
        ({"bounds": {1: (-3e38, 3e38)}}, "bounds must be finite in torch.float32"),
        ({"bounds": ([0, 2, 0], 1)}, "bounds must be finite, with low <= high; feature 1"),
        ({"bounds": {2: (0, np.inf)}}, "bounds must be finite.*feature 2"),
        ({"bounds": [(0, 1)] * 3}, r"bounds must be \(low, high\)"),
        ({"bounds": {"age": (0, 1)}}, "bounds names the unknown feature 'age'"),
        ({"in_features": 4}, "in_features is 4, but the model has 3"),
        ({"out_features": 2}, "out_features is 2, but the model has 1"),
        ({"model": nn.Tanh(), "monotone": {0: 1}}, "Pass in_features="),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        mf.MonotoneConstraint(**{"model": oracle.mlp(3, 4, 1), "monotone": [1, 0, 0], **arguments})


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()], ids=["fused", "autograd"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(2, 4)}, "x has 4 features"),
        ({"x": torch.ones(2, 3, dtype=torch.int64)}, "x must have a floating-point dtype"),
        ({"x": torch.ones(2, 3, dtype=torch.float64)}, "x has dtype torch.float64"),
        ({"x": torch.ones(2, 3, device="meta")}, "x is on device meta"),
        ({"x": np.ones((2, 3))}, "x must be a torch.Tensor"),
        ({"x": torch.ones(2, 3), "probes": torch.ones(5, 2)}, "probes must be"),
        ({"x": torch.ones(2, 3), "probes": torch.ones(2, 5, 3)}, "probes must be"),
    ],
)
def test_a_bad_call_changes_nothing(activation, arguments, message):
    constraint = mf.MonotoneConstraint(nn.Sequential(nn.Linear(3, 1), activation), [1, 0, 0])
    before = snapshot(constraint)
    with pytest.raises((ValueError, TypeError), match=message):
        constraint(**arguments)
    assert same_state(constraint.state_dict(), before) and constraint.mu.dtype == torch.float32


def test_a_process_group_must_be_one():
    with pytest.raises(TypeError, match="process_group must be a process group"):
        mf.MonotoneConstraint(oracle.mlp(3, 4, 1), [1, 0, 0], process_group=True)


def test_a_general_model_must_have_the_stated_outputs():
    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    with pytest.raises(ValueError, match="model has 2 outputs, but out_features is 1"):
        mf.MonotoneConstraint(model, [1, 0, 0])(torch.randn(4, 3))
    assert mf.MonotoneConstraint(model, [1, 0, 0], out_features=2).mu.shape == (3, 2)
