import pytest
import torch
from torch import nn

import monofast as mf
from tests import backends, oracle


def layers():
    hooked = nn.Linear(6, 6)
    hooked.register_forward_hook(lambda _, x, y: 2 * y)
    return [
        nn.LeakyReLU(0.2),
        nn.Linear(4, 6),
        nn.Sequential(nn.ReLU(), nn.Dropout(0.5), nn.Linear(6, 6), nn.BatchNorm1d(6)),
        nn.ReLU(inplace=True),
        hooked,
        nn.Linear(6, 2),
        nn.ReLU(),
        nn.Sigmoid(),
    ]


@pytest.mark.parametrize("training", [True, False])
def test_it_is_a_sequential_whatever_its_layers(device, training):
    plain, fused = (
        kind(*layers()).to(device, torch.float64) for kind in (nn.Sequential, mf.FusedMLP)
    )
    fused.load_state_dict(plain.state_dict())
    x = torch.randn(20, 4, dtype=torch.float64, device=device, requires_grad=True)

    def results(model):
        torch.manual_seed(1)
        y = model.train(training)(x)
        return [y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])]

    with backends.assert_runs(device, backends.network_kernels("mlp", [4, 6], x.dtype, device)):
        actual = results(fused)
    # In training, batch norm cancels the bias before it. Its gradient is then only the rounding
    # error of 20 terms near 1.
    oracle.assert_matches(actual, results(plain), torch.float64, atol=1e-13)


@pytest.mark.parametrize("shape", [(4,), (2, 3, 4), (0, 4)])
def test_leading_dimensions_and_an_output_edited_in_place(shape):
    plain = oracle.mlp(4, 6, 2)
    x = torch.randn(shape, requires_grad=True)
    outputs = [model(x).mul_(2) for model in (mf.FusedMLP(*plain), plain)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))


@pytest.mark.kernels
def test_a_plain_chain_is_one_autograd_node():
    y = oracle.mlp(4, 6, 6, 2, kind=mf.FusedMLP)(torch.randn(3, 4))
    parents = {type(node).__name__ for node, _ in y.grad_fn.next_functions if node is not None}
    assert parents == {"AccumulateGrad"}
