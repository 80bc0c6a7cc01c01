"""Remembered tables, and the narrowing to the constrained outputs."""

import numpy as np
import pytest
import torch

import monofast as mf
from monofast.ops.index import read_index
from tests import backends, oracle

FORMS = {
    "ints": lambda signs: signs.tolist(),
    "floats": lambda signs: signs.double().tolist(),
    "tuples": lambda signs: tuple(map(tuple, signs.tolist())),
    "rows": lambda signs: [*signs.numpy().copy()],
    "array": lambda signs: np.asfortranarray(signs.numpy()),
    "tensor": lambda signs: signs.clone(),
    "bfloat16": lambda signs: signs.bfloat16(),
}


@pytest.mark.parametrize("widths", [[4, 40], [4, 9, 40], [4, 90, 90, 40]], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_few_constrained_outputs_match_autograd(device, widths, bias):
    model, x, twin, x64 = oracle.Case(widths, 20, bias=bias).build(torch.float64, device)
    signs = torch.zeros(40, 4, dtype=torch.int64)
    signs[3, 2], signs[3, 0], signs[17, 1], signs[39, 2] = 1, -1, 1, -1
    expected, upstream = oracle.hinge(twin, x64, signs, 0.3), torch.rand(4)
    with backends.assert_runs(device, backends.network_kernels("hinge", widths, x.dtype, device)):
        actual = mf.monotone_hinge(model, x, signs, 0.3)
        gradients = oracle.gradients(actual, upstream, model.parameters())
    oracle.assert_matches(
        [actual, *gradients],
        [expected, *oracle.gradients(expected, upstream, twin.parameters())],
        torch.float64,
    )


@pytest.mark.parametrize("form", FORMS)
def test_an_argument_edited_in_place_is_read_again(form):
    model, x, twin, x64 = oracle.Case([3, 8, 4], 10).build(torch.float64, "cpu")
    signs = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]])
    monotone = FORMS[form](signs)
    for output, feature, sign in [(1, 0, 1), (1, 0, -1), (2, 1, 1), (1, 0, 0)]:
        signs[output, feature] = sign
        if form == "tuples":
            monotone = FORMS[form](signs)
        else:
            monotone[output][feature] = sign
        actual = mf.monotone_hinge(model, x, monotone, 5.0)
        oracle.assert_matches(actual, oracle.hinge(twin, x64, signs, 5.0), torch.float64)


@pytest.mark.parametrize("form", sorted({*FORMS} - {"bfloat16"}))
def test_equal_arguments_share_a_table(form):
    x, signs = torch.ones(1, 3), torch.tensor([[0, 0, 0], [1, 0, -1]])
    assert read_index(FORMS[form](signs), x, (3, 2)) is read_index(FORMS[form](signs), x, (3, 2))


@pytest.mark.parametrize(
    "wrong",
    [[[1, 0, 0], [0]], [[1], [0], [0], [0]], [1, 0, 0, 0], [[1, 0], 0], [[2, 0], [0, 0]]],
    ids=str,
)
def test_a_remembered_table_does_not_stand_for_a_wrong_argument(wrong):
    read_index([[1, 0], [0, 0]], torch.ones(1, 2), (2, 2))
    with pytest.raises(ValueError, match="monotone"):
        read_index(wrong, torch.ones(1, 2), (2, 2))


def test_remembered_features_tell_an_index_from_a_bool():
    model, x = oracle.mlp(3, 4, 1), torch.ones(2, 3)
    mf.input_partials(model, x, [0, 1])
    with pytest.raises(TypeError, match="by index or name"):
        mf.input_partials(model, x, [0, True])
