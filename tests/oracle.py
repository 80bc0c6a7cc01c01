"""Seeded networks, and what float64 autograd says about them. Uses nothing from monofast."""

import contextlib
import copy
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

# Half precision: the result's own rounding, and on tensor cores one more per layer.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
# How far a unit must be from its kink, relative to its layer's typical value, so that the order of
# a sum cannot change its mask. Half precision sums in float32, but there the order can also decide
# how a value is rounded.
CLEARANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 1e-3, torch.float16: 2e-4}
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


class TooFewClearRowsError(Exception):
    """Nearly every row has a unit near its kink, as can happen with one input and no biases."""


def clear_rows(model, rows, dtype):
    """Distinct random rows on which the sequential `model` has the same masks in any arithmetic."""
    clear = torch.empty(0, model[0].in_features, dtype=torch.float64)
    for _ in range(12):
        x = torch.randn(rows + rows // 4 + 32, clear.shape[1]).to(dtype).double()
        clear = torch.cat([clear, x[_is_clear(model, x, dtype)]])
        _, first = np.unique(clear.numpy(), axis=0, return_index=True)
        clear = clear[np.sort(first)]
        if len(clear) >= rows:
            return clear[:rows].to(dtype)
    raise TooFewClearRowsError(f"found {len(clear)} of {rows}")


@torch.no_grad()
def _is_clear(model, x, dtype):
    """For each row, whether every unit is well on one side of its kink, however it is rounded.

    A clearance that covered half precision's worst case would leave almost no rows of a wide
    network. So this does the rounding, in each way that a backend does it.
    """

    def rounded(values):
        return values.to(dtype).double()

    def unrounded(values):
        return values

    # How each arithmetic rounds the parameters, the pre-activations and the activations.
    arithmetics = [(unrounded, unrounded, unrounded)]  # the CPU kernels
    if dtype.itemsize == 2:
        arithmetics += [(unrounded, unrounded, rounded), (rounded,) * 3]  # CUDA's, and PyTorch

    values, clear = [x] * len(arithmetics), torch.ones(len(x), dtype=torch.bool)
    for layer in model:
        if isinstance(layer, nn.Linear):
            parameters = [parameter.cpu().double() for parameter in layer.parameters()]
            values = [
                round_sum(nn.functional.linear(value, *map(round_parameter, parameters)))
                for value, (round_parameter, round_sum, _) in zip(values, arithmetics, strict=True)
            ]
            continue
        z = torch.stack(values)
        least = CLEARANCE[dtype] * z.square().mean().sqrt()
        # An exact zero comes from closed units below.
        clear &= ((z > least).all(0) | (z < -least).all(0) | (z == 0).all(0)).all(1)
        values = [round_(y) for y, (*_, round_) in zip(layer(z), arithmetics, strict=True)]
    return clear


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


def assert_matches(actual, expected, dtype, atol=0.0):
    """Compares a tensor, or each tensor of a list on its own, in the norm and in every element.

    The error is relative, to within `TOLERANCE[dtype]`. A result that can cancel to nearly zero
    also needs `atol`, the error that any element may have: a number, or a tensor like the result,
    or a list of those.
    """
    if isinstance(actual, torch.Tensor):
        actual, expected = [actual], [expected]
    assert [a.shape for a in actual] == [e.shape for e in expected]
    atols = atol if isinstance(atol, list) else [atol] * len(actual)
    for index, (*pair, absolute) in enumerate(zip(actual, expected, atols, strict=True)):
        problem = _mismatch(*(t.detach().cpu().double() for t in pair), TOLERANCE[dtype], absolute)
        assert not problem, f"tensor {index} of shape {list(pair[0].shape)}: {problem}"


def _mismatch(actual, expected, rtol, atol):
    if torch.equal(actual, expected):
        return None
    # An infinity must be matched exactly, and must not make the bounds infinite.
    error = (actual - expected).where(actual != expected, 0).abs()
    size = expected.nan_to_num(posinf=0, neginf=0).abs()
    atol = torch.as_tensor(atol, dtype=torch.float64).expand_as(size)
    relative = rtol * size.norm().item()
    allowed = max(relative, atol.norm().item())
    if not error.norm() <= allowed:
        return f"the error has norm {error.norm():.2e}, over {allowed:.2e}"

    # A few wrong elements of a large tensor hardly move its norm, so each may have only three times
    # the error that the norm allows on average. The zeros from closed units do not count in that.
    average = relative / max(size.count_nonzero().item(), 1) ** 0.5
    excess = error - rtol * size - 3 * atol.clamp(min=average)
    if excess.max() > 0:
        at = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape)))
        return f"element {at} is {actual[at]:.6e}, and not {expected[at]:.6e}"
    return None


class SquaredTerms(nn.Sequential):
    """`twin` with its parameters squared, and its derivatives squared and fixed as they are at `x`.

    Every result of `twin` is a sum of products. Given squared inputs and upstream gradients, this
    network gives the sum of their squares, from which `atol` tells how exact that result can be.
    """

    def __init__(self, twin, x):
        super().__init__()
        with torch.no_grad():
            for layer in twin:
                if isinstance(layer, nn.Linear):
                    self.append(_squared(layer))
                else:
                    negative_slope = getattr(layer, "negative_slope", 0.0)
                    self.append(_Scale(torch.where(x > 0, 1.0, negative_slope**2)))
                x = layer(x)
        self.rows = len(x)

    def partials(self):
        """`[rows, outputs, inputs]`. A product of matrices is quicker than autograd's loop."""
        product = self[-1].weight.expand(self.rows, -1, -1)
        for layer in reversed(list(self)[:-1]):
            is_linear = isinstance(layer, nn.Linear)
            product = product @ layer.weight if is_linear else product * layer.factors[:, None]
        return product


def _squared(linear):
    result = nn.Linear(1, 1, bias=linear.bias is not None, device="meta")
    for name, parameter in linear.named_parameters():
        setattr(result, name, nn.Parameter(parameter.square(), parameter.requires_grad))
    return result


class _Scale(nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def forward(self, x):
        return x * self.factors


def atol(squared_terms, dtype):
    """The absolute tolerances for results whose terms have these sums of squares.

    Rounding errors scale with a sum's terms, even if they cancel. A sum that does not cancel is
    about as large as the root of those squares, so there the relative tolerance is the wider one.
    """
    return [TOLERANCE[dtype] / 2 * squares.detach().sqrt() for squares in squared_terms]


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
        for _ in range(10):
            model = mlp(*self.widths, slopes=self.slopes, bias=self.bias).to(dtype)
            with contextlib.suppress(TooFewClearRowsError):
                x, twin = clear_rows(model, self.rows, dtype), exact(model)
                return kind(*model).to(device), x.to(device), twin, x.double().clone()
        raise TooFewClearRowsError(f"in ten networks for {self}")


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
