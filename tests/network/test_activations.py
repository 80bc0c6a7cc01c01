"""The table of activations says what torch's modules do."""

import itertools
import math
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import monofast as mf
from monofast._native import native
from monofast.network.activations import KINDS, activation_of, make_activation
from monofast.ops import backend

MODULES = [
    *(kind.module() for kind in KINDS.values()),
    *(nn.LeakyReLU(slope) for slope in (-0.3, 0.0, 0.2, 1.0, 2.5)),
    *(nn.ELU(alpha) for alpha in (-0.5, 0.0, 1.7)),
    *(nn.CELU(alpha) for alpha in (0.25, 3.0)),
    *(nn.Softplus(*settings) for settings in ((0.5, 20), (4, 30), (-1, 20), (1, 2))),
    nn.GELU("tanh"),
    nn.Hardtanh(-0.5, 3.0),
    nn.Softshrink(1.5),
]
LINEAR = [module for module in MODULES if activation_of(module).kind.is_piecewise_linear]
Z = torch.linspace(-50, 50, 100_001, dtype=torch.float64)


def flaw_of(module):
    activation = activation_of(module)
    return activation.kind.flaw(*activation.settings)


@pytest.mark.parametrize("module", MODULES, ids=repr)
def test_an_entry_computes_what_its_module_does(module):
    z = Z.clone().requires_grad_()
    ours, theirs = activation_of(module).of(z), module(z)
    # Ours leaves out the step of exp(-20) / beta that softplus has at its threshold.
    tolerance = 1e-8 if isinstance(module, nn.Softplus) else 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    derivatives = [torch.autograd.grad(y.sum(), z) for y in (ours, theirs)]
    torch.testing.assert_close(*derivatives, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", KINDS)
def test_an_entry_lists_its_modules_settings_and_their_defaults(name):
    kind = KINDS[name]
    module = kind.module()
    settings = vars(module).keys() - vars(nn.Module()).keys() - {"inplace"}
    assert {setting: getattr(module, setting) for setting in settings} == kind.settings
    assert activation_of(module) == make_activation(name)


@pytest.mark.parametrize("module", MODULES, ids=repr)
def test_there_is_a_flaw_exactly_where_the_function_decreases(module):
    if isinstance(module, nn.Softplus) and module.beta < 0:
        assert flaw_of(module)  # it rises, but the kernels' formula needs a positive rate
    else:
        decreases = bool((activation_of(module).of(Z).diff() < -1e-14).any())
        assert (flaw_of(module) is not None) == decreases


@pytest.mark.parametrize("module", [nn.LeakyReLU, nn.ELU, nn.CELU, nn.Softplus])
@pytest.mark.parametrize("setting", [math.nan, math.inf, -1.0])
def test_a_setting_out_of_range_is_a_flaw(module, setting):
    assert "must be finite" in flaw_of(module(setting))


@pytest.mark.parametrize("module", MODULES, ids=repr)
def test_piecewise_linear_means_one_slope_on_each_side(module):
    activation = activation_of(module)
    if activation.kind.is_piecewise_linear:
        assert torch.equal(module(Z), Z.where(Z > 0, activation.negative_slope * Z))
    elif activation.settings != (0.0,):  # which makes an ELU a ReLU
        assert not torch.allclose(module(2 * Z), 2 * module(Z))


def test_a_merged_activation_is_one_after_the_other():
    z = Z[::100]
    for first, second in itertools.product(MODULES, repeat=2):
        merged = activation_of(first).then(activation_of(second))
        if merged is not None:
            torch.testing.assert_close(merged.of(z), second(first(z)), rtol=1e-14, atol=1e-8)
        elif first in LINEAR and second in LINEAR:
            assert first.negative_slope < 0


@pytest.mark.parametrize(
    "module", [m for m in MODULES if activation_of(m).kind.family and not flaw_of(m)], ids=repr
)
def test_the_kernels_formula_is_the_modules(device, module):
    """With one weight of +1, a sign switch is its activation."""
    z = Z[::97, None].to(device, torch.float32)
    y = mf.switch_linear(z, z.new_ones(1, 1), None, module)
    torch.testing.assert_close(y, module(z.double()).float(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("module", MODULES, ids=repr)
def test_a_pickle_holds_names_and_no_codes(module):
    activation = activation_of(module)
    assert pickle.loads(pickle.dumps(activation._replace(numbers=(99.0,)))) == activation


@pytest.mark.kernels
def test_python_and_the_kernels_know_the_same_families():
    assert {kind.family for kind in KINDS.values()} - {None} == native.FAMILY_CODES.keys()


def test_an_unknown_activation_is_an_error():
    class Bent(nn.ReLU):
        pass

    with pytest.raises(KeyError):
        make_activation("swish")
    for unknown in ("swish", nn.PReLU(), Bent()):
        with pytest.raises(ValueError, match="would not be guaranteed monotone"):
            mf.SwitchLinear(2, 2, activation=unknown)


@pytest.mark.kernels
def test_a_family_that_the_kernels_lack_is_an_error():
    kind = KINDS["tanh"]._replace(family="unwritten")
    with mock.patch.dict(KINDS, new=kind), pytest.raises(KeyError, match="unwritten"):
        make_activation("new")


@pytest.mark.kernels
@pytest.mark.parametrize("code", [-1.0, 99.0, math.nan, "one past the last"])
def test_an_unknown_family_code_is_an_error(device, code):
    code = float(len(native.FAMILY_CODES)) if isinstance(code, str) else code
    relu = make_activation("relu")
    forged = relu._replace(numbers=(code, *relu.numbers[1:]))
    x = torch.ones(4, 2, device=device)
    assert backend.select_backend("switch_forward", x, (), (2, 2))
    with pytest.raises((ValueError, RuntimeError), match="activation is unknown"):
        mf.switch_linear(x, x[:2], None, forged)
