"""Helpers that the tests of the switch layers share."""

import pytest
import torch

MATRIX = [[1, 0, -1, 0], [-1, 1, 0, 0], [1, 0, -1, 0]]


@torch.no_grad()
def scrambled(model, scale=1.0):
    for parameter in model.parameters():
        parameter.normal_(0, scale)
    return model


@torch.no_grad()
def assert_ordered(model, x, step=1.0):
    """Moving any one feature up moves each output the declared way, with no tolerance."""
    before = model(x)
    assert before.isfinite().all()
    for feature, signs in enumerate(torch.tensor(model.monotone, device=x.device).T):
        moved = x.clone()
        moved[:, feature] += step * (1 + torch.rand_like(x[:, 0]))
        assert ((model(moved) - before) * signs >= 0).all(), feature


def assert_keeps_scale(model, n_in, size=1.0):
    """Output and input gradient are within a factor of 10 of the input and the output gradient."""
    for correlation in (0.0, 0.5, 1.0):
        x = correlation**0.5 * torch.randn(64, 1) + (1 - correlation) ** 0.5 * torch.randn(64, n_in)
        x = (x * size).requires_grad_()
        y = model(x)
        upstream = torch.randn_like(y)
        (gradient,) = torch.autograd.grad(y, x, upstream)
        assert 0.1 < y.std(0).mean() / size < 10, correlation
        assert 0.1 < gradient.norm() / upstream.norm() < 10, correlation


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))
