"""The checks that other tests rely on can fail."""

import pytest
import torch

import monofast as mf
from monofast._native import native
from tests import backends, oracle


def test_a_small_tensor_cannot_hide_beside_a_large_one():
    large, small = torch.randn(100, 100), torch.full((3,), 0.01)
    with pytest.raises(AssertionError, match="tensor 1"):
        oracle.assert_matches([large, -small], [large, small], torch.bfloat16)


@pytest.mark.parametrize("wrong", [0.0, torch.nan, torch.inf])
def test_one_wrong_element_of_a_large_tensor_is_seen(wrong):
    expected = torch.ones(100, 100)
    actual = expected.clone()
    actual[-1, -1] = wrong
    with pytest.raises(AssertionError):
        oracle.assert_matches(actual, expected, torch.bfloat16)


def test_zero_is_matched_exactly_unless_there_is_an_absolute_tolerance():
    actual, expected = torch.full((4,), 1e-9), torch.zeros(4)
    oracle.assert_matches(actual, expected, torch.float32, atol=2e-9)
    with pytest.raises(AssertionError):
        oracle.assert_matches(actual, expected, torch.float32)


@pytest.mark.parametrize("widths", [[1, 64, 64, 1], [20, 129, 129, 129, 129, 2]], ids=str)
def test_rows_are_distinct_in_bfloat16(widths):
    _, x, *_ = oracle.Case(widths, 333).build(torch.bfloat16, "cpu")
    assert len(x.unique(dim=0)) == 333


@pytest.mark.skipif(native is None, reason="every op is a fallback")
def test_a_fallback_is_seen():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Mish(), torch.nn.Linear(4, 1))
    with pytest.raises(pytest.fail.Exception), backends.assert_runs("cpu", {"partials_forward"}):
        mf.input_partials(model, torch.ones(2, 3))
