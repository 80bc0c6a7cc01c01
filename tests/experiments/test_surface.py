import json

from bench.experiments import surface


def test_the_quick_run(tmp_path, capsys):
    surface.main(["--quick", "--out", str(tmp_path)])
    runs = json.loads((tmp_path / "surface.json").read_text())
    assert len(runs) == 3 * 2 * 2 and len(set(surface.SETTINGS)) == 27
    assert all(run["error"] < 0.2 for run in runs)  # a constant gives 0.6
    assert all(run["box_rate"] == 0 for run in runs if run["method"] == "SwitchMLP")
    assert "| constraint | 16 | 337 |" in capsys.readouterr().out
    assert (tmp_path / "surface.png").read_bytes().startswith(b"\x89PNG")
