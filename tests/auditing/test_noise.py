from types import SimpleNamespace

import pytest
import torch
from torch import nn

from monofast import SwitchMLP, audit
from tests.auditing.checks import Cancelling, Function, assert_genuine, mlp, rows


def deployments(model, dtype):
    x = rows()
    return {
        "module": (model, x),
        "callable": (lambda x: model(x), x.to(dtype)),
        "widened": (lambda x: model(x.to(dtype)).double(), x.double()),
    }


@pytest.mark.parametrize("kind", ["module", "callable", "widened"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("depth", [2, 12])
def test_rounding_in_a_monotone_network_raises_no_alarm(depth, dtype, kind):
    model, x = deployments(Cancelling(depth, 16).to(dtype), dtype)[kind]
    report = audit(model, [1, 1, 0], x, samples=4096)
    assert report.ok, report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_that_rounding_does_put_outputs_in_the_wrong_order(dtype):
    line = torch.full((2000, 3), 0.4)
    line[:, 0] = torch.linspace(0, 1, 2000)
    assert (Cancelling(2, 16).to(dtype)(line.to(dtype))[:, 0].diff() < 0).any()


@pytest.mark.parametrize("wrap", [Function, lambda f: f], ids=["module", "callable"])
def test_noise_far_above_the_outputs_last_digit_raises_no_alarm(wrap):
    def flat_in_the_first(x):
        large = 100 * x[:, 1] ** 4
        return (large + x[:, 0]) - large - x[:, 0] + x[:, 2]

    assert audit(wrap(flat_in_the_first), [1, 0, 1], rows()).ok


@pytest.mark.parametrize("kind", ["module", "callable", "widened"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_real_violation_shows_in_every_precision(dtype, kind):
    network = mlp(3, 16, 1, seed=1).to(dtype)
    model, x = deployments(network, dtype)[kind]
    report = audit(model, [[1, 1, 1]], x, samples=1024)
    exact = audit(mlp(3, 16, 1, seed=1), [1, 1, 1], x, samples=1024)
    assert_genuine(model, report)
    worst = max(exact.counterexamples, key=lambda c: c.drop)
    assert max(c.drop for c in report.counterexamples) == pytest.approx(worst.drop, rel=0.15)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_the_effect_of_an_id_column_is_not_taken_for_noise(offset):
    effects = offset + torch.randn(70_000, generator=torch.Generator().manual_seed(0)).double()
    x = rows(200, 2, dtype=torch.float64)
    x[:, 1] = torch.arange(200)

    def model(x):
        return effects[x[:, 1].long()] - x[:, 0]

    assert audit(model, {0: 1}, x, bounds={1: (0, 69_999)}, samples=256).data_rate == 1


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda x: (25 * x[:, 1]).sin() - x[:, 0], rows(300, 2) * torch.tensor([1, 3650])),
        (lambda x: x[:, 0] / 1e5 - x[:, 0] % 2, (1e5 * rows(300, 2).double()).round()),
        (lambda x: (1e12 * x[:, 1]).frac() - x[:, 0], rows(300, 2, dtype=torch.float64)),
    ],
    ids=["seasons", "parity", "hash"],
)
def test_a_rough_model_is_not_taken_for_noise(model, x):
    assert_genuine(model, audit(model, {0: 1}, x, samples=256))


def test_a_dip_of_a_few_last_digits_shows_in_a_bfloat16_module():
    model = Function(lambda x: 1 + x[:, 0] - 1.25 * (x[:, 0] - 0.5).clamp(0, 0.0625))
    report = audit(model, {0: 1}, rows(dtype=torch.bfloat16))
    assert_genuine(model, report)
    assert report.box_rate.item() == pytest.approx(0.0625, abs=0.01)


@pytest.mark.parametrize(("middle", "unit"), [(75, 0.5), (600, 0.5), (20, 0.125), (150, 1)])
def test_a_scorecard_that_fits_half_precision_is_still_exact(middle, unit):
    def score(x):
        return middle + unit * ((middle / unit * (x[:, 1] - 0.5)).round() - 1.0 * (x[:, 0] > 0.5))

    report = audit(score, {0: 1}, rows(dtype=torch.float64), samples=1024)
    assert report.counterexamples[0].drop == unit


def test_the_report_says_when_half_precision_hides_small_drops():
    for dtype in (torch.bfloat16, torch.float32):
        report = audit(lambda x: x[:, 0], {0: 1}, rows().to(dtype), samples=256)
        assert ("about 2.3% of them passes as rounding" in str(report)) == (dtype is torch.bfloat16)


class Tf32(Cancelling):
    """As on a GPU with TF32 allowed, float32 factors keep 10 bits of their fraction."""

    def forward(self, x):
        for layer in self.layers:
            factors = x.abs() / 2, x / 2, layer.weight
            if x.dtype is torch.float32:
                factors = [factor.half().float() for factor in factors]
            even, odd, weight = factors
            x = even @ weight.T + odd @ weight.abs().T + layer.bias
        return x


def test_a_module_raises_no_alarm_where_tf32_is_allowed(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    report = audit(Tf32(12, 16), [1, 1, 1], rows(), samples=1024)
    assert report.ok, report


def test_a_module_that_fixes_its_own_types_is_audited_as_it_is():
    network = mlp(3, 8, 1)
    model = nn.Sequential(Function(lambda x: x.float()), network)
    assert_genuine(model, audit(model, [-1, -1, -1], rows(), samples=1024))


@pytest.mark.parametrize("kind", ["module", "callable", "widened"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("switch", ["input", "output"])
def test_a_switch_network_raises_no_alarm(switch, activation, dtype, kind):
    network = SwitchMLP([1, -1, 0], (24, 24, 24), activation=activation, switch=switch)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.3)
    model, x = deployments(network.to(dtype), dtype)[kind]
    report = audit(model, [1, -1, 0], x, samples=2048)
    assert report.ok, report


def test_a_switch_network_with_the_wrong_sign_does():
    network = SwitchMLP([1, -1, 0], (24, 24))
    report = audit(network, [1, 1, 0], rows(), samples=1024)
    assert_genuine(network, report)
    assert [example.feature for example in report.counterexamples] == [1]


@pytest.mark.parametrize("unit", [1 / 32, 1 / 256])
@pytest.mark.parametrize("where", [0.0, 0.7])
def test_exact_fractions_that_fit_half_precision_hide_no_drop(unit, where):
    def score(x):
        return 4 + unit * ((100 * x[:, 1]).round() - 1.0 * ((x[:, 0] > 0.5) & (x[:, 2] >= where)))

    report = audit(score, {0: 1}, rows(dtype=torch.float64), samples=1024)
    assert report.counterexamples[0].drop == unit


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_inside_a_full_precision_callable_raises_no_alarm(dtype):
    network = Cancelling(2, 16).to(dtype)

    def model(x):
        return 0.37 * network(x.to(dtype)).float()

    report = audit(model, [1, 1, 0], rows(), samples=2048)
    assert report.ok, report
    assert not audit(model, [-1, 1, 0], rows(), samples=2048).ok
