"""The sign switch's fused and GEMM paths. The shared grid is in tests/ops."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import monofast as mf
from tests.cuda import exact
from tests.ops.switches import ACTIVATIONS, SWITCHES, check, layer

# (rows, in, out)
FUSED = {
    "several tall tiles per block": (2500, 7, 24),
    "squares of gradients, odd blocks": (270, 112, 100),
    "the largest": (70, 256, 256),
    "wide inputs": (100, 500, 3),
    "wide outputs": (40, 2, 500),
}


def is_fused(x, weight):
    return mf.ops.backend.select_backend("switch_forward", x, (), weight.shape[::-1]) is not None


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("shape", FUSED)
def test_small_integers_come_out_exactly(device, arithmetic, shape, switch):
    exact.Layer(*FUSED[shape], switch).check(arithmetic, device)


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(9, 2000, 4), (3, 2001, 5)], ids=["in runs", "by element"])
def test_a_large_layer_runs_around_torchs_gemm(device, shape, dtype, switch):
    for activation in ACTIVATIONS[:9]:
        inputs = layer(*shape, dtype, device)
        assert not is_fused(*inputs[:2])
        check(inputs, activation, switch)


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("shape", [(40, 16, 32), (2, 2000, 8)], ids=["fused", "gemm"])
def test_tensors_at_any_alignment(device, shape, switch):
    check([exact.shifted(t) for t in layer(*shape, torch.bfloat16, device)], "elu", switch)


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_gemm_float32_layer_stays_so_when_backward_runs_under_autocast(device, switch):
    inputs = [t.requires_grad_() for t in layer(3, 2000, 4, torch.float32, device)]
    y = mf.switch_linear(*inputs, "elu", switch)
    expected = torch.autograd.grad(y, inputs, y, retain_graph=True)
    with torch.autocast(device, torch.bfloat16):
        actual = torch.autograd.grad(y, inputs, y)
    assert all(map(torch.equal, actual, expected))


def test_tf32_rounds_the_operands_and_not_the_result(device, precision):
    precision("tf32")
    x, weight = torch.tensor([[[1 + 2**-20, 2**-15]], [[1.0, 1.0]]], device=device)
    for switch in SWITCHES:
        assert mf.switch_linear(x, weight, None, "relu", switch).item() == 1 + 2**-15


def test_fused_and_gemm_layers_compile_into_one_graph(device):
    torch.compiler.reset()
    layers = mf.SwitchLinear(2000, 8, switch="output"), mf.SwitchLinear(8, 3)
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(5, 2000, device=device)
    backend = CompileCounterWithBackend("aot_eager")
    results = []
    for function in (model, torch.compile(model, backend=backend, fullgraph=True)):
        y = function(x)
        results.append([y, *torch.autograd.grad(y.sum(), list(model.parameters()))])
    torch.testing.assert_close(*results)
    code = backend.graphs[0].print_readable(print_output=False)
    assert "monofast.switch_stage" in code and "monofast.switch_forward" in code
