"""What the CUDA kernels do differently from the CPU's. The shared grid is in tests/ops."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import monofast as mf
from tests import backends, oracle
from tests.cuda import exact
from tests.cuda.training import Trainer, assert_same_training

# Widths, rows, features and negative slope. Each reaches a different plan or path.
PROBLEMS = {
    "several tall tiles per block": ([7, 24, 17, 1], 2500, [0, 6], 0.0),
    "from the features": ([8, 50, 33, 20], 150, [5, 2], -1.0),
    "squares of gradients, odd blocks": ([16, 100, 128, 2], 270, [1, 3, 15], 0.0),
    "widest hidden layers": ([9, 256, 200, 1], 70, [8], 0.0),
    "wide inputs, all constrained": ([276, 32, 16, 1], 100, list(range(276)), 0.0),
    "more than a block of starts": ([20, 40, 18], 33, list(range(19)), 0.0),
}


@pytest.mark.parametrize("problem", PROBLEMS)
def test_small_integers_come_out_exactly(device, arithmetic, problem):
    exact.Network(*PROBLEMS[problem]).check(arithmetic, device)


@pytest.mark.parametrize("switch", ["fp32_precision", "allow_tf32"])
def test_float32_is_true_unless_tf32_is_allowed(device, precision, switch):
    x = torch.full((40, 1), 1 + 2**-11 + 2**-20, device=device)
    weights = [torch.ones(1, 1, device=device)] * 2
    assert torch.equal(mf.ops.fused_mlp(x, weights), x)
    value = "tf32" if switch == "fp32_precision" else True
    setattr(torch.backends.cuda.matmul, switch, value)
    assert torch.equal(mf.ops.fused_mlp(x, weights), torch.full_like(x, 1 + 2**-10))


def test_training_repeats_bit_for_bit(device):
    rows = 3001 if device == "cpu" else 300_001
    torch.use_deterministic_algorithms(True)
    try:
        states = [Trainer(device, rows=rows).state_after(2) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_compiled_step_is_one_graph_and_runs_the_kernels(device, dynamic):
    torch.compiler.reset()
    eager, compiled = Trainer(device), Trainer(device)
    backend = CompileCounterWithBackend("aot_eager")
    compiled.loss = torch.compile(compiled.loss, backend=backend, fullgraph=True, dynamic=dynamic)
    assert_same_training(compiled.state_after(1), eager.state_after(1))
    code = backend.graphs[0].print_readable(print_output=False)
    assert all(f"monofast.{job}_forward" in code for job in ("mlp", "switch", "lagrangian"))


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
    with backends.assert_runs(device, backends.both_passes("hinge")):
        actual = oracle.gradients(mf.monotone_hinge(model, x, signs, t), seeds, model.parameters())
    expected = oracle.gradients(oracle.hinge(twin, x64, signs, t), seeds, twin.parameters())
    oracle.assert_matches(actual, expected, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tensors_at_any_alignment(device, dtype):
    shapes = [(50, 16), (32, 16), (8, 32), (32,), (50, 8)]
    tensors = [torch.randn(shape).to(device, dtype) for shape in shapes]
    results = []
    for x, first, second, bias, upstream in (tensors, map(exact.shifted, tensors)):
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
    with backends.assert_runs(device, {"partials_forward"} if fused else ()):
        partials = mf.input_partials(model, x, [0])
    oracle.assert_matches(partials, oracle.partials(twin, x64)[..., :1], dtype)
