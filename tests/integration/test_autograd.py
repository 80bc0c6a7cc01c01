"""Activation checkpointing, `torch.func`, second derivatives and the modes without gradients."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import monofast as mf
from tests import oracle
from tests.integration.subjects import (
    CONSTRAINTS,
    LAYERS,
    PENALTIES,
    SIGNS,
    Subject,
    active_constraint,
    assert_all_match,
    assert_identical,
    batches,
    dual_state,
    every_subject,
    outcome,
    twins,
)

stateless_subjects = pytest.mark.parametrize("name", [*PENALTIES, *LAYERS])
CHECKPOINTS = {
    "plain": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
        ),
    },
}


@every_subject
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_recomputation_repeats_the_pass_and_counts_it_once(name, kind):
    subject, plain = twins(name)
    first, second = (subject.rows(rows).requires_grad_() for rows in (9, 14))
    loss = checkpoint(subject, first, **CHECKPOINTS[kind]) + subject(second)
    assert_all_match(outcome(subject, loss), outcome(plain, plain(first) + plain(second)))


class Checkpointed(nn.Module):
    """A model whose training mode differs from its deployed one."""

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())
        self.out, self.checkpoints = nn.Linear(8, 1), False

    def forward(self, x):
        if self.checkpoints:
            return self.out(checkpoint(self.block, x, use_reentrant=False))
        return self.out(self.block(x))


@pytest.mark.parametrize("place", ["inside", "around", "both"])
@pytest.mark.parametrize("probe_first", [True, False])
def test_recomputation_finds_the_mode_of_the_first_pass(place, probe_first):
    model, x = Checkpointed().double(), batches(1, dtype=torch.float64)[0].requires_grad_()
    model.block[1].momentum = 1.0  # so that a recomputed training pass writes the same statistics
    plain = copy.deepcopy(model)
    model.checkpoints = place != "around"
    if place != "inside" and probe_first:
        model(x), plain(x)

    def loss(model, x):
        parts = [lambda: model(x).square().mean(), lambda: mf.input_partials(model, x).exp().sum()]
        return sum(part() for part in (parts[::-1] if probe_first else parts))

    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        wrapped = each is model and place != "inside"
        value = checkpoint(loss, each, x, use_reentrant=False) if wrapped else loss(each, x)
        results.append([value, torch.autograd.grad(value, [x, *each.parameters()])])
    assert_all_match(*results, torch.float64)
    assert all(module.training for module in model.modules())


def test_what_a_checkpoint_in_the_model_cannot_do_raises():
    model = Checkpointed()
    model.checkpoints = True
    hinge = mf.monotone_hinge(model, batches(1)[0], SIGNS).sum()
    with pytest.raises(RuntimeError, match="create_graph=True cannot pass"):
        torch.autograd.grad(hinge, model.out.weight, create_graph=True)
    model.block[0].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hinge.backward()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(1, 4, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        self.used_cudnn = torch.backends.cudnn.enabled
        return self.cell(x[..., None])[0][:, -1, 0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_model_is_probed_without_cudnn(kind):
    """cuDNN has no backward pass in evaluation mode, and no second derivative in any."""
    model, x = Recurrent(kind), batches(1)[0]
    twin = oracle.exact(model).eval()
    hinge, expected = (
        mf.monotone_hinge(model, x, SIGNS, 1),
        oracle.hinge(twin, x.double(), [SIGNS], 1),
    )
    assert not model.used_cudnn and torch.backends.cudnn.enabled
    upstream = torch.ones(2)
    assert_all_match(
        [hinge, oracle.gradients(hinge, upstream, model.parameters())],
        [expected, oracle.gradients(expected, upstream, twin.parameters())],
    )


@stateless_subjects
def test_gradients_per_batch_by_vmap_and_grad(name):
    subject = Subject(name)
    stacked = subject.rows(12).view(3, 4, -1)
    parameters = {key: p.detach() for key, p in subject.named_parameters()}
    grad = torch.func.grad(lambda parameters, x: torch.func.functional_call(subject, parameters, x))
    found = torch.vmap(grad, (None, 0))(parameters, stacked)
    for i, x in enumerate(stacked):
        expected = torch.autograd.grad(subject(x), list(subject.parameters()))
        assert_all_match([[g[i] for g in found.values()]], [expected])
        assert_all_match([list(grad(parameters, x).values())], [expected])


@pytest.mark.parametrize("name", CONSTRAINTS)
@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_a_constraint_refuses_torch_func(name, transform):
    with pytest.raises(RuntimeError, match="monotone_hinge, which has no state"):
        transform(Subject(name))(batches(2))


@every_subject
def test_second_derivatives_match_finite_differences(name):
    subject = Subject(name).double()
    x, parameters = subject.rows(9).double(), list(subject.parameters())
    direction = [torch.randn_like(p) for p in parameters]
    grads = torch.autograd.grad(subject(x), parameters, create_graph=True)
    along = sum((grad * step).sum() for grad, step in zip(grads, direction, strict=True))
    found = torch.autograd.grad(along, parameters, materialize_grads=True)

    def gradient_after(distance):
        for parameter, step in zip(parameters, direction, strict=True):
            parameter.data += distance * step
        return torch.autograd.grad(subject(x), parameters)

    ahead, behind = gradient_after(1e-6), gradient_after(-2e-6)
    assert_all_match([found], [[(a - b) / 2e-6 for a, b in zip(ahead, behind, strict=True)]])


@every_subject
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gives_the_value_and_leaves_training_alone(name, mode):
    subject, undisturbed = twins(name)
    x, other = subject.rows(9), 5 * subject.rows(7)
    expected, loss = subject(other), subject(x)
    with mode():
        value = subject(other.clone())
    assert not value.requires_grad
    assert_all_match([value], [expected])
    assert_all_match(outcome(subject, loss), outcome(undisturbed, undisturbed(x)))


def test_a_constraint_built_in_inference_mode_trains():
    subject, expected = twins("constraint-fused")
    with torch.inference_mode():
        subject.constraint = active_constraint(subject.model)
    x = subject.rows(9)
    outcome(subject, subject(x)), outcome(expected, expected(x))
    assert_identical(dual_state(subject.constraint), dual_state(expected.constraint))


@every_subject
@pytest.mark.kernels
def test_a_weight_edited_between_the_passes_is_detected(name):
    subject = Subject(name)
    loss = subject(subject.rows(9).requires_grad_())
    with torch.no_grad():
        [p for p in subject.parameters() if p.ndim == 2][-1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
