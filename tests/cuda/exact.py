"""Networks of small integers, on which every arithmetic must agree with float64 bit for bit."""

import itertools

import torch
from torch import nn

import monofast as mf
from tests import oracle


def network(widths, slope=0.0):
    """About three weights of ±1 per unit, so that values stay within bfloat16's 8 bits."""
    model = oracle.mlp(*widths, slopes=[slope] * len(widths)).double()
    for layer, (n_in, n_out) in zip(model[::2], itertools.pairwise(widths), strict=True):
        kept = torch.rand(n_out, n_in) < 3 / min(max(n_in, n_out), 4 * min(n_in, n_out))
        layer.weight.data = (kept * (2 * torch.randint(2, (n_out, n_in)) - 1)).double()
        layer.bias.data = torch.randint(-1, 2, (n_out,)).double()
    return model


def integers(*shape):
    return torch.randint(-1, 2, shape).double()


class Problem:
    """Every network job on one model, and autograd's answers."""

    def __init__(self, widths, rows, features, slope=0.0):
        self.twin, self.x, self.features = (
            network(widths, slope),
            integers(rows, widths[0]),
            features,
        )
        self.signs = torch.zeros(widths[-1], widths[0], dtype=torch.long)
        self.signs[:, features] = 2 * torch.randint(2, (widths[-1], len(features))) - 1
        self.upstreams = [
            integers(rows, widths[-1]),
            integers(rows, widths[-1], len(features)) * integers(rows, 1, 1),
            integers(widths[-1] * len(features)) * rows,  # undoes the mean
        ]
        x = self.x.clone().requires_grad_()
        results = [
            self.twin(x),
            oracle.partials(self.twin, x)[..., features],
            oracle.hinge(self.twin, x, self.signs, -0.5),
        ]
        self.expected = self._with_gradients(results, x, self.twin)

    def solve(self, dtype, device):
        model = oracle.exact(self.twin).to(device, dtype)
        x = self.x.to(device, dtype).requires_grad_()
        assert mf.ops.backend.pick("mlp_forward", x, (), (x.shape[1], 8, 1)), "no kernels here"
        results = [
            mf.FusedMLP(*model)(x),
            mf.input_partials(model, x, self.features),
            mf.monotone_hinge(model, x, self.signs, -0.5),
        ]
        return self._with_gradients(results, x, model)

    def check(self, dtype, device):
        for actual, expected in zip(self.solve(dtype, device), self.expected, strict=True):
            # Only a mean over rows is rounded, once, in float32.
            rtol = 1e-6 if actual.dtype == torch.float32 else 0
            expected = expected.to(actual.dtype)
            torch.testing.assert_close(actual.cpu(), expected, rtol=rtol, atol=1e-4)

    def _with_gradients(self, results, x, model: nn.Module):
        found = [result.detach() for result in results]
        for result, upstream in zip(results, self.upstreams, strict=True):
            found += oracle.gradients(result, upstream, [x, *model.parameters()])
        return found
