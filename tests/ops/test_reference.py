"""The network ops where the CPU leaves them to PyTorch."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import monofast as mf
from monofast.ops.backend.cpu import CpuEngine
from tests import backends, oracle
from tests.ops import hinges


@pytest.fixture(autouse=True)
def no_kernels():
    with mock.patch.object(CpuEngine, "is_faster", lambda *_: False):
        yield


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@given(case=oracle.cases())
def test_the_hinge_matches_autograd(dtype, case):
    hinges.check(case, dtype, "cpu", 0.5, fused=False)


@given(case=oracle.cases(), data=st.data())
def test_the_partials_match_autograd(case, data):
    model, x, twin, x64 = case.build(torch.float64, "cpu")
    every = range(case.widths[0])
    features = data.draw(
        st.none() | st.permutations(every) | st.lists(st.sampled_from(every), min_size=1)
    )
    expected = oracle.partials(twin, x64.requires_grad_())[..., features or slice(None)]
    upstream = torch.randn(expected.shape, dtype=torch.float64)
    with backends.assert_runs("cpu", ()):
        actual = mf.input_partials(model, x.requires_grad_(), features)
        # Without `materialize_grads`, so that `x` and the biases must get zeros and not None.
        found = torch.autograd.grad(actual, [x, *model.parameters()], upstream)
    right = oracle.gradients(expected, upstream, [x64, *twin.parameters()])
    oracle.assert_matches([actual, *found], [expected, *right], torch.float64)
    with torch.no_grad():
        assert torch.equal(mf.input_partials(model, x, features), actual)


@pytest.mark.parametrize("widths", [[3, 1], [3, 2, 1], [3, 9, 1]], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_only_a_row_that_is_not_finite_has_nan_partials(widths, bad):
    model, x = oracle.mlp(*widths), torch.randn(4, 3)
    model[0].weight.data.abs_()  # so that the ReLUs hide minus infinity
    x[2, 1] = bad
    assert mf.input_partials(model, x).isnan().all(2).flatten().tolist() == [0, 0, 1, 0]


def test_a_lone_layers_partials_are_no_view_of_its_weight():
    model = oracle.mlp(3, 1)
    with torch.no_grad():
        mf.input_partials(model, torch.ones(1, 3)).zero_()
    assert model[0].weight.all()
