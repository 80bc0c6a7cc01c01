import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from monofast.auditing import audit
from tests.auditing.checks import Function, assert_genuine, mlp, rows

pd = pytest.importorskip("pandas")
NAMES = ["age", "income", "debt"]


def quick(*args, **kwargs):
    return audit(*args, samples=512, **kwargs)


def test_every_kind_of_table_gives_the_same_report():
    model, x = mlp(3, 16, 1), rows()
    expected = quick(model, [1, 0, -1], x)
    frame = pd.DataFrame(x.numpy(), columns=NAMES, index=range(len(x), 0, -1))
    for table, monotone in [
        (x.numpy().astype(np.float64), [1, 0, -1]),
        (x.tolist(), {0: 1, 2: -1}),
        (x.view(5, 100, 3).requires_grad_(), [1, 0, -1]),
        (frame, {"debt": -1, "age": 1}),
    ]:
        report = quick(model, monotone, table)
        assert report.data_rate.equal(expected.data_rate)
        assert [c.drop for c in report.counterexamples] == [
            c.drop for c in expected.counterexamples
        ]


@pytest.mark.parametrize(
    "model",
    [
        lambda frame: frame["age"] - frame["debt"],
        lambda array: array[:, 0] - array[:, 2],
        lambda x: nn.functional.linear(x, torch.tensor([1.0, 0, -1])),
    ],
    ids=["frame", "array", "tensor"],
)
def test_a_callable_gets_the_kind_of_table_it_takes(model):
    frame = pd.DataFrame({"age": [20, 30, 64], "income": [True, False, True], "debt": [0.5, 2, 1]})
    report = quick(model, {"age": 1, "debt": 1}, frame)
    assert report.data_rate.tolist() == [0, 1]
    assert report.counterexamples[0].drop == pytest.approx(1.5, rel=1e-4)


def test_lightgbm_passes_with_its_constraint_and_fails_without():
    lightgbm = pytest.importorskip("lightgbm")
    x = pd.DataFrame(rows(1000).double().numpy(), columns=NAMES)
    y = x["age"] + np.random.default_rng(0).normal(size=len(x))
    for sign in (0, 1):
        settings = {"monotone_constraints": [sign, 0, 0], "verbose": -1, "num_threads": 1}
        booster = lightgbm.train(settings, lightgbm.Dataset(x, y), 20)
        report = audit(booster.predict, {"age": 1}, x, samples=2048)
        assert report.ok == bool(sign)
        if not sign:
            assert report.data_rate > 0.05
            assert_genuine(lambda pair, booster=booster: booster.predict(pair.numpy()), report)


def test_a_module_is_audited_eval_mode_and_nothing_is_changed():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model(rows())
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = quick(model, [1, 1, 1], rows())
    assert all(module.training for module in model.modules())
    assert torch.get_rng_state().equal(random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert report.data_rate.equal(quick(model.eval(), [1, 1, 1], rows()).data_rate)


def test_a_model_may_write_to_its_input():
    x = rows(dtype=torch.float64)
    assert quick(lambda x: x.neg_()[:, 0], {0: -1}, x).ok
    assert x.equal(rows(dtype=torch.float64))


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_model_may_squeeze_a_batch_of_one_row(outputs):
    report = quick(lambda x: x[:, :outputs].squeeze(), {0: -1}, rows(65), batch_size=64)
    assert report.data_rate[0] == 1


def test_the_default_device_does_not_matter():
    model, x = mlp(3, 8, 1), rows()
    expected = str(quick(model, [1, -1, 1], x))
    with torch.device("meta"):
        assert str(quick(model, [1, -1, 1], x)) == expected


def test_rows_are_streamed_in_batches():
    sizes = []
    report = quick(lambda x: sizes.append(len(x)) or -x[:, 0], {0: 1}, rows(5001), batch_size=100)
    assert max(sizes) == 100
    assert (report.rows, report.data_rate.item()) == (5001, 1)


MILLION_ROWS = """
import resource, torch, monofast
x = torch.rand(1_000_000, 32)
x[:250_000, 1] *= -1
def model(x): return x[:, 0] * x[:, 1].sign()
monofast.audit(model, {0: 1}, x[:20_000])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
report = monofast.audit(model, {0: 1}, x)
print(report.data_rate.item(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
def test_a_million_rows_are_all_counted_and_never_copied():
    output = subprocess.check_output([sys.executable, "-c", MILLION_ROWS], text=True)
    rate, extra_kib = map(float, output.split())
    assert rate == pytest.approx(0.25, abs=1e-5)
    assert extra_kib < 64 * 1024  # half the size of the rows


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("wrap", [Function, lambda f: f], ids=["module", "callable"])
@pytest.mark.parametrize("share", [0.1, 1.1])
def test_an_output_that_is_not_finite_is_a_violation(wrap, bad, share):
    report = quick(wrap(lambda x: x[:, 0].where(x[:, 1] > share, bad)), {0: 1}, rows())
    assert not report.ok and not report.counterexamples
    assert report.data_rate.item() == (rows()[:, 1] <= share).double().mean()
    assert report.non_finite[1] <= share
    assert "NaN or infinity" in str(report)


def test_an_overflow_in_the_models_own_type_is_a_violation():
    report = quick(Function(lambda x: (100 * x[:, 0]).exp()), {0: 1}, rows())
    assert not report.ok and report.non_finite[0] > 0.88


def test_bounds_set_the_box():
    def parabola(x):
        return -((x[:, 0] - 2) ** 2)

    assert quick(parabola, {0: 1}, rows()).ok
    for bounds in [(0, 4), ([0, 0, 0], torch.tensor([4, 1, 1])), {"age": (0, 4)}]:
        report = quick(parabola, {0: 1}, rows(), bounds=bounds, feature_names=NAMES)
        assert report.data_rate == 0
        assert report.counterexamples[0].drop == pytest.approx(4, rel=1e-3)


def test_a_feature_with_one_value_is_still_audited():
    report = quick(lambda x: -x[:, 0], {0: 1}, torch.zeros(1, 2))
    assert report.data_rate == 1 and "its range is a guess" in str(report)


def test_a_masked_output_is_a_violation():
    report = quick(lambda x: np.ma.masked_greater(x[:, 0], 0.5), {0: 1}, rows().numpy())
    assert not report.ok and report.non_finite[0] > 0.5


@pytest.mark.parametrize("monotone", [[0, 0, 0], {}, {0: 0}])
def test_an_audit_without_a_constraint_does_not_pass(monotone):
    report = quick(lambda x: x[:, 0], monotone, rows())
    assert not report.ok and not report and "Nothing was audited" in str(report)


def test_the_report_reads_as_a_table_and_claims_no_proof():
    frame = pd.DataFrame(rows(300).numpy(), columns=NAMES)
    report = quick(lambda x: x["age"] - x["debt"], {"age": 1, "debt": 1}, frame)
    assert [line.split() for line in str(report).splitlines()[3:5]] == [
        ["age", "not", "fall", "0%", "(0.994%)", "0%", "(0.583%)", "none", "found"],
        ["debt", "not", "fall", "100%", "(100%)", "100%", "(100%)", "1"],
    ]
    assert not report and str(pickle.loads(pickle.dumps(report))) == str(report)
    clean = str(quick(lambda x: x["age"], {"age": 1}, frame))
    assert clean.startswith("No violation found") and "can miss" in clean


def first(x):
    return x[:, 0]


@pytest.mark.parametrize(
    ("model", "x", "options", "message"),
    [
        (object(), rows(), {}, "model must be callable"),
        (first, torch.zeros(0, 3), {}, r"x must be \[rows, features\]"),
        (first, torch.zeros(3), {}, r"x must be \[rows, features\]"),
        (first, [[0, 1], [2, np.inf]], {}, "x holds inf in row 1, feature 1"),
        (first, pd.DataFrame({"a": [np.nan, np.nan]}), {}, "'a' has a sign, but is blank"),
        (first, pd.DataFrame({"a": [1], "b": ["red"]}), {}, "column 'b' of x must hold real"),
        (first, rows(), {"bounds": (1, 0)}, "low <= high"),
        (first, rows(), {"bounds": (0, [1, 1])}, r"bounds must be \(low, high\)"),
        (first, rows(), {"bounds": {"age": (0, 1)}}, "bounds names the unknown feature"),
        (first, rows(), {"samples": 0}, "samples must be"),
        (first, rows(), {"step": 2}, "step is a fraction"),
        (first, rows(), {"samples": 2.5}, "samples must be an integer"),
        (first, rows(), {"batch_size": 1}, "batch_size must be at least 2"),
        (lambda x: x[:, 0] * 1j, rows(), {}, "array of real numbers"),
        (lambda x: x[:, 0] * 1j, rows().numpy(), {}, "array of real numbers"),
        (mlp(3, 1).half(), 1e6 * rows(), {}, "overflows torch.float16"),
        (lambda x: x.sum(), rows(), {}, r"must return shape \[rows\]"),
        (lambda x: {"y": x}, rows(), {}, "must return one tensor or array"),
        (lambda x: nn.functional.dropout(x[:, 0]), rows(), {}, "must be deterministic"),
        (lambda x: x[:, 0] - x[:, 0].mean(), rows(), {}, "treat each row alone"),
    ],
)
def test_bad_input_is_named(model, x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit(model, {0: 1}, x, **options)


def test_a_report_pickled_without_the_newer_fields_opens():
    report = quick(lambda x: -x[:, 0], {0: 1}, rows())
    text = str(report)
    del report.__dict__["tested"]
    for name in ("pair", "values", "time", "output_time"):
        del report.counterexamples[0].__dict__[name]
    opened = pickle.loads(pickle.dumps(report))
    assert str(opened) == text and opened.tested.tolist() == [500]
