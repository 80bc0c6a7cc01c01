import dataclasses
import importlib.util
import json

import pytest
import torch

import monofast as mf
from bench.datasets import BENCHMARKS, available
from bench.experiments import networks, tabular
from bench.experiments.methods import METHODS, PAPER
from bench.experiments.training import Split, Task

INSTALLED = [m for m in METHODS if m not in tabular.PACKAGES or importlib.util.find_spec(m)]


def linear_task():
    x = torch.rand(3, 200, 13)
    y = 4 * (x[..., :1] - x[..., 5:6]) + 0.3 * torch.randn(3, 200, 1)
    return Task("compas", BENCHMARKS["compas"].signs, "MSE", *map(Split, x, y), target_scale=1)


@pytest.mark.parametrize(
    ("name", "count"), [("compas", 2069), ("loan", 673), ("auto", 417), ("heart", 1353)]
)
def test_the_papers_networks_have_its_parameter_counts(name, count):
    model = networks.paper_network(BENCHMARKS[name].signs, PAPER[name].first, PAPER[name].hidden)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_the_slides_layer_agrees_with_the_fused_one():
    layer, x = networks.PublishedSwitch(5, 3, first=False), torch.randn(8, 5)
    torch.testing.assert_close(layer(x), mf.switch_linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("method", INSTALLED)
def test_no_choice_reads_the_test_rows(method):
    task = linear_task()
    flipped = dataclasses.replace(task, test=Split(task.test.x, -task.test.y))
    predictions = []
    for each in (task, flipped):
        torch.manual_seed(0)
        chosen, _ = tabular.choose(each, method, steps=75)
        predictions.append(chosen.model(task.test.x))
    assert torch.equal(*predictions)


def test_scores_are_in_the_targets_own_units():
    task = dataclasses.replace(linear_task(), target_scale=3)
    prediction, y = torch.tensor([[-1.0], [2], [2], [2]]), torch.tensor([[1.0], [0], [0], [0]])
    scores = [
        dataclasses.replace(task, metric=metric).score(prediction, y) for metric in ("MSE", "RMSE")
    ]
    assert scores == [36, 6]
    assert dataclasses.replace(task, metric="accuracy").score(prediction, y.flip(0)) == 50


def test_the_table_holds_both_protocols():
    common = {"method": "paper", "data_rate": 0.25, "box_rate": 0, "seconds": 1, "parameters": 9}
    runs = [
        {**common, "score": score, "best_test_score": best}
        for score, best in [(10, 9), (12, 5), (14, 7)]
    ]
    assert tabular.table("auto", runs).splitlines()[-1] == (
        "| paper | 12.00 ± 2.00 | 25.0% | 0.0% | 1.00 | 9 | 6.00 ± 1.41 | 5.82 ± 0.26 |"
    )


def test_the_quick_run(data, tmp_path, capsys):
    tabular.main([str(data), "--quick", "--out", str(tmp_path), "--methods", *INSTALLED])
    printed = capsys.readouterr().out
    for name in available(data):
        assert f"| {name} |" in printed
        runs = json.loads((tmp_path / f"tabular_{name}.json").read_text())
        assert [run["method"] for run in runs] == INSTALLED
        for run in runs:
            if run["method"] in ("SwitchMLP", "slides", "mononet", "lightgbm"):
                assert run["data_rate"] == run["box_rate"] == 0
            if (name, run["method"]) in [("auto", "constraint"), ("auto", "SwitchMLP")]:
                assert run["score"] < 20  # predicting the mean gives about 60


def test_a_folder_without_data_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        tabular.main([str(tmp_path), "--methods", "constraint"])
    assert "holds no benchmark files" in capsys.readouterr().err
