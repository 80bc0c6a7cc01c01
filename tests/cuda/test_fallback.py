"""Without usable kernels, everything still gives the right answer, after one warning."""

import sys
import warnings

import pytest

from monofast.ops import backend
from monofast.ops.backend.cuda import CudaEngine
from tests.cuda.training import Trainer, assert_same_training


@pytest.mark.parametrize("reason", ["were not built", "could not query the device"])
def test_training_goes_on_after_one_warning(monkeypatch, reason):
    expected = Trainer("cpu").state_after(3)
    if reason == "were not built":
        monkeypatch.setitem(sys.modules, "monofast._cuda", None)
    else:
        pytest.importorskip("monofast._cuda")
    # Host tensors stand in for those of a card that the real module cannot use.
    monkeypatch.setitem(backend.ENGINES, "cpu", CudaEngine())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = Trainer("cpu").state_after(3)
    assert_same_training(actual, expected)
    (message,) = (str(warning.message) for warning in caught)
    assert reason in message and "reinstall monofast with nvcc" in message
