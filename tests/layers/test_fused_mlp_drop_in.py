"""`FusedMLP` does with each input and tool what `nn.Sequential` does."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.overrides import TorchFunctionMode

import monofast as mf

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Split(nn.Module):
    def forward(self, x):
        return x, -x


class Join(nn.Module):
    def forward(self, pair: tuple[torch.Tensor, torch.Tensor]):
        return pair[0] * pair[1]


class Tagged(torch.Tensor):
    pass


class DoublesLinear(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is F.linear else result


def mlp():
    return [nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2), nn.LeakyReLU(0.1)]


def with_parameter(name, make):
    layers = mlp()
    setattr(layers[0], name, nn.Parameter(make(getattr(layers[0], name).detach())))
    return layers


def repeated_activation():
    flip = nn.LeakyReLU(-0.5)
    return [nn.Linear(4, 4), flip, flip, nn.Linear(4, 2)]


STACKS = {
    "mlp": mlp,
    "empty": list,
    "no linear": lambda: [nn.Identity(), nn.ReLU()],
    "in place": lambda: [nn.Identity(), nn.LeakyReLU(0.2, inplace=True), *mlp()],
    "tuples": lambda: [nn.Linear(4, 4), Split(), Join(), *mlp(), Split()],
    "tuple through identity": lambda: [Split(), nn.Identity(), Join()],
    "tuple into relu": lambda: [Split(), nn.ReLU(), *mlp()],
    "nested": lambda: [nn.Sequential(*mlp()), mf.FusedMLP(nn.Linear(2, 2)), nn.Tanh()],
    "lazy": lambda: [nn.LazyLinear(4), nn.ReLU(), *mlp()],
    "repeated": repeated_activation,
    "misfit": lambda: [nn.Linear(4, 3), nn.Linear(4, 2)],
    "none": lambda: [*mlp(), None],
    "complex": lambda: [nn.Linear(4, 3, dtype=torch.cfloat), nn.Linear(3, 2, dtype=torch.cfloat)],
    "double": lambda: [nn.Linear(4, 3, dtype=torch.float64)],
    "sparse weight": lambda: with_parameter("weight", torch.Tensor.to_sparse),
    "csr weight": lambda: with_parameter("weight", torch.Tensor.to_sparse_csr),
    "broadcast bias": lambda: with_parameter("bias", lambda bias: bias[:1]),
}
INPUTS = {
    "rows": lambda x: x,
    "leaf": torch.Tensor.requires_grad_,
    "sparse": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "mkldnn": torch.Tensor.to_mkldnn,
    "nested": lambda x: torch.nested.nested_tensor([x[:2], x[2:]]),
    "jagged": lambda x: torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged),
    "complex": lambda x: x * 1j,
    "negated view": lambda x: (x * 1j).conj().imag,
    "subclass": lambda x: x.as_subclass(Tagged),
    "integers": torch.Tensor.long,
    "double": torch.Tensor.double,
    "meta": lambda x: x.to("meta"),
    "scalar": torch.Tensor.sum,
    "narrow": lambda x: x[:, :3],
    "array": torch.Tensor.numpy,
    "tuple": lambda x: (x, x),
    "none": lambda x: None,
}


def comparable(value):
    if isinstance(value, tuple):
        return [*map(comparable, value)]
    if isinstance(value, torch.Tensor) and value.is_nested:
        return [*value.unbind()]
    return value.to_dense() if getattr(value, "is_mkldnn", False) else value


def assert_alike(use, stack=mlp):
    """`use(model, x)` gives the same result, or the same error, for both containers."""
    results, errors = [], []
    for kind in (mf.FusedMLP, nn.Sequential):
        torch.manual_seed(0)
        model, x = kind(*stack()), torch.randn(5, 4)
        try:
            results.append(use(model, x))
        except Exception as error:
            errors.append((type(error), str(error)))
    if errors:
        assert len(errors) == 2 and errors[0] == errors[1], errors
    else:
        assert type(results[0]) is type(results[1])
        torch.testing.assert_close(*map(comparable, results))
    return not errors


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
@pytest.mark.parametrize("make", INPUTS.values(), ids=INPUTS)
def test_any_input_gives_the_same_result_or_error(stack, make):
    def use(model, x):
        y = model(x := make(x))
        return y, x, torch.tensor([y is x, type(y) is Tagged])

    assert_alike(use, stack)


def scripted(model, x):
    torch.jit.save(torch.jit.script(nn.Sequential(model)), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(x)


def traced_by_fx(model, x):
    traced = fx.symbolic_trace(model)
    return traced(x), torch.tensor([node.op == "call_module" for node in traced.graph.nodes])


TOOLS = {
    "script": pytest.param(scripted, marks=pytest.mark.torchscript),
    "trace": pytest.param(
        lambda model, x: torch.jit.trace(model, x[:2])(x), marks=pytest.mark.torchscript
    ),
    "fx": traced_by_fx,
    "quantize": lambda model, x: torch.ao.quantization.quantize_dynamic(model)(x),
    "slice": lambda model, x: model[:3](input=x),
    "add": lambda model, x: (model + copy.copy(model[:0]))(x),
}


@pytest.mark.parametrize("stack", ["mlp", "empty", "in place", "tuples", "nested"])
@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_tools_take_it(stack, tool):
    assert assert_alike(tool, STACKS[stack])


def test_fx_sees_the_layers_on_a_constant_input():
    def use(model, x):
        class Outer(nn.Module):
            def forward(self, z):
                return self.model(x) + z

        outer = Outer()
        outer.model = model
        return traced_by_fx(outer, x[:, :2])

    assert assert_alike(use)


@pytest.mark.parametrize("stack", ["mlp", "double", "complex"])
@pytest.mark.parametrize("mode", [DoublesLinear, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_modes_act_on_it(stack, mode):
    def use(model, x):
        with mode():
            return model[:1](x)

    assert_alike(use, STACKS[stack])


def test_the_input_of_a_frozen_layer_may_be_edited():
    def use(model, x):
        hidden = x.requires_grad_() * 1
        hidden += model.requires_grad_(False)(hidden).sum(1, keepdim=True)
        return torch.autograd.grad(hidden.sum(), x)

    assert assert_alike(use)


@pytest.mark.kernels
def test_a_default_device_keeps_the_kernel():
    with torch.device("cpu"):
        y = mf.FusedMLP(*mlp()[:3])(torch.randn(5000, 4))
    assert "Mlp" in type(y.grad_fn).__name__
