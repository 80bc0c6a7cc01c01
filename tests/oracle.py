"""Seeded networks, and what float64 autograd says about them. Uses nothing from monofast."""

import copy
import itertools
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn

# Half precision: the result's own rounding, and on tensor cores one more per layer.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
# How far from a kink, relative to a layer's typical value, rounding cannot change a mask.
CLEARANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
DTYPES = list(TOLERANCE)


def mlp(*widths, slopes=None, bias=True, kind=nn.Sequential):
    """A network whose values and partials stay near 1 at any depth."""
    layers = []
    for index, (n_in, n_out) in enumerate(itertools.pairwise(widths)):
        layers.append(nn.Linear(n_in, n_out, bias=bias if isinstance(bias, bool) else bias[index]))
        nn.init.kaiming_normal_(layers[-1].weight)
        slope = slopes[index] if slopes and index < len(slopes) else 0.0
        layers.append(nn.ReLU() if slope == 0 else nn.LeakyReLU(slope))
    return kind(*layers[:-1])


def exact(model):
    """A float64 copy on the CPU."""
    return copy.deepcopy(model).to("cpu", torch.float64)


def clear_rows(model, rows, dtype):
    """Random rows on which no unit of the sequential `model` is near its kink."""
    x = values = torch.randn(8 * rows + 64, model[0].in_features).to(dtype).double()
    distance = torch.full((len(x),), torch.inf)
    with torch.no_grad():
        for layer in exact(model):
            if not isinstance(layer, nn.Linear):
                # An exact zero comes from closed units below, and is zero in any precision.
                relative = (values.abs() / values.square().mean().sqrt()).where(values != 0, 1)
                distance = distance.minimum(relative.amin(1))
            values = layer(values)
    clear = x[distance > CLEARANCE[dtype]]
    if len(clear) == 0:
        clear = x[distance.argmax()][None]
    return clear[torch.arange(rows) % len(clear)].to(dtype)


def partials(model, x):
    """`[rows, outputs, inputs]`, differentiable again."""
    x = x if x.requires_grad else x.clone().requires_grad_()
    y = model(x).reshape(len(x), -1)
    rows = [torch.autograd.grad(column.sum(), x, create_graph=True)[0] for column in y.T]
    return torch.stack(rows, 1)


def signed_partials(model, x, signs):
    """`[rows, constraints]`, for a matrix `[outputs, inputs]` of signs."""
    signs = torch.as_tensor(signs)
    return (partials(model, x) * signs)[:, signs != 0]


def hinge(model, x, signs, t):
    return (t - signed_partials(model, x, signs)).relu().mean(0)


def gradients(result, upstream, inputs):
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    upstream = upstream.to(result.device, result.dtype)
    return torch.autograd.grad(result, inputs, upstream, materialize_grads=True)


def assert_matches(actual, expected, dtype):
    """Relative error in the norm, for one tensor or for a list of them taken together."""
    if isinstance(actual, torch.Tensor):
        actual, expected = [actual], [expected]
    assert [a.shape for a in actual] == [e.shape for e in expected]
    actual, expected = (
        torch.cat([t.detach().cpu().double().flatten() for t in side])
        for side in (actual, expected)
    )
    error, size = (actual - expected).norm(), expected.norm()
    assert error <= TOLERANCE[dtype] * size, f"relative error {error / size:.2e}"


@dataclass
class Case:
    widths: list
    rows: int
    slopes: tuple = ()
    bias: list | bool = True
    seed: int = 0

    def build(self, dtype, device, kind=nn.Sequential):
        """The model and rows under test, then their float64 twins."""
        torch.manual_seed(self.seed)
        model = mlp(*self.widths, slopes=self.slopes, bias=self.bias).to(dtype)
        x = clear_rows(model, self.rows, dtype)
        twin = exact(model)
        return kind(*model).to(device), x.to(device), twin, x.double().clone()


@st.composite
def cases(draw):
    width = st.one_of(st.integers(1, 72), st.sampled_from([16, 32, 64, 65, 100, 128, 129]))
    hidden = draw(st.lists(width, max_size=4))
    return Case(
        widths=[draw(st.integers(1, 40)), *hidden, draw(st.sampled_from([1, 1, 2, 3, 9]))],
        rows=draw(st.one_of(st.integers(1, 70), st.sampled_from([64, 128, 129, 333]))),
        slopes=tuple(draw(st.sampled_from([0.0, 0.0, 0.0, 0.1, -0.3, 1.0])) for _ in hidden),
        bias=[draw(st.booleans()) for _ in range(len(hidden) + 1)],
        seed=draw(st.integers(0, 999)),
    )


# Shapes that cross the kernels' own boundaries: panels, mask words, tall tiles and many tasks.
LARGE_CASES = [
    Case([28, 64, 64, 64, 1], 1500),
    Case([276, 32, 16, 1], 300),
    Case([20, 200, 300, 130, 2], 530),
    Case([5, 96, 96, 70], 150),
    Case([6, *[24] * 11, 1], 100),
    Case([4, 8, 1], 40000),
]
