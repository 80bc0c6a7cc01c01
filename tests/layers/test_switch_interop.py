"""The sign switch under PyTorch's compilers, transforms and ways of saving a model."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import monofast as mf
from tests import oracle
from tests.layers.checks import MATRIX, assert_ordered, scrambled, through_safetensors
from tests.ops.switches import SWITCHES


@pytest.fixture(params=SWITCHES)
def model(request):
    return scrambled(mf.SwitchMLP(MATRIX, (9, 6), 3, switch=request.param), 0.4)


def results(forward, model, x):
    x = x.clone().requires_grad_()
    y = forward(x)
    upstream = torch.linspace(-1, 2, y.numel()).view(y.shape)
    return [y, *oracle.gradients(y, upstream, [x, *model.parameters()])]


def test_compiles_once_for_every_batch_size():
    torch.compiler.reset()
    model = nn.Sequential(mf.SwitchMLP([1, 0, -1], (9,), 5), mf.SwitchLinear(5, 2, switch="output"))
    compiled = torch.compile(scrambled(model, 0.4), fullgraph=True, dynamic=True)
    for rows, stance in [(7, "default"), (300, "fail_on_recompile")]:
        x = torch.randn(rows, 3)
        with torch.compiler.set_stance(stance):
            found = results(compiled, model, x)
        oracle.assert_matches(found, results(model, model, x), torch.float32)


def test_several_towers_compile_for_training_and_inference(model):
    torch.compiler.reset()
    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.randn(2, 5, 4)
    oracle.assert_matches(results(compiled, model, x), results(model, model, x), torch.float32)
    with torch.no_grad():
        oracle.assert_matches(compiled(x), model(x), torch.float32)


def test_autocast_gives_its_dtype_and_keeps_the_gradients_in_theirs(model):
    x = torch.randn(50, 4)
    with torch.autocast("cpu", torch.bfloat16):
        found = results(model, model, x)
    assert [t.dtype for t in found] == [torch.bfloat16, *[torch.float32] * (len(found) - 1)]
    oracle.assert_matches(found, results(model, model, x), torch.bfloat16)


def test_checkpointing_and_inference_mode(model):
    x = torch.randn(5, 4)
    with torch.inference_mode():
        inferred = model(x)
    found = results(lambda x: checkpoint(model, x, use_reentrant=False), model, x)
    assert all(map(torch.equal, found, results(model, model, x)))
    assert torch.equal(inferred, found[0])


def test_func_transforms(model):
    x = torch.randn(5, 4)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        found = torch.func.vmap(jacobian(model))(x)
        oracle.assert_matches(found, oracle.partials(model, x), torch.float32)


def test_an_ensemble_runs_under_vmap():
    models, x = [mf.SwitchMLP([1, 0], (4,)) for _ in range(3)], torch.randn(5, 2)
    stacked, _ = torch.func.stack_module_state(models)
    found = torch.func.vmap(lambda own: torch.func.functional_call(models[0], own, x))(stacked)
    oracle.assert_matches(found, torch.stack([model(x) for model in models]), torch.float32)


def test_builds_on_meta_and_materialises():
    with torch.device("meta"):
        model = mf.SwitchMLP(MATRIX, (8, 8), 3)
        y = model(torch.ones(5, 4))
    assert y.is_meta and y.shape == (5, 3)
    model.load_state_dict(model.state_dict())
    model.to_empty(device="cpu").reset_parameters()
    assert_ordered(model, torch.randn(50, 4))
    mf.SwitchMLP(MATRIX, (8, 8), 3).load_state_dict(model.state_dict())


@pytest.mark.parametrize("strict", [False, True])
def test_exports_to_standard_ops(model, strict):
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(model, (torch.ones(5, 4),), dynamic_shapes=[rows], strict=strict)
    assert not [node for node in program.graph.nodes if "monofast" in str(node.target)]
    x = torch.randn(70, 4)
    oracle.assert_matches(program.module()(x), model(x), torch.float32)


def test_exports_to_onnx():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    names = ["identity", "relu", "leaky_relu", "elu", "selu", nn.Softplus(2), "tanh", "sigmoid"]
    model = nn.Sequential(
        mf.SwitchMLP(MATRIX, (4,), 3),
        *(mf.SwitchLinear(3, 3, True, name, SWITCHES[i % 2]) for i, name in enumerate(names)),
    ).eval()
    rows = {0: torch.export.Dim("rows")}
    proto = torch.onnx.export(model, (torch.ones(5, 4),), dynamic_shapes=[rows]).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session, x = runtime.InferenceSession(proto.SerializeToString()), torch.randn(70, 4)
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    oracle.assert_matches(torch.from_numpy(y), model(x), torch.float32)


def test_copies_are_the_same_function(model):
    x = torch.randn(5, 4)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))
        assert twin.monotone == model.monotone


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_a_state_dict_loads_only_into_a_model_of_the_same_signs(through):
    def build(monotone):
        return nn.Sequential(mf.SwitchMLP(monotone, (8,)))

    saved, same, other = build([1, 0, -1]), build([1, 0, -1]), build([-1, 0, 1])
    state, x = through(saved.state_dict()), torch.randn(5, 3)
    same.load_state_dict(state)
    assert torch.equal(same(x), saved(x))
    before = other(x)
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=r"monotone=\[\[1, 0, -1\]\], but this one has"):
            other.load_state_dict(state, strict=strict)
    assert torch.equal(other(x), before)


def test_weights_loaded_without_their_signs_follow_the_signs_of_the_model():
    model = mf.SwitchMLP([-1, 1, 1], (8,))
    weights = dict(mf.SwitchMLP([1, 0, -1], (8,)).named_parameters())
    model.load_state_dict(weights, strict=False)
    assert_ordered(model, torch.randn(50, 3))


def test_an_average_of_state_dicts_loads():
    first, second = (mf.SwitchMLP([1, 0, -1], (8,)) for _ in range(2))
    one, two = first.state_dict(), second.state_dict()
    first.load_state_dict({name: 0.999 * one[name] + 0.0009 * two[name] for name in one})
    assert_ordered(first, torch.randn(50, 3))
