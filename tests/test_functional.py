import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import monofast as mf
from tests import backends, oracle


class Residual(nn.Sequential):
    def forward(self, x):
        return self[2](x + self[1](self[0](x)))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 4), nn.Linear(16, 2)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, x):
        return self.head(self.block(self.embed(x[..., None])).flatten(1))


def around(*layers):
    return nn.Sequential(nn.Linear(4, 6), *layers, nn.Linear(6, 2))


def altered(change):
    model = around(nn.ReLU())
    change(model)
    return model


def with_statistics():
    model = around(nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.5))
    model(3 * torch.randn(32, 4) + 1)
    return model


PLAIN = {
    "lone linear": lambda: nn.Linear(4, 2),
    "nested": lambda: around(nn.Sequential(nn.Identity(), nn.Sequential(nn.LeakyReLU(0.2)))),
    "dropout": lambda: around(nn.Dropout(0.5), nn.ReLU(inplace=True)),
    "no activation": around,
    "two activations": lambda: around(nn.LeakyReLU(0.5), nn.LeakyReLU(-0.3)),
    "activations at the ends": lambda: nn.Sequential(nn.LeakyReLU(0.3), around(), nn.ReLU()),
    "shared layers": lambda: around(*[nn.ReLU(), nn.Linear(6, 6)] * 2),
    "FusedMLP": lambda: mf.FusedMLP(*around(nn.ReLU())),
}
GENERAL = {
    "tanh": lambda: around(nn.Tanh()),
    "gelu": lambda: around(nn.GELU()),
    "in place": lambda: around(nn.SiLU(inplace=True)),
    "layer norm and dropout": lambda: around(nn.LayerNorm(6), nn.Dropout(), nn.PReLU()),
    "random leak": lambda: around(nn.RReLU()),
    "relu6": lambda: around(nn.ReLU6()),
    "after a negative leak": lambda: around(nn.LeakyReLU(-1), nn.ReLU()),
    "batch norm": with_statistics,
    "attention": Attention,
    "residual": lambda: Residual(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)),
    "linear subclass": lambda: around(Doubled(6, 6), nn.ReLU()),
    "parametrized": lambda: altered(lambda m: nn.utils.parametrizations.weight_norm(m[0])),
    "hook": lambda: altered(lambda m: m[1].register_forward_hook(lambda _, x, y: y * y)),
    "pre-hook": lambda: altered(lambda m: m.register_forward_pre_hook(lambda _, x: -x[0])),
    "replaced forward": lambda: altered(lambda m: setattr(m[1], "forward", torch.sin)),
}


@pytest.mark.parametrize("name", [*PLAIN, *GENERAL])
def test_every_architecture_matches_autograd_on_the_deployed_model(name):
    model = {**PLAIN, **GENERAL}[name]().double()
    twin = oracle.exact(model).eval()
    x, t = torch.randn(9, 4, dtype=torch.float64, requires_grad=True), 0.3
    assert mf.which_path(model).fused == (name in PLAIN)

    signs = [[1, 0, -1, 0]] * 2
    with backends.assert_runs(
        "cpu", {"partials_forward", "hinge_forward"} if name in PLAIN else ()
    ):
        actual = mf.input_partials(model, x), mf.monotone_hinge(model, x, signs[0], t)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = oracle.partials(twin, x), oracle.hinge(twin, x, signs, t)
    model(torch.randn(5, 4, dtype=torch.float64))  # a training pass must not spoil the gradients
    for result, truth in zip(actual, expected, strict=True):
        upstream = torch.randn_like(truth)
        oracle.assert_matches(result, truth, torch.float64)
        oracle.assert_matches(
            torch.autograd.grad(result, [x, *model.parameters()], upstream),
            oracle.gradients(truth, upstream, [x, *twin.parameters()]),
            torch.float64,
        )


@pytest.mark.parametrize("first", [nn.SiLU(inplace=True), nn.Linear(4, 4).requires_grad_(False)])
def test_a_first_layer_that_works_in_place_or_is_frozen(first):
    model, x = nn.Sequential(first, around(nn.Tanh())), torch.randn(5, 4)
    expected = oracle.partials(lambda rows: model(rows.clone()), x)
    for _ in range(2):  # the second call would show an edited x
        oracle.assert_matches(mf.input_partials(model, x), expected, torch.float32)


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.torchscript
def test_a_scripted_model_is_probed_in_eval_mode():
    model, x = with_statistics(), torch.randn(5, 4)
    scripted, expected = (
        torch.jit.script(model),
        oracle.partials(oracle.exact(model).eval(), x.double()),
    )
    oracle.assert_matches(mf.input_partials(scripted, x), expected, torch.float32)
    assert all(module.training for module in scripted.modules())


def test_probing_leaves_modes_and_statistics_alone():
    model = with_statistics()
    model[3].eval()
    buffers = {name: (buffer, buffer.clone()) for name, buffer in model.named_buffers()}
    mf.monotone_hinge(model, torch.randn(8, 4), {0: 1}).sum().backward()
    assert [module.training for module in model] == [True, True, True, False, True]
    for name, (buffer, value) in buffers.items():
        assert model.get_buffer(name) is buffer and torch.equal(buffer, value)


def test_batch_norm_without_running_statistics_is_refused():
    model, x = around(nn.BatchNorm1d(6, track_running_stats=False)), torch.randn(8, 4)
    with pytest.raises(ValueError, match="BatchNorm1d with no running statistics"):
        mf.input_partials(model, x)  # a sweep would give zeros, since the rows' mean is fixed
    assert all(module.training for module in model.modules())
    by_row = around(nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2), nn.Flatten()).double()
    expected = oracle.partials(by_row, x.double())
    oracle.assert_matches(mf.input_partials(by_row, x.double()), expected, torch.float64)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_only_constrained_outputs_are_swept(mode):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 50), nn.Softmax(-1)).double()
    x, signs = torch.randn(7, 4, dtype=torch.float64), np.zeros((50, 4), dtype=int)
    signs[3, 1], signs[40, 0], signs[40, 1] = 1, -1, -1
    expected, sweeps = oracle.hinge(model, x, signs.tolist(), 0.5), []

    def counted(rows):
        y = model(rows)
        y.register_hook(sweeps.append)
        return y

    constraint = mf.MonotoneConstraint(counted, signs, 0, t=0.5, bounds=(0, 1), sources="box")
    constraint.mu.fill_(1)
    for _ in range(4):  # Calls 1, 2 and 4 inspect the model, with backward passes of their own.
        constraint(x)
    sweeps.clear()
    with mode():
        oracle.assert_matches(mf.monotone_hinge(counted, x, signs, 0.5), expected, torch.float64)
        oracle.assert_matches(constraint(x, probes=x), expected.sum(), torch.float64)
    assert len(sweeps) == 2 * 2


def test_a_global_hook_or_a_patched_class_is_not_a_plain_mlp(monkeypatch):
    model = around(nn.ReLU())
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "global" in mf.which_path(model).reason
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.sin())
    assert mf.which_path(model).reason == "ReLU has its forward replaced"


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shape", [(2,), (1, 2), (5, 2), (3, 2, 2), (0, 2)])
def test_a_callable_with_one_output(mode, shape):
    with mode():
        x = torch.randn(shape)
        partials = mf.input_partials(lambda x: (x[:, 0] * x[:, 1] ** 2).squeeze(), x, [1])
    torch.testing.assert_close(partials, 2 * x.prod(-1)[..., None, None])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_general_model_never_hides_nan_or_infinity(bad):
    x = torch.randn(5, 4)
    x[2, 3] = bad
    assert mf.monotone_hinge(around(nn.Tanh()), x, {0: 1}, t=-1e6).isnan().all()


@pytest.mark.parametrize(
    "monotone",
    [
        (0, -1, 0, 1),
        [0.0, -1.0, 0.0, 1.0],
        {3: 1, 1: -1, 0: 0},
        {np.int64(3): np.int8(1), 1: -1},
        {"d": 1, "b": -1},
        pd.Series({"d": 1, "b": -1}),
        np.array([0, -1, 0, 1]),
        torch.tensor([[0, -1, 0, 1]] * 2),
        [np.array([0, -1, 0, 1])] * 2,
    ],
    ids=lambda monotone: type(monotone).__name__,
)
def test_forms_of_monotone(monotone):
    model, x = around(nn.ReLU()), torch.randn(7, 4)
    expected = oracle.hinge(oracle.exact(model), x.double(), [[0, -1, 0, 1]] * 2, 0.5)
    actual = mf.monotone_hinge(model, x, monotone, 0.5, feature_names=["a", "b", "c", "d"])
    oracle.assert_matches(actual, expected, torch.float32)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()], ids=["fused", "autograd"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"monotone": [1, 0]}, "monotone has 2 signs for 4 features"),
        ({"monotone": [[1, 0, 0, 0]] * 3}, "monotone has 3 rows, but the model has 2 outputs"),
        ({"monotone": {4: 1}}, "monotone has feature 4, out of range"),
        ({"monotone": {-1: 1}}, "monotone has feature -1, out of range"),
        ({"monotone": {"age": 1}}, "monotone names the unknown feature 'age'"),
        ({"monotone": {0: 2}}, "monotone gives feature 0 the sign 2"),
        ({"monotone": [0.5, 0, 0, 0]}, "monotone gives feature 0 the sign 0.5"),
        ({"monotone": "1000"}, "monotone must be one sign per feature"),
        ({"feature_names": "aabc"}, "feature_names repeats 'a'"),
        ({"t": [1, 2, 3]}, "t must be a number or one value for each of the 2 constraints"),
        ({"t": float("nan")}, "t must be finite"),
        ({"x": torch.ones(3, 5)}, "takes 4 features, but x has 5 features"),
        ({"x": torch.ones(3, 4, dtype=torch.int64)}, "x must have a floating-point dtype"),
        ({"x": torch.ones(3, 4, dtype=torch.float64)}, "x has dtype torch.float64, but"),
        ({"x": torch.ones(3, 4, device="meta")}, "x is on device meta, but"),
        ({"x": torch.ones(3, 4).to_sparse()}, "x must be a dense tensor"),
        ({"x": [[1.0] * 4]}, "x must be a torch.Tensor"),
    ],
)
def test_bad_input(activation, arguments, message):
    arguments = {"x": torch.ones(3, 4), "monotone": {0: 1}, **arguments}
    with pytest.raises((ValueError, TypeError), match=message):
        mf.monotone_hinge(around(activation), **arguments)


@pytest.mark.parametrize("features", [slice(2), 1.0, [[0, 1]]], ids=str)
def test_bad_features(features):
    with pytest.raises(TypeError, match=r"features must .* by index or name"):
        mf.input_partials(around(), torch.ones(3, 4), features, feature_names="abcd")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 3), (1, 5), (5,)], "the weight of layer 0 takes 3 features, but x has 4"),
        ([(5, 4), (1, 6), (5,)], "the weight of layer 1 takes 6 features, but layer 0 gives 5"),
        ([(5, 4), (5,), (5,)], r"the weight of layer 1 must be \[out, in\]"),
        ([(5, 4), (1, 5), (4,)], r"the bias of layer 0 must have shape \[5\]"),
    ],
)
def test_shapes_that_do_not_chain(shapes, message):
    *weights, bias = map(torch.ones, shapes)
    for op in (mf.ops.input_partials, mf.ops.fused_mlp):
        with pytest.raises(ValueError, match=message):
            op(torch.ones(2, 4), weights, [bias, None])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.detach(), "detached"),
        (lambda x: x.sum(), "one row for each of 3 rows"),
        (lambda x: x[:, :0], "at least one output"),
        (lambda x: (x, x), "must return a floating-point tensor, got tuple"),
        (None, "model must be a module or a callable"),
    ],
)
def test_bad_models(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mf.input_partials(model, torch.ones(3, 4))


def test_a_margin_given_as_a_list_of_tensors_gets_its_gradient():
    t = torch.tensor(50.0, requires_grad=True)
    mf.monotone_hinge(
        oracle.mlp(3, 8, 1), torch.rand(5, 3), [1, -1, 1], [t, 50, t]
    ).sum().backward()
    assert t.grad == 2


@pytest.mark.parametrize("t", [None, "a", [-float("inf")], np.array([np.nan])], ids=repr)
def test_a_margin_that_is_no_finite_number_is_named(t):
    with pytest.raises((TypeError, ValueError), match=r"^t must be"):
        mf.monotone_hinge(oracle.mlp(3, 8, 1), torch.rand(5, 3), [1, 0, 0], t)


def test_a_wide_last_activation_takes_the_autograd_route():
    assert mf.which_path(nn.Sequential(nn.Linear(4, 256), nn.ReLU())).fused
    assert "units wide" in mf.which_path(nn.Sequential(nn.Linear(4, 6000), nn.ReLU())).reason


@pytest.mark.parametrize("rows", [1, 3])
def test_lazily_negated_input_and_a_numpy_slope(rows):
    x = torch.tensor([[1 + 2j]]).conj().imag.expand(rows, 1)
    y = mf.ops.fused_mlp(x, [torch.ones(1, 1)] * 2, slopes=np.float32(0.5))
    assert y.tolist() == [[-1.0]] * rows
