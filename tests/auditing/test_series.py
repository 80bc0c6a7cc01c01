"""Models that read `[batch, time, features]`."""

import pytest
import torch
from torch import nn

from monofast.auditing import audit
from tests.auditing.checks import Function, mlp, rows

TIME = 5


def series(count=40):
    return rows(count * TIME, 3).view(count, TIME, 3)


def quick(*args, **kwargs):
    return audit(*args, samples=256, **kwargs)


class Recurrent(nn.Module):
    def __init__(self, read, batch_first=True):
        super().__init__()
        self.rnn, self.read = nn.GRU(3, 2, batch_first=batch_first), read

    def forward(self, x):
        return self.read(self.rnn(x)[0])


@pytest.mark.parametrize(
    "read",
    [lambda h: h[:, -1, 0], lambda h: h[:, -1], lambda h: h[..., 0], lambda h: h],
    ids=["batch", "batch, outputs", "batch, time", "batch, time, outputs"],
)
def test_a_series_violates_if_any_step_lowers_any_output(read):
    model, x = Recurrent(read).double(), series().double()
    report = quick(model, [1, 0, -1], x)
    assert report.rows == len(x)
    outputs = 1 + report.constraints[-1].output
    jacobians = torch.stack([torch.autograd.functional.jacobian(model, one[None]) for one in x])
    slopes = jacobians.view(len(x), -1, outputs, TIME, 3)
    for (output, feature, sign), rate in zip(report.constraints, report.data_rate, strict=True):
        wrong = (sign * slopes[:, :, output, :, feature] < 0).flatten(1).any(1)
        assert rate.item() == pytest.approx(wrong.double().mean().item(), abs=0.03)
    assert report.counterexamples
    for example in report.counterexamples:
        assert (example.x_low != example.x_high).nonzero().tolist() == [
            [example.time, example.feature]
        ]
        returned = model(example.pair).view(2, -1, outputs)[
            :, example.output_time or 0, example.output
        ]
        assert returned.tolist() == [example.y_low, example.y_high]


@pytest.mark.parametrize("wrap", [Function, lambda f: f], ids=["module", "callable"])
def test_a_narrow_dip_from_one_step_to_a_later_one_is_found(wrap):
    def model(x, depth):
        y = x[..., 0].cumsum(1)
        y[:, 3] -= depth * (x[:, 1, 0] - 0.4).clamp(0, 1e-3)
        return y

    assert quick(wrap(lambda x: model(x, 0)), {0: 1}, series()).ok
    report = audit(wrap(lambda x: model(x, 3)), {0: 1}, series())
    assert "x[0] at step 1 from" in str(report) and "the output at step 3" in str(report)


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: 2 * y - y.cumsum(1),
        lambda y: 2 * y[:, -1] - y.sum(1),
        lambda y: y[:, -1] - y.mean(1) / 2,
    ],
)
def test_a_model_that_also_takes_flat_rows_sees_the_shape_it_was_given(mix):
    def model(x):
        return mix(x @ torch.ones(3, 1))

    assert quick(model, {0: 1}, series()).data_rate == 1
    assert quick(model, {0: 1}, series(), sequence=False).ok


@pytest.mark.parametrize(
    "make",
    [
        lambda net: net,
        lambda net: lambda x: net(x)[:, 1],
        lambda net: lambda x: x[:, 0] * (x[:, 1] - 0.5),
        lambda net: nn.Sequential(nn.BatchNorm1d(3), net),
    ],
)
@pytest.mark.parametrize("shape", [(40, 5, 3), (4, 10, 5, 3)])
def test_a_row_wise_model_is_audited_on_the_flat_rows(make, shape):
    model, x = make(mlp(3, 8, 2)), rows(200)
    flat, deep = quick(model, {0: 1}, x), quick(model, {0: 1}, x.view(shape))
    assert deep.rows == 200 and deep.data_rate.equal(flat.data_rate)
    assert deep.box_rate.equal(flat.box_rate)


def test_as_many_steps_as_features_confuse_neither_layout():
    x = series()[:, :3]
    assert not quick(lambda x: (2 * x - x.cumsum(1))[..., :1].squeeze(-1), {0: 1}, x).ok
    assert quick(lambda x: x[:, 0] - x[:, 1], {1: 1}, x).rows == 120


@pytest.mark.parametrize("model", [lambda x: x[:, -1] - x[:, 0], lambda x: x.sum(1) - 2 * x[:, 1]])
def test_a_model_that_passes_in_only_one_of_two_layouts_needs_to_be_told_which(model):
    with pytest.raises(ValueError, match="violates monotone only as series; pass sequence=True"):
        quick(model, {2: 1}, series())
    assert quick(model, {2: 1}, series(), sequence=False).ok
    assert not quick(model, {2: 1}, series(), sequence=True).ok


def test_a_model_that_passes_in_both_layouts_passes():
    assert quick(lambda x: x.sum(1), {2: 1}, series()).ok


def test_a_weak_link_between_steps_is_not_taken_for_rounding():
    def model(x):
        y = x[..., :1]
        return 100 + y - 1e-3 * (y.cumsum(1) - y)

    (example,) = quick(model, {0: 1}, series()).counterexamples
    assert example.drop == pytest.approx(1e-3, rel=0.05)


def test_levels_and_blanks_hold_at_every_step():
    x = series()
    x[..., 0] = (3 * x[..., 0]).round()
    x[:10, :, 0], x[:, -1, 0] = torch.nan, torch.nan
    scores = torch.tensor([0, 1, 2, 1.5])

    def model(x):
        assert not x[..., 0].nan_to_num().frac().any()
        return scores[x[..., 0].nan_to_num().long()].cumsum(1)

    report = quick(model, {0: 1}, x)
    assert report.tested == 30 and report.counterexamples[0].values == (2, 3)
    assert report.data_rate == (x[10:, :, 0] >= 2).any(1).double().mean()


@pytest.mark.parametrize(
    ("make", "x", "message"),
    [
        (lambda: Recurrent(lambda h: h, False), series(), "time-first"),
        (lambda: Recurrent(lambda h: h[-1], False), series(), "time-first"),
        (lambda: Recurrent(lambda h: h[-1], False), series(TIME), "time-first"),
        (lambda: lambda x: x[..., 0].cumsum(0), series(), "time-first"),
        (lambda: nn.Conv1d(TIME, 1, 2), series(), r"\[batch, features, time\]"),
        (
            lambda: lambda x: x.cumsum(2).mT @ torch.ones(TIME),
            series(),
            r"\[batch, features, time\]",
        ),
        (lambda: lambda x: x[..., 0].cumsum(2), series().view(4, 10, TIME, 3), "reshape x"),
        (lambda: Recurrent(lambda h: h), rows(), "treat each row alone"),
        (lambda: lambda x: 1e6 + x[:, 0] - x[:, 0].mean(), rows().double(), "each row alone"),
    ],
)
def test_another_layout_is_refused(make, x, message):
    with pytest.raises(ValueError, match=message):
        quick(make(), {0: 1}, x)


def test_one_long_series_is_audited():
    def model(x):
        return -x[..., 0].cumsum(1)[:, -1]

    report = quick(model, {0: 1}, series(1))
    assert report.rows == 1 and report.data_rate == 1
