import json

import pytest
import torch
from torch import nn

from bench.experiments import dual_rule
from bench.experiments.dual_rule_problems import tables
from bench.experiments.dual_rule_training import worst_rate


def test_the_quick_run(tmp_path, capsys):
    dual_rule.main(["--quick", "--parts", "batch 8", "long", "dial", "--out", str(tmp_path)])
    runs = json.loads((tmp_path / "dual_rule.json").read_text())
    assert [run["part"] for run in runs] == ["batch 8"] * 4 + ["long"] + ["dial"] * 4
    assert all(run["free_rate"] > 0.9 for run in runs)
    assert "| long | 1 | 0 | 0 |" in capsys.readouterr().out


def test_the_summary_of_known_runs():
    early, late = [1.0] + [0.5] * 7 + [0.0] * 7, [0.0, 0.0, 0.01, 0.03]
    runs = [
        {"real": True},
        {"real": True, "rates": early + late, "fit": 0.5, "loss_ratio": 1.25},
        {"real": False, "rates": [0.0] * 19, "fit": 0.0, "loss_ratio": 9.0},
    ]
    expected = ["3", "1", "1", "0.50%", "1.00%", "12.5%", "3.0%", "25%", "1.250"]
    assert dual_rule.summary(runs) == expected


def test_the_rate_is_the_worst_share_of_negative_slopes():
    x = torch.tensor([[-1.0, 1, 1], [1, 1, 1], [1, -1, 1], [1, -1, 1]])
    assert worst_rate(nn.ReLU(), torch.tensor([1, 1, 1]), x) == 0
    assert worst_rate(nn.ReLU(), torch.tensor([-1, -1, 0]), x) == 0.75


def test_a_raw_table_becomes_numbers_with_its_signs(tmp_path):
    (tmp_path / "raw").mkdir()
    rows = ["red,low,1,9", "blue,high,,8", "red,,3,7", "blue,low,4,6", "red,high,5,5"]
    (tmp_path / "raw" / "wine.csv").write_text("\n".join(["colour,grade,age,price", *rows]))
    wine = {"file": "wine.csv", "target": "price", "task": "regression"}
    wine |= {"monotone": {"grade": 1, "age": -1}, "levels": {"grade": ["low", "high"]}}
    (tmp_path / "raw" / "tables.json").write_text(json.dumps({"wine": wine}))
    (problem,) = tables(tmp_path)
    assert problem.signs == [1, -1, 0, 0]
    assert problem.train.x.shape == (4, 4) and problem.train.x.isfinite().all()


def test_a_folder_without_tables_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        dual_rule.main([str(tmp_path)])
    assert "holds no benchmark files" in capsys.readouterr().err
