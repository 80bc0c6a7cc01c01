"""Problems in small integers, on which every arithmetic must agree with float64 bit for bit."""

import itertools

import pytest
import torch

import monofast as mf
from tests import backends, oracle
from tests.ops.switches import formula


def network(widths, negative_slope=0.0):
    """About three weights of ±1 per unit, so that values stay within bfloat16's 8 bits."""
    model = oracle.mlp(*widths, slopes=[negative_slope] * len(widths)).double()
    for layer, (n_in, n_out) in zip(model[::2], itertools.pairwise(widths), strict=True):
        kept = torch.rand(n_out, n_in) < 3 / min(max(n_in, n_out), 4 * min(n_in, n_out))
        layer.weight.data = (kept * (2 * torch.randint(2, (n_out, n_in)) - 1)).double()
        layer.bias.data = torch.randint(-1, 2, (n_out,)).double()
    return model


def integers(*shape):
    return torch.randint(-1, 2, shape).double()


def shifted(tensor):
    """A copy that starts one element after an aligned address."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def require_fused(kernel, x, widths, n_features=0):
    if mf.ops.backend.select_backend(kernel, x, (), widths, n_features):
        return
    if x.is_cuda and torch.cuda.get_device_capability() not in [(8, 0), (9, 0)]:
        pytest.skip("needs more shared memory than this card has")
    raise RuntimeError(f"{kernel} does not take {widths}")


class Problem:
    def check(self, dtype, device):
        with backends.assert_runs(device, self.kernels(dtype, device)):
            results = self.solve(dtype, device)
        for actual, expected in zip(results, self.expected, strict=True):
            # Only a mean over rows is rounded, once, in float32.
            rtol = 1e-6 if actual.dtype == torch.float32 else 0
            expected = expected.to(actual.dtype)
            torch.testing.assert_close(actual.cpu(), expected, rtol=rtol, atol=1e-4)

    def with_gradients(self, results, inputs):
        found = [result.detach() for result in results]
        for result, upstream in zip(results, self.upstreams, strict=True):
            found += oracle.gradients(result, upstream, inputs)
        return found


class Network(Problem):
    """Every network job on one model, and autograd's answers."""

    def __init__(self, widths, rows, features, negative_slope=0.0):
        self.twin, self.x, self.features = (
            network(widths, negative_slope),
            integers(rows, widths[0]),
            features,
        )
        self.widths = tuple(widths)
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
        self.expected = self.with_gradients(results, [x, *self.twin.parameters()])

    def kernels(self, dtype, device):
        mlp = backends.network_kernels("mlp", self.widths, dtype, device)
        return mlp | backends.both_passes("partials") | backends.both_passes("hinge")

    def solve(self, dtype, device):
        model = oracle.exact(self.twin).to(device, dtype)
        x = self.x.to(device, dtype).requires_grad_()
        require_fused("hinge_forward", x, self.widths, len(self.features))
        results = [
            mf.FusedMLP(*model)(x),
            mf.input_partials(model, x, self.features),
            mf.monotone_hinge(model, x, self.signs, -0.5),
        ]
        return self.with_gradients(results, [x, *model.parameters()])


class Layer(Problem):
    """A sign switch with ReLU, and the answers of the published formula."""

    def __init__(self, rows, n_in, n_out, switch):
        self.inputs = [integers(rows, n_in), integers(n_out, n_in), integers(n_out)]
        self.switch, self.upstreams = switch, [integers(rows, n_out)]
        self.expected = self.run(formula, torch.float64, "cpu")

    def kernels(self, dtype, device):
        return backends.both_passes("switch")

    def solve(self, dtype, device):
        x, weight, _ = self.inputs
        require_fused("switch_forward", x.to(device, dtype), weight.shape[::-1])
        return self.run(mf.switch_linear, dtype, device)

    def run(self, function, dtype, device):
        inputs = [t.to(device, dtype, copy=True).requires_grad_() for t in self.inputs]
        return self.with_gradients([function(*inputs, "relu", self.switch)], inputs)
