"""Features without a usable gradient are constrained by finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import monofast as mf
from tests.fallback.models import Model, constrain, falling, gradients, hinge, mlp, train

TABLE = [0.0, 1.0, 0.25, 0.75]


def lookup(function):
    return Model(function, table=nn.Parameter(torch.tensor(TABLE)))


def on_levels(levels, rows):
    return torch.stack(
        [torch.tensor(levels)[torch.randint(len(levels), (rows,))], torch.rand(rows)], 1
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.embedding(x[:, 0].long(), m.table[:, None]),
        lambda m, x: F.one_hot(x[:, 0].long(), 4).float() @ m.table,
        lambda m, x: (x[:, :1] == torch.arange(4)).float() @ m.table,
        lambda m, x: m.table[torch.bucketize(x[:, 0].contiguous(), torch.arange(3) + 0.5)],
        lambda m, x: m.table[x.detach().round().long()[:, 0]],
    ],
    ids=["embedding", "one_hot", "equality", "bucketize", "detached"],
)
def test_the_hinge_of_a_table_by_hand(function):
    model, x = lookup(function), torch.tensor([[0.0, 0], [1, 0], [2, 0], [3, 0]])
    found = hinge(constrain(model), x, x)
    # Only the pair from level 1 to level 2 falls: by 0.75, in a box of width 3.
    assert found.item() == pytest.approx((0.05 + 3 * 0.75) / 4)
    assert gradients(found, model)[0].tolist() == pytest.approx([0, 3 / 4, -3 / 4, 0])


def test_levels_that_are_looked_up_are_paired_with_their_neighbours():
    levels = torch.tensor([0.5, 1.5, 4.0, 4.5])
    model = lookup(lambda m, x: (x[:, :1] == levels).float() @ m.table)
    x = torch.stack([levels, torch.zeros(4)], 1)
    assert hinge(constrain(model), x, x).item() == pytest.approx((0.05 + 4 * 0.75 / 2.5) / 4)


@pytest.mark.parametrize("column", [0, 1], ids=["constrained", "free"])
@pytest.mark.parametrize(
    ("encode", "levels"),
    [
        (lambda v: v.long().float(), [2.0, 3.0, 4.0, 5.0, 6.0]),
        (lambda v: (v == 2.5).float(), [2.0, 2.5, 6.0]),
    ],
    ids=["whole", "looked up"],
)
def test_probes_stay_on_the_levels_and_reach_them_all(encode, levels, column):
    seen = []

    def function(m, x):
        seen.append(x[:, column].detach())
        return m.net(torch.stack([encode(x[:, column]), x[:, 1 - column]], 1))

    x = on_levels([2.0, 2.5, 6.0] if 2.5 in levels else [2.0, 6.0], 32).roll(column, 1)
    mf.MonotoneConstraint(Model(function, net=mlp(2)), [1, 0])(x)
    assert torch.cat(seen).unique().tolist() == levels


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0.5).float()

    @staticmethod
    def backward(ctx, upstream):
        return torch.zeros_like(upstream)


@pytest.mark.parametrize(
    "jump",
    [
        lambda v: (v > 0.5).float(),
        lambda v: (2 * v).floor(),
        lambda v: v - v % 0.5,
        lambda v: v.div(0.5, rounding_mode="floor"),
        lambda v: torch.fake_quantize_per_tensor_affine(v, 1.0, 0, 0, 255),
        lambda v: torch.stack([v, 1 - v]).argmin(0).float(),
        StraightThrough.apply,
    ],
    ids=["threshold", "floor", "remainder", "division", "quantiser", "argmin", "custom"],
)
def test_a_jump_against_a_rising_trend_is_seen(jump):
    model = Model(lambda m, x: 3 * x[:, 0] - m.a * jump(x[:, 0]), a=nn.Parameter(torch.ones(())))
    found = hinge(constrain(model, n_probes=512), torch.rand(512, 2))
    assert gradients(found, model)[0] > 0


@pytest.mark.parametrize("height", [-1.0, 1.0])
def test_a_dip_or_a_spike_at_one_exact_value_is_seen(height):
    model = Model(
        lambda m, x: x[:, 0] + m.a * (x[:, 0] == 0.5), a=nn.Parameter(torch.tensor(height))
    )
    found = hinge(constrain(model), on_levels([0.0, 0.5, 1.0], 64))
    assert gradients(found, model)[0] * height > 0


def test_training_orders_an_embedding():
    def function(m, x):
        return m.net(torch.cat([m.codes(x[:, 0].long()), x[:, 1:]], 1))

    model = Model(function, codes=nn.Embedding(5, 2), net=mlp(3))
    train(model, lambda n: on_levels([0.0, 1, 2, 3, 4], n), lambda x: x[:, :1].sin() + x[:, 1:])
    assert falling(model, on_levels([0.0, 1, 2, 3], 1000), [1.0, 0]) <= 0.03


def test_a_model_without_a_second_derivative_trains():
    model = Model(lambda m, x: F.hardsigmoid(m.net(x)), net=mlp(2))
    train(model, lambda n: torch.rand(n, 2), lambda x: x[:, 1:] * (1 - x[:, :1]))
    assert falling(model, torch.rand(1000, 2) * 0.95, [0.05, 0]) <= 0.03


def test_a_hardsigmoid_layer_has_exact_partials():
    model = nn.Sequential(nn.Linear(2, 1), nn.Hardsigmoid())
    model[0].weight.data, model[0].bias.data = torch.tensor([[-3.0, 0]]), torch.zeros(1)
    found = mf.monotone_hinge(model, torch.tensor([[0.5, 0], [2, 0]]), [1, 0], 0.1)
    assert found.item() == pytest.approx((0.1 + 3 / 6 + 0.1) / 2)
    assert_close(gradients(found.sum(), model)[0], torch.tensor([[-1 / 12, 0]]))


def test_the_stateless_hinge_refuses_a_feature_without_a_gradient():
    model = lookup(lambda m, x: m.table[x[:, 0].long()] + x[:, 1])
    with pytest.raises(ValueError, match=r"Feature 0 .* Use MonotoneConstraint"):
        mf.monotone_hinge(model, on_levels([0.0, 1, 2], 8), [1, 0])
