import sys

import numpy as np
import pytest

from monofast.auditing import audit
from tests.auditing.checks import rows

pytest.importorskip("matplotlib").use("Agg")
NAMES = ["age", "income", "cost in $_$"]


def report_on(monotone):
    """Rises in age, and falls in income up to 0.5."""
    return audit(
        lambda x: x[:, 0] + (x[:, 1] - 0.5) ** 2, monotone, rows(), feature_names=NAMES, samples=512
    )


@pytest.mark.parametrize(("sign", "stretch"), [(1, (0, 0.5)), (-1, (0.5, 1))])
def test_violations_come_first_and_are_marked(tmp_path, sign, stretch):
    report = report_on([1, sign, 1])
    violated, *clean = report.plot(tmp_path / "audit.png").axes
    assert [axes.get_xlabel() for axes in (violated, *clean)] == [NAMES[i] for i in (1, 0, 2)]
    marked, pair = violated.collections
    positions = np.array(marked.get_segments())[..., 0]
    assert (positions.min(), positions.max()) == pytest.approx(stretch, abs=0.01)
    assert pair.get_offsets()[:, 0].tolist() == pytest.approx(stretch, abs=0.02)
    assert not any(axes.collections[0].get_segments() for axes in clean)
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")


def test_the_curves_are_the_models_response():
    (axes,) = report_on({"age": 1}).plot().axes
    assert len(axes.lines) > 1
    for line in axes.lines:
        age, output = line.get_data()
        assert output - output[0] == pytest.approx(age, abs=1e-6)


def test_panels_that_are_left_out_are_counted():
    figure = report_on([1, 1, 1]).plot(max_panels=1)
    assert [axes.get_xlabel() for axes in figure.axes] == ["income"]
    assert figure.get_suptitle() == "1 of 3 constraints"


def test_what_stops_a_plot_is_named(monkeypatch):
    with pytest.raises(ValueError, match="constrains no feature"):
        report_on([0, 0, 0]).plot()
    report = report_on([1, 0, 0])
    with pytest.raises(ValueError, match="max_panels must be at least 1"):
        report.plot(max_panels=0)
    monkeypatch.delitem(sys.modules, "monofast.auditing.plot")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="needs matplotlib"):
        report.plot()
