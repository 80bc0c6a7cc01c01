"""What the CUDA kernels do differently from the CPU's. The shared grid is in tests/ops."""

import pytest
import torch

import monofast as mf
from tests import oracle
from tests.cuda import exact

ARITHMETICS = {
    "fma": (torch.float32, "ieee"),
    "tf32": (torch.float32, "tf32"),
    "bfloat16": (torch.bfloat16, "ieee"),
    "float16": (torch.float16, "ieee"),
}
# Widths, rows, features and slope. Each reaches a different plan or path.
PROBLEMS = {
    "several tall tiles per block": ([7, 24, 17, 1], 2500, [0, 6], 0.0),
    "from the features": ([8, 50, 33, 20], 150, [5, 2], -1.0),
    "squares of gradients, odd blocks": ([16, 100, 128, 2], 270, [1, 3, 15], 0.0),
    "widest hidden layers": ([9, 256, 200, 1], 70, [8], 0.0),
    "wide inputs, all constrained": ([276, 32, 16, 1], 100, list(range(276)), 0.0),
    "more than a block of sources": ([20, 40, 18], 33, list(range(19)), 0.0),
}


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_small_integers_come_out_exactly(device, precision, problem, arithmetic):
    dtype, name = ARITHMETICS[arithmetic]
    precision(name)
    exact.Problem(*PROBLEMS[problem]).check(dtype, device)


def test_float32_is_true_unless_tf32_is_allowed(device, precision):
    x = torch.full((40, 1), 1 + 2**-11 + 2**-20, device=device)
    weights = [torch.ones(1, 1, device=device)] * 2
    assert torch.equal(mf.ops.fused_mlp(x, weights), x)
    precision("tf32")
    assert torch.equal(mf.ops.fused_mlp(x, weights), torch.full_like(x, 1 + 2**-10))


@pytest.mark.parametrize(
    ("upstream", "rows", "scale"), [(2.0**-14, 4096, 4), (2.0**21, 16, 1 / 16)]
)
def test_float16_keeps_tiny_and_huge_seeds(device, upstream, rows, scale):
    """The seeds, upstream / rows, are outside float16's range; `scale` keeps the results in it."""
    case = oracle.Case([4, 16, 16, 1], rows, bias=False)
    model, x, twin, x64 = case.build(torch.float16, device)
    for parameter in [*model.parameters(), *twin.parameters()]:
        parameter.data *= scale
    signs, t = [[1, 0, -1, 0]], 1e4
    seeds = torch.full((2,), upstream)
    actual = oracle.gradients(mf.monotone_hinge(model, x, signs, t), seeds, model.parameters())
    expected = oracle.gradients(oracle.hinge(twin, x64, signs, t), seeds, twin.parameters())
    oracle.assert_matches(actual, expected, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tensors_at_any_alignment(device, dtype):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    shapes = [(50, 16), (32, 16), (8, 32), (32,), (50, 8)]
    tensors = [torch.randn(shape).to(device, dtype) for shape in shapes]
    results = []
    for x, first, second, bias, upstream in (tensors, map(shifted, tensors)):
        inputs = [tensor.requires_grad_() for tensor in (x, first, second, bias)]
        y = mf.ops.fused_mlp(x, [first, second], [bias, None])
        partials = mf.ops.input_partials(x, [first, second], [bias, None])
        results.append([y, partials, *torch.autograd.grad(y, inputs, upstream)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("widths", "dtype", "fused"),
    [
        ((64, 128, 128, 128, 1), torch.float32, True),
        ((276, 128, 128, 1), torch.bfloat16, True),
        ((4, *[8] * 15, 1), torch.float32, True),
        ((4, *[8] * 16, 1), torch.float32, False),
        ((4, 1024, 1), torch.float32, False),
        ((4000, 8, 1), torch.float32, False),
        ((4, 8, 1), torch.float64, False),
    ],
)
def test_what_does_not_fit_gets_the_closed_form(device, widths, dtype, fused):
    model, x, twin, x64 = oracle.Case(list(widths), 5).build(dtype, device)
    assert (mf.ops.backend.pick("partials_forward", x, (), widths, 1) is not None) == fused
    partials = mf.input_partials(model, x, [0])
    oracle.assert_matches(partials, oracle.partials(twin, x64)[..., :1], dtype)
