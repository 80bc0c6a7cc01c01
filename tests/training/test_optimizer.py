import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import monofast as mf
from tests import oracle
from tests.training.states import same_state, snapshot


def two_slopes(device):
    """f(x) = 2 relu(x) + 3 relu(-x): slope 2 on the right of zero and -3 on the left."""
    model = oracle.mlp(1, 2, 1, bias=False).to(device, torch.float64)
    model[0].weight.data = model[0].weight.new_tensor([[1.0], [-1.0]])
    model[2].weight.data = model[0].weight.new_tensor([[2.0, 3.0]])
    return model, model[0].weight.new_tensor([[-1.0], [1.0], [2.0], [3.0]])


def step(optimizer, x, **arguments):
    optimizer.zero_grad()
    sum(constraint(x, **arguments) for constraint in optimizer.constraints).backward()
    optimizer.step()


def test_the_papers_updates_by_hand(device):
    model, x = two_slopes(device)
    constraint = mf.MonotoneConstraint(
        model, [1], alpha=0.5, bounds=(0, 1), sources="box", t=1.0, t_lr=0.1, dual_lr=2.0
    )
    optimizer = mf.PrimalDual(torch.optim.SGD(model.parameters(), lr=0.1), constraint)

    step(optimizer, x, probes=x)  # hinge (1 + 3) / 4 = 1, and with mu = 0 nothing else moves
    assert (constraint.mu.item(), constraint.t.item()) == (2 * (1 - 0.5), 1)
    assert model[2].weight.tolist() == [[2, 3]]

    step(optimizer, x, probes=x)  # the term is (t - v w) / 4 - t / 2, with v = 3 and w = -1
    assert model[0].weight.flatten().tolist() == pytest.approx([1, -1 + 0.1 * 3 / 4])
    assert model[2].weight.flatten().tolist() == pytest.approx([2, 3 - 0.1 * 1 / 4])
    assert constraint.t.item() == pytest.approx(1 - 0.1 * 1 * (1 / 4 - 0.5))
    assert constraint.mu.item() == pytest.approx(1 + 2 * (1 - 0.5))

    for _ in range(3):
        step(optimizer, x, probes=x[1:])  # slack: mu falls by 2 * 0.5 t a step, and stops at 0
    assert constraint.mu.item() == 0


def test_a_fixed_t_stays(device):
    model, x = two_slopes(device)
    constraint = mf.MonotoneConstraint(model, [1], 0.1, bounds=(0, 1), t=1e-4, dual_lr=10)
    optimizer = mf.PrimalDual(torch.optim.SGD(model.parameters(), lr=0), constraint)
    step(optimizer, x, probes=x), step(optimizer, x, probes=x)
    assert constraint.t.flatten().tolist() == [1e-4] * 3
    assert constraint.mu.flatten().tolist() == pytest.approx([20 * (3.0001 / 4 - 1e-5)] * 3)


def test_a_constraint_that_nothing_steps_warns_once():
    model, x = oracle.mlp(2, 4, 1), torch.randn(4, 2)
    forgotten, stepped = (mf.MonotoneConstraint(model, [1, 0], n_probes=2) for _ in range(2))
    stepped.step()
    with pytest.warns(UserWarning, match="backward passes and no step") as caught:
        for _ in range(300):
            (forgotten(x) + stepped(x)).backward()
    assert [warning.filename for warning in caught] == [__file__]


def test_a_flat_network_fails_but_its_multiplier_stays_bounded():
    model = oracle.mlp(2, 4, 1)
    model[0].weight.data[:, 0] = 0
    constraint = mf.MonotoneConstraint(model, [1, 0], n_probes=16)
    optimizer = mf.PrimalDual(torch.optim.SGD(model.parameters(), lr=0), constraint)
    x = torch.randn(16, 2)
    for _ in range(300):
        step(optimizer, x)
    assert constraint(x) > 0
    assert (constraint.mu < 4 * model(x).std()).all()


def training(seed=0, monotone=(1, -1, 0)):
    torch.manual_seed(seed)
    model = oracle.mlp(3, 8, 1)
    constraint = mf.MonotoneConstraint(model, monotone)
    return model, mf.PrimalDual(torch.optim.Adam(model.parameters(), lr=0.01), constraint)


def test_one_state_dict_resumes_it_all():
    batches = torch.randn(20, 16, 3)
    model, optimizer = training()
    for x in batches[:10]:
        step(optimizer, x)
    resumed_model, resumed = training(seed=1)
    resumed_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    twins = [resumed, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    for x in batches[10:]:
        for each in (optimizer, *twins):
            step(each, x)
    for twin in twins:
        assert same_state(twin.constraints[0].state_dict(), optimizer.constraints[0].state_dict())
        assert same_state(twin.constraints[0].model.state_dict(), model.state_dict())


def test_a_state_for_other_constraints_is_refused_whole():
    _, other = training(monotone=(1, 1, 0))
    step(other, torch.randn(8, 3))
    _, optimizer = training()
    before = snapshot(optimizer.constraints[0])
    with pytest.raises(ValueError, match="for other constraints"):
        optimizer.load_state_dict(other.state_dict())
    assert not optimizer.state and same_state(optimizer.constraints[0].state_dict(), before)


def test_a_scheduler_still_acts_after_a_load():
    _, optimizer = training()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    step(optimizer, torch.randn(8, 3))
    scheduler.step()
    assert optimizer.optimizer.param_groups[0]["lr"] == 0.005


def test_a_forgotten_or_discarded_term_draws_a_warning():
    _, optimizer = training()
    (constraint,) = optimizer.constraints
    before = snapshot(constraint)
    constraint(torch.randn(8, 3)).backward()
    optimizer.zero_grad()
    constraint(torch.randn(8, 3))
    with pytest.warns(UserWarning, match=r"Add constraint\(x\) to the loss"):
        optimizer.step()
    assert same_state(constraint.state_dict(), before)


def test_bad_arguments():
    model, optimizer = training()
    with pytest.raises(TypeError, match=r"optimizer must be a torch.optim.Optimizer"):
        mf.PrimalDual(model.parameters(), *optimizer.constraints)
    with pytest.raises(TypeError, match="constraints must be MonotoneConstraints, got Linear"):
        mf.PrimalDual(optimizer.optimizer, nn.Linear(1, 1))
    with pytest.raises(ValueError, match="same constraint twice"):
        mf.PrimalDual(optimizer.optimizer, *optimizer.constraints * 2)


def dual_steps(optimizer):
    return int(optimizer.constraints[0].counter[1])


def test_step_hooks_surround_both_steps():
    _, optimizer = training()
    seen = []

    def note(label):
        return lambda own, *_: seen.append((label, own, dual_steps(optimizer)))

    optimizer.register_step_pre_hook(note("before"))
    optimizer.optimizer.register_step_post_hook(note("inner"))
    with optimizer.register_step_post_hook(note("after")):
        step(optimizer, torch.randn(8, 3))
    inner = optimizer.optimizer
    assert seen == [("before", optimizer, 0), ("inner", inner, 0), ("after", optimizer, 1)]
    step(optimizer, torch.randn(8, 3))
    assert [label for label, *_ in seen[3:]] == ["before", "inner"]


def test_arguments_reach_the_wrapped_step_and_a_hook_may_change_them():
    class Echo(torch.optim.SGD):
        def step(self, closure=None, scale=1):
            return closure and closure(), scale

    model = nn.Linear(2, 1)
    optimizer = mf.PrimalDual(Echo(model.parameters()), mf.MonotoneConstraint(model, [0, 0]))
    assert optimizer.step(scale=2) == (None, 2)
    assert optimizer.step(lambda: "loss", 3) == ("loss", 3)
    optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"scale": 4}))
    assert optimizer.step() == (None, 4)


@pytest.mark.parametrize("on_wrapper", [True, False])
def test_state_dict_hooks_may_change_the_states_form(on_wrapper):
    (_, saving), (_, loading) = training(), training()
    step(saving, torch.randn(8, 3))
    first, second = (each if on_wrapper else each.optimizer for each in (saving, loading))
    first.register_state_dict_post_hook(lambda _, state: {"body": state})
    second.register_load_state_dict_pre_hook(lambda _, state: state["body"])
    state = saving.state_dict()
    assert list(state) == ["body"]
    loading.load_state_dict(state)
    assert same_state(loading.constraints[0].state_dict(), saving.constraints[0].state_dict())


def test_reading_attributes_keeps_the_passes_that_await_a_step():
    _, optimizer = training()
    (constraint,) = optimizer.constraints
    constraint(torch.full((2, 3), 100.0)).backward()
    inspect.getmembers(optimizer), inspect.getmembers(constraint)
    constraint(torch.zeros(2, 3)).backward()
    optimizer.step()
    assert constraint.box.tolist() == [[0] * 3, [100] * 3]


@pytest.mark.filterwarnings("error")
def test_a_step_for_each_parameter_group_makes_one_dual_step():
    model = nn.Linear(2, 1)
    groups = [{"params": [model.weight]}, {"params": [model.bias]}]
    optimizer = mf.PrimalDual(torch.optim.Adam(groups), mf.MonotoneConstraint(model, [1, 0]))
    for expected in (1, 2):
        optimizer.constraints[0](torch.rand(8, 2)).backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
        assert dual_steps(optimizer) == expected


@pytest.mark.parametrize("monotone", [[0, 0], [1, 0]])
def test_an_unused_parameter_gets_no_gradient_and_so_no_weight_decay(monotone):
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    model.spare = nn.Parameter(torch.ones(()))
    constraint = mf.MonotoneConstraint(model, monotone)
    step(mf.PrimalDual(torch.optim.AdamW(model.parameters(), 0.1), constraint), torch.rand(8, 2))
    assert model.spare.grad is None and model.spare.item() == 1


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.PReLU])
def test_few_of_many_outputs_train_as_they_would_alone(activation):
    kept, signs = [7, 31], torch.tensor([[1, 0], [-1, 1]])
    wide = nn.Sequential(nn.Linear(2, 8), activation(), nn.Linear(8, 40)).double()
    narrow = copy.deepcopy(wide)
    for parameter in narrow[2].parameters():
        parameter.data = parameter.data[kept]
    before = wide[2].weight.detach().clone()
    all_signs = torch.zeros(40, 2, dtype=torch.int64).index_copy(0, torch.tensor(kept), signs)
    batches = torch.rand(5, 16, 2, dtype=torch.float64)
    constraints = mf.MonotoneConstraint(wide, all_signs), mf.MonotoneConstraint(narrow, signs)
    for constraint in constraints:
        optimizer = mf.PrimalDual(torch.optim.SGD(constraint.model.parameters(), 0.1), constraint)
        for x in batches:
            step(optimizer, x)
    torch.testing.assert_close(*[(constraint.mu, constraint.t) for constraint in constraints])
    torch.testing.assert_close(wide[2].weight[kept], narrow[2].weight)
    assert (wide[2].weight != before).any(1).nonzero().flatten().tolist() == kept
