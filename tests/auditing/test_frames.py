"""Frames of every library and dtype reach the model as they are, and columns go by name."""

import datetime
import decimal
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from monofast import SwitchMLP, audit
from tests.auditing.checks import mlp

pd = pytest.importorskip("pandas")
GRADES = ["poor", "fair", "good"]
COUNT = 60


def quick(*args, **kwargs):
    return audit(*args, samples=256, **kwargs)


def cycle(*cells):
    return [cells[row % len(cells)] for row in range(COUNT)]


def pandas_table():
    table = {
        "pay": np.linspace(0, 1, COUNT),
        "grade": pd.Categorical(cycle(*GRADES, None), GRADES, ordered=True),
        "city": pd.Categorical(cycle("b", "c", None), ["c", "unused", "b"]),
        "text": cycle("u", None, "v", "w", "u"),
        "mixed": pd.Series(cycle("u", 1, None), dtype=object),
        "objects": pd.Series(cycle("u", "v"), dtype=object),
        "lists": cycle([1], [2, 3]),
        "small": np.array(cycle(0, 7, 255), dtype=np.uint8),
        "huge": cycle(2**62 + 1, 2**62 + 3),
        "flag": cycle(True, False, False),
        "maybe": pd.array(cycle(True, None, False), dtype="boolean"),
        "count": pd.array(cycle(1, 2, None, 4), dtype="Int64"),
        "single": np.array(cycle(0.1, np.nan, 0.7), dtype=np.float32),
        "masked": pd.array(cycle(0.1, None, 0.7), dtype="Float64"),
        "sparse": pd.arrays.SparseArray(cycle(0, 0, 3)),
        "day": pd.to_datetime(cycle("2020-01-01", None, "2021-05-05"), utc=True),
        "blank": np.full(COUNT, np.nan),
        "no count": pd.array([None] * COUNT, dtype="Int8"),
        "no text": pd.Series([None] * COUNT, dtype=object),
        "no label": pd.Categorical([None] * COUNT),
        7: np.full(COUNT, 3),
    }
    return pd.DataFrame(table).set_axis(range(COUNT, 0, -1))


def polars_table():
    pl = pytest.importorskip("polars")
    return pl.DataFrame(
        {
            "pay": np.linspace(0, 1, COUNT),
            "grade": pl.Series(cycle(*GRADES, None), dtype=pl.Enum(GRADES)),
            "city": pl.Series(cycle("b", "c", None), dtype=pl.Categorical),
            "text": cycle("u", None, "v", "w", "u"),
            "lists": cycle([1], [2, 3]),
            "small": pl.Series(cycle(0, None, 255), dtype=pl.UInt8),
            "huge": cycle(2**62 + 1, 2**62 + 3),
            "maybe": cycle(True, None, False),
            "single": pl.Series(cycle(0.1, None, 0.7), dtype=pl.Float32),
            "money": cycle(decimal.Decimal("1.10"), decimal.Decimal("2.25")),
            "day": cycle(datetime.date(2020, 1, 1), None, datetime.date(2021, 5, 5)),
            "blank": pl.Series([None] * COUNT, dtype=pl.Float64),
            "no count": pl.Series([None] * COUNT, dtype=pl.Int8),
            "nothing": [None] * COUNT,
        }
    )


def arrow_table():
    pytest.importorskip("pyarrow")
    return polars_table().to_arrow()


def arrow_backed_table():
    pytest.importorskip("pyarrow")
    return pandas_table()[["pay", "text", "maybe", "count", "masked", "day"]].convert_dtypes(
        dtype_backend="pyarrow"
    )


def cells(table, name):
    column = table[name]
    return {repr(c) for c in (column.to_pylist() if hasattr(table, "field") else column.to_list())}


def schema(table):
    return list(table.dtypes.items()) if hasattr(table, "iloc") else table.schema


@pytest.mark.parametrize("make", [pandas_table, arrow_backed_table, polars_table, arrow_table])
def test_the_model_gets_the_users_own_columns_and_values(make):
    x = make()
    names = set(getattr(x, "column_names", x.columns)) - {"pay", "single", "masked"}
    seen = {name: set() for name in names}

    def model(table):
        assert type(table) is type(x) and schema(table) == schema(x)
        for name in names:
            seen[name] |= cells(table[:100], name)
        return -np.asarray(table["pay"], dtype=float)

    report = quick(model, {"pay": 1}, x)
    assert seen == {name: cells(x, name) for name in names}
    (example,) = pickle.loads(pickle.dumps(report)).counterexamples
    assert model(example.pair).tolist() == [example.y_low, example.y_high]
    assert model(example.x_high).tolist() == [example.y_high]
    assert example.values == (0, 1) and report.data_rate == 1


@pytest.mark.parametrize("make", [pandas_table, polars_table])
def test_an_ordered_category_moves_between_its_labels(make):
    def model(table):
        return [{"poor": 0, "fair": 2, "good": 1}.get(cell, 9) for cell in table["grade"]]

    report = quick(model, {"grade": 1}, make())
    assert report.counterexamples[0].values == ("fair", "good")
    assert "grade from fair to good takes the output from 2 to 1" in str(report)
    assert (report.tested.item(), report.data_rate.item()) == (45, pytest.approx(2 / 3))
    assert quick(model, {"grade": 1}, make().head(1), bounds={"grade": ("poor", "fair")}).ok
    with pytest.raises(ValueError, match="'grade' must be two of its levels"):
        quick(model, {"grade": 1}, make(), bounds={"grade": (0, 1)})
    pytest.importorskip("matplotlib").use("Agg")
    assert [label.get_text() for label in report.plot().axes[0].get_xticklabels()] == GRADES


@pytest.mark.parametrize("make", [pandas_table, polars_table])
@pytest.mark.parametrize("name", ["city", "text", "lists", "blank", "no count"])
def test_a_sign_that_cannot_be_tested_is_refused_by_name(make, name):
    with pytest.raises(ValueError, match=f"'{name}' has a sign, but"):
        quick(lambda table: table["pay"], {"pay": 1, name: 1}, make())


@pytest.mark.parametrize("make", [pandas_table, polars_table])
@pytest.mark.parametrize("name", ["day", "huge", "maybe", "small"])
def test_a_sign_follows_the_columns_own_order(make, name):
    x = make()
    ranks = {cell: rank for rank, cell in enumerate(sorted(c for c in set(x[name]) if pd.notna(c)))}

    def model(table):
        return [ranks.get(cell, -5) for cell in table[name]]

    assert quick(model, {name: 1}, x).ok
    assert quick(model, {name: -1}, x).data_rate == 1


def test_blank_rows_dilute_neither_the_rate_nor_the_bound():
    x = pd.DataFrame({"a": np.linspace(0, 1, 200)}).mask(lambda t: t > 0.2)
    filled = int(x["a"].notna().sum())
    assert quick(lambda t: -t["a"], {"a": 1}, x).data_rate == 1
    clean = quick(lambda t: t["a"], {"a": 1}, x)
    assert clean.ok and f"blank in {200 - filled} rows" in str(clean)
    assert clean.data_bound.item() == pytest.approx(1 - 0.05 ** (1 / filled))


def test_a_violation_that_needs_a_blank_is_found():
    x = pandas_table()
    report = quick(lambda t: t["pay"].where(t["count"].notna(), -t["pay"]), {"pay": 1}, x)
    assert report.data_rate == 0.25 and report.counterexamples[0].pair["count"].isna().all()
    assert not quick(lambda t: t["pay"] + t["single"], {"pay": 1}, x).ok


def plain_table():
    values = np.random.default_rng(0).random((300, 2))
    return pd.DataFrame(values, columns=["net pay", "age"])


@pytest.mark.parametrize(
    "error",
    [
        ValueError("no"),
        ValueError("this DataFrame is not the one that was expected"),
        TypeError("DataFrame has the wrong columns"),
        KeyError("age"),
        AssertionError(),
    ],
    ids=repr,
)
def test_a_refusal_of_the_frame_is_not_retried_with_an_array(error):
    def model(table):
        if hasattr(table, "columns"):
            raise error
        return table[:, 0]

    with pytest.raises(type(error)) as caught:
        quick(model, [1, 0], plain_table())
    assert caught.value is error


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    "model",
    [
        lambda a: a[:, 0] - a[..., 1],
        lambda a: a.reshape(-1, 2) @ np.array([1, -1]),
        lambda a: torch.from_numpy(a).double() @ torch.tensor([1, -1.0]).double(),
        lambda a: torch.tensor(a).float() @ torch.tensor([1, -1.0]),
        lambda a: np.array([row[0] * 1.0 - row[1] for row in a[:, :]]),
        lambda t: t.float() @ torch.tensor([1, -1.0]),
        lambda t: torch.tanh(t) @ torch.tensor([1, -1.0]),
        lambda t: t @ torch.tensor([1, -1.0]),
        lambda f: torch.tensor(f.to_numpy()) @ torch.tensor([1, -1.0]).double(),
    ],
)
def test_a_callable_that_takes_no_such_frame_still_works(library, model):
    x = pytest.importorskip(library).DataFrame({"n": cycle(0, 1, 2), "on": cycle(True, False)})
    assert quick(model, {"n": 1, "on": 1}, x).data_rate.tolist() == [0, 1]


def test_a_module_is_not_given_the_codes_of_labels():
    with pytest.raises(TypeError, match="column 'grade' of x must hold real numbers"):
        quick(mlp(2, 1), {"pay": 1}, pandas_table()[["pay", "grade"]])


def test_feature_names_may_rename_a_column_but_not_move_it():
    x = plain_table()
    assert not quick(lambda t: -t["net pay"], {"pay": 1}, x, feature_names=["pay", "age"]).ok
    with pytest.raises(ValueError, match="calls column 0 'age', but x has"):
        quick(lambda t: -t["age"], {"age": 1}, x, feature_names=["age", "pay"])


def test_a_model_that_reads_reordered_columns_by_position_is_refused():
    lightgbm, x = pytest.importorskip("lightgbm"), plain_table()
    trees = lightgbm.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1).fit(x, -x["net pay"])
    for predict in (trees.predict, trees.booster_.predict):
        with pytest.raises(ValueError, match="reads them by position"):
            quick(predict, {"net pay": 1}, x[["age", "net pay"]])


def test_a_switch_mlp_is_held_to_its_feature_names():
    x = plain_table()
    model = SwitchMLP({"age": 1, "net pay": -1}, (4,), feature_names=list(x))
    assert quick(model, {"age": 1}, x).ok and quick(model, {"age": 1}, x.to_numpy()).ok
    with pytest.raises(ValueError, match="reads them by position"):
        quick(model, {"net pay": 1}, x[["age", "net pay"]])


def test_a_series_of_signs_or_bounds_goes_by_its_labels():
    def model(table):
        return np.stack([table["age"] - table["net pay"]] * 2, 1)

    signs = pd.Series({"age": 0, "net pay": 1})
    assert quick(model, [signs, signs], plain_table()).data_rate.tolist() == [1, 1]
    high = pd.Series({"agee": 1, "net pay": 4})
    with pytest.raises(ValueError, match="no entry for feature 'age'"):
        quick(model, {"net pay": 1}, plain_table(), bounds=(0, high))


@pytest.mark.filterwarnings("error")
def test_a_pipeline_that_selects_by_name_takes_any_order_and_an_array():
    pytest.importorskip("sklearn")
    from sklearn import compose, linear_model, pipeline

    x = plain_table()
    select = compose.make_column_transformer(("passthrough", list(x)))
    model = pipeline.make_pipeline(select, linear_model.Ridge()).fit(x, x["age"] - x["net pay"])
    for table in (x[["age", "net pay"]], x.to_numpy()):
        report = quick(model.predict, {"net pay": 1, "age": 1}, table)
        rates = dict(zip(map(report.label, report.constraints), report.data_rate, strict=True))
        assert rates == {"net pay": 1, "age": 0}
    with pytest.raises(ValueError, match="the model has that name in another place"):
        quick(model.predict, {"age": 1}, x.to_numpy(), feature_names=["age", "net pay"])


@pytest.mark.parametrize("constrained", [False, True])
def test_lightgbm_on_a_raw_table(constrained):
    lightgbm = pytest.importorskip("lightgbm")
    folder = Path(os.environ.get("MONOFAST_DATA", "no data")) / "raw"
    if not folder.is_dir():
        pytest.skip("MONOFAST_DATA does not name a folder that holds raw/")
    task = json.loads((folder / "tables.json").read_text())["german"]
    x = pd.read_csv(folder / task["file"])
    y = x.pop(task["target"])
    for name in x.columns[[dtype.kind not in "biuf" for dtype in x.dtypes]]:
        x[name] = pd.Categorical(x[name], task["levels"].get(name), name in task["levels"])
    signs = [constrained * task["monotone"].get(name, 0) for name in x]
    settings = {"monotone_constraints": signs, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(x, y), 30)
    report = quick(booster.predict, task["monotone"], x)
    assert report.ok == constrained
    for example in report.counterexamples:
        assert booster.predict(example.pair).tolist() == [example.y_low, example.y_high]


def test_polars_keeps_nan_and_null_apart():
    pl = pytest.importorskip("polars")
    x = pl.DataFrame({"a": np.linspace(0, 1, COUNT), "b": cycle(None, np.nan, 0.5, np.nan)})
    for blank, share in ((pl.col("b").is_null(), 0.25), (pl.col("b").is_nan(), 0.5)):
        rule = pl.when(blank).then(-pl.col("a")).otherwise("a")
        assert quick(lambda t, rule=rule: t.select(rule), {"a": 1}, x).data_rate == share
