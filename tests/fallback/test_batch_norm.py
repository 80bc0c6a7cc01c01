"""Batch norm is probed with its running statistics, and differentiated through the batch's."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.fallback.models import Model, constrain, gradients, hinge, mlp


def normalised():
    model = mlp(2, nn.BatchNorm1d(8)).double()
    model(3 * torch.randn(32, 2, dtype=torch.float64))  # This moves the running statistics.
    return model, torch.rand(16, 2, dtype=torch.float64)


def hinge_of(function, probes):
    probes = probes.clone().requires_grad_()
    (partials,) = torch.autograd.grad(function(probes).sum(), probes, create_graph=True)
    return (1 - partials[:, 0]).relu().mean()


def test_the_gradient_is_that_of_batch_renormalisation():
    (model, x), probes = normalised(), torch.rand(8, 2, dtype=torch.float64)
    found = hinge(constrain(model, bounds=(0, 1), t=1.0), x, probes)

    first, norm, *rest = model
    mean, deviation = first(x).mean(0), (first(x).var(0, correction=0) + norm.eps).sqrt()
    running = (norm.running_var + norm.eps).sqrt()
    r, d = (deviation / running).detach(), ((mean - norm.running_mean) / running).detach()

    def renormalised(rows):  # These are the equations of Ioffe (2017), without the clipping.
        z = (first(rows) - mean) / deviation * r + d
        return nn.Sequential(*rest)(z * norm.weight + norm.bias)

    assert_close(gradients(found, model), gradients(hinge_of(renormalised, probes), model))
    assert_close(found, hinge_of(model.eval(), probes))


def test_a_frozen_batch_norm_is_a_constant_map():
    model, x = normalised()
    model[1].eval()
    found = hinge(constrain(model, bounds=(0, 1), t=1.0), x, x)
    assert_close(gradients(found, model), gradients(hinge_of(model, x), model))


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_shift_that_training_normalises_away_gets_no_gradient(kind):
    layers = nn.Sequential(nn.Conv1d(2, 4, 1), kind(4, track_running_stats=True), nn.Tanh())
    model = Model(lambda m, x: m.layers(x.mT).sum((1, 2)), layers=layers).double()
    found = hinge(constrain(model, t=10.0), torch.rand(8, 3, 2, dtype=torch.float64))
    weight, bias, *_ = gradients(found, model)
    assert bias.abs().max() < 1e-12 and weight.abs().max() > 1e-3


def test_probing_leaves_the_statistics_and_the_mode_alone():
    model, x = normalised()
    before = copy.deepcopy(model.state_dict())
    constrain(model)(x).backward()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layer"])
@pytest.mark.torchscript
def test_a_scripted_batch_norm_in_training_is_refused(whole):
    model, x = normalised()
    if whole:
        model = torch.jit.script(model)
    else:
        model[1] = torch.jit.script(model[1])
    with pytest.raises(ValueError, match=r"layer '1' .* TorchScript.* before you script it"):
        constrain(model)(x)
    assert constrain(model.eval())(x).isfinite()


def test_a_quantisers_observer_does_not_see_the_probes():
    quantiser = torch.ao.quantization.FakeQuantize()
    model, x = mlp(2, quantiser), torch.rand(16, 2)
    model(x)
    before = copy.deepcopy(model.state_dict())
    found = constrain(model)(10 * x)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    quantiser.disable_observer()
    assert_close(found, constrain(model)(10 * x))
