"""What an inspection refuses, what it accepts, and that it also happens under torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import monofast as mf
from tests.fallback.models import Model, constrain, gradients, hinge, mlp

ENTRY_POINTS = {
    "constraint": lambda model, x: mf.MonotoneConstraint(model, [1, 0])(x),
    "hinge": lambda model, x: mf.monotone_hinge(model, x, [1, 0]),
    "partials": mf.input_partials,
}
MIXERS = {
    "centred": lambda x: x - x.mean(0),
    "centred without a gradient": lambda x: x - x.mean(0).detach(),
    "running sum": lambda x: x.cumsum(0),
    "under a large offset": lambda x: 1e4 + x - x.mean(0),
    "with noise": lambda x: x - x.mean(0) + 0.1 * torch.randn_like(x),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("name", MIXERS)
def test_a_model_that_mixes_rows_is_refused(name, entry):
    model = Model(lambda _, x: MIXERS[name](x).sum(1))
    with pytest.raises(ValueError, match="mixes the rows of a batch"):
        ENTRY_POINTS[entry](model, torch.rand(32, 2))


def test_batch_norm_behind_a_function_is_refused_before_it_sees_a_probe():
    model = mlp(2, nn.BatchNorm1d(8))
    constraint = constrain(lambda x: model(x))
    with pytest.raises(ValueError, match=r"batch norm in training mode.* the nn.Module itself"):
        constraint(torch.rand(8, 2))
    assert not model[1].running_mean.any()
    model.eval()
    assert constraint(torch.rand(8, 2)).isfinite()


@pytest.mark.parametrize("offset", [0, 1e4])
def test_dropout_behind_a_function_is_refused(offset):
    model = mlp(2, nn.Dropout(0.2))
    with pytest.raises(ValueError, match=r"two different outputs.* the nn.Module itself"):
        constrain(lambda x: model(x) + offset)(torch.rand(32, 2))


def test_a_function_that_starts_to_mix_rows_is_refused_later():
    model = mlp(2, nn.BatchNorm1d(8)).eval()
    constraint, x = constrain(lambda x: model(x)), torch.rand(8, 2)
    constraint(x)
    model.train()
    with pytest.raises(ValueError, match="mixes the rows"):
        constraint(x)


def test_a_lambda_in_a_loop_is_not_inspected_at_every_step():
    model, x, calls = mlp(2), torch.rand(8, 2), []
    model.register_forward_hook(lambda *_: calls.append(1))

    def partials(model, context):
        return mf.input_partials(lambda x: model(x + context), x)

    for _ in range(5):
        calls.clear()
        partials(model, torch.rand(2))
    assert len(calls) == 1
    with pytest.raises(ValueError, match="mixes the rows"):  # The same code, around another model.
        partials(mlp(2, nn.BatchNorm1d(8)), torch.rand(2))


def test_a_function_may_draw_numbers_that_it_does_not_use():
    model, x = mlp(2), torch.rand(8, 2)
    found = constrain(lambda x: model(x) if torch.rand(()) < 2 else None)(x)
    assert_close(found, constrain(model)(x))


def test_both_ends_of_a_pair_get_the_same_noise():
    def function(m, x):
        return m.table[x[:, 0].long()] + 10 * torch.randn(len(x))

    model = Model(function, table=nn.Parameter(torch.arange(3.0)))
    x = torch.randint(3, (32, 2)).float()
    assert hinge(constrain(model), x).item() == pytest.approx(0, abs=1e-7)


def test_an_inspection_leaves_no_trace():
    model = Model(lambda m, x: m.net(x.round() + x), net=mlp(2, nn.Dropout(0.5)))
    x, before = torch.rand(8, 2), torch.get_rng_state()
    constrain(model)(x)
    assert torch.equal(torch.get_rng_state(), before)
    assert all(p.grad is None for p in model.parameters())


def test_a_compiled_module_behind_a_function_is_differentiated_twice():
    model, x = mlp(2), torch.rand(8, 2)
    compiled = torch.compile(model, backend="aot_eager")
    found, expected = (constrain(m, t=1.0)(x) for m in (lambda x: compiled(x), model))
    assert_close(gradients(found, model), gradients(expected, model))


def embedded(m, x):
    return m.net(torch.cat([F.one_hot(x[:, 0].long(), 3).float(), x[:, 1:]], 1))


def last_step(m, x):
    return m.rnn(x)[0][:, -1, 0]


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: Model(embedded, net=mlp(4)), (16, 2)),
        (lambda: mlp(2, nn.BatchNorm1d(8)), (16, 2)),
        (lambda: nn.Sequential(nn.Flatten(), *mlp(6)), (4, 3, 2)),
        (lambda: Model(last_step, rnn=nn.LSTM(2, 2, batch_first=True)), (4, 3, 2)),
    ],
    ids=["one_hot", "batch norm", "series", "lstm"],
)
def test_a_compiled_constraint_equals_an_eager_one(build, shape):
    torch.compiler.reset()
    model, x = build(), torch.randint(3, shape).float()
    constraint = constrain(model, t=1.0, n_probes=16)
    whole = not hasattr(model, "rnn")  # The compiler cannot trace a recurrent layer.
    found = torch.compile(constraint, backend="aot_eager", fullgraph=whole)(x)
    expected = constraint(x)
    assert_close(found, expected)
    assert_close(gradients(found, model), gradients(expected, model))


def test_a_compiled_constraint_refuses_a_model_that_mixes_rows():
    torch.compiler.reset()
    constraint = constrain(Model(lambda m, x: m.net(x - x.mean(0)), net=mlp(2)))
    with pytest.raises(Exception, match="mixes the rows"):  # The compiler may wrap the error.
        torch.compile(constraint, backend="eager")(torch.rand(8, 2))
