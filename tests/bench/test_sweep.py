"""The sweep's contenders compute the same thing, and its command reports them."""

import dataclasses

import pytest
import torch

from bench import sweep
from bench.harness import check_agreement
from bench.sweep_cases import ENTRIES, contenders


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_twin_agrees_with_monofast(entry):
    for shape in sweep.shapes(0, [entry], 6, 1):
        widths = tuple(min(width, 40) for width in shape.widths[:3] + shape.widths[3:][-1:])
        small = dataclasses.replace(
            shape,
            rows=min(shape.rows, 20),
            widths=widths,
            dtype=torch.float64,
            n_features=min(shape.n_features, widths[0]),
        )
        with torch.set_grad_enabled(shape.backward):
            ours, plain = contenders(small)
            if entry == "MonotoneConstraint":  # whose twin draws other probes
                assert ours()[0].shape == plain()[0].shape
            else:
                check_agreement(ours, {"plain": plain}, 1e-6)


def test_a_seed_fixes_each_entrys_shapes():
    alone = [*sweep.shapes(3, ["FusedMLP"], 5, 2)]
    assert [shape for shape in sweep.shapes(3, [*ENTRIES], 5, 2) if shape in alone] == alone
    assert alone != [*sweep.shapes(4, ["FusedMLP"], 5, 2)]


@pytest.mark.parametrize(("ratio", "status"), [(1.1, 0), (1.2, 1)])
def test_the_status_says_whether_a_ratio_is_above_the_limit(monkeypatch, capsys, ratio, status):
    monkeypatch.setattr(sweep, "measure", lambda *_: (ratio, 1.0))
    assert sweep.main(["--shapes", "2", "--entries", "FusedMLP"]) == status
    assert f"| all | 2 | {ratio:.2f} | {ratio:.2f} | {2 * status} |" in capsys.readouterr().out
