"""The one table of activations, which the penalty, `FusedMLP` and the sign switch all read."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monofast._native import native

Params = tuple[float, float, float]
"""The scale, the negative slope and the rate that a formula in csrc/jobs/activation.h takes."""

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
# PyTorch's softplus steps down by about exp(-threshold) where it turns linear. Its default counts
# as the smooth function, which is computed with a threshold whose step is too small for float64.
_DEFAULT_THRESHOLD, _SMOOTH_THRESHOLD = 20.0, 40.0


class Kind(NamedTuple):
    """An entry of the table. Its callables take the settings as their last arguments."""

    module: type[nn.Module]
    function: Callable[..., Tensor]
    settings: Mapping[str, Any] = {}
    """The attributes of the module that change the function, with their defaults."""
    family: str | None = None
    """The name of its formula in csrc/jobs/activation.h, or None if no kernel has one."""
    params: Callable[..., Params] = lambda *_: (1.0, 0.0, 1.0)
    flaw: Callable[..., str | None] = lambda *_: None
    """Says why the function may decrease somewhere, or returns None if it never does."""
    is_piecewise_linear: bool = False
    """Whether it is `z if z > 0 else negative_slope * z`, so that one bit gives its derivative."""


def _unless_positive(setting: str, may_be_zero: bool = False) -> Callable[..., str | None]:
    def flaw(value: float) -> str | None:
        if 0 < value < math.inf or (may_be_zero and value == 0):
            return None
        needed = "at least 0" if may_be_zero else "positive"
        return f"has {setting}={value}, which must be finite and {needed}"

    return flaw


def _dips(*_: Any) -> str:
    return "decreases over part of the negative axis"


def _softplus(z: Tensor, beta: float, threshold: float) -> Tensor:
    return F.softplus(z, beta, _SMOOTH_THRESHOLD if threshold >= _DEFAULT_THRESHOLD else threshold)


def _softplus_flaw(beta: float, threshold: float) -> str | None:
    if threshold >= _DEFAULT_THRESHOLD:
        return _unless_positive("beta")(beta)
    return f"steps down at its threshold={threshold}, which must be at least {_DEFAULT_THRESHOLD:g}"


KINDS = {
    "identity": Kind(
        nn.Identity,
        lambda z: z,
        family="leaky_relu",
        params=lambda: (1.0, 1.0, 1.0),
        is_piecewise_linear=True,
    ),
    "relu": Kind(nn.ReLU, F.relu, family="relu", is_piecewise_linear=True),
    "leaky_relu": Kind(
        nn.LeakyReLU,
        F.leaky_relu,
        {"negative_slope": 0.01},
        "leaky_relu",
        lambda negative_slope: (1.0, negative_slope, 1.0),
        _unless_positive("negative_slope", may_be_zero=True),
        is_piecewise_linear=True,
    ),
    "elu": Kind(
        nn.ELU,
        F.elu,
        {"alpha": 1.0},
        "elu",
        lambda alpha: (1.0, alpha, 1.0),
        _unless_positive("alpha", may_be_zero=True),
    ),
    "celu": Kind(
        nn.CELU,
        F.celu,
        {"alpha": 1.0},
        "elu",
        lambda alpha: (1.0, alpha, 1 / alpha if alpha else math.inf),
        _unless_positive("alpha"),
    ),
    "selu": Kind(nn.SELU, F.selu, {}, "elu", lambda: (_SELU_SCALE, _SELU_SCALE * _SELU_ALPHA, 1.0)),
    "softplus": Kind(
        nn.Softplus,
        _softplus,
        {"beta": 1.0, "threshold": _DEFAULT_THRESHOLD},
        "softplus",
        lambda beta, _: (1.0, 0.0, beta),
        _softplus_flaw,
    ),
    "tanh": Kind(nn.Tanh, torch.tanh, family="tanh"),
    "sigmoid": Kind(nn.Sigmoid, torch.sigmoid, family="sigmoid"),
    "gelu": Kind(
        nn.GELU, lambda z, form: F.gelu(z, approximate=form), {"approximate": "none"}, flaw=_dips
    ),
    "silu": Kind(nn.SiLU, F.silu, flaw=_dips),
    "mish": Kind(nn.Mish, F.mish, flaw=_dips),
    "hardswish": Kind(nn.Hardswish, F.hardswish, flaw=_dips),
    "relu6": Kind(nn.ReLU6, F.hardtanh, {"min_val": 0.0, "max_val": 6.0}),
    "hardtanh": Kind(nn.Hardtanh, F.hardtanh, {"min_val": -1.0, "max_val": 1.0}),
    "hardsigmoid": Kind(nn.Hardsigmoid, F.hardsigmoid),
    "logsigmoid": Kind(nn.LogSigmoid, F.logsigmoid),
    "softsign": Kind(nn.Softsign, F.softsign),
    "softshrink": Kind(nn.Softshrink, F.softshrink, {"lambd": 0.5}),
    "tanhshrink": Kind(nn.Tanhshrink, F.tanhshrink),
}
NAME_OF_MODULE = {kind.module: name for name, kind in KINDS.items()}
_FAMILY_CODES: dict[str, int] = {} if native is None else native.FAMILY_CODES


class Activation(NamedTuple):
    """An entry of `KINDS` with its settings. `make_activation` builds one."""

    name: str
    settings: tuple[Any, ...]
    params: Params
    numbers: tuple[float, ...]
    """The code of its family and its `params`, as the kernels read them. Empty without a kernel."""

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    @property
    def negative_slope(self) -> float:
        return self.params[1]

    @property
    def label(self) -> str:
        """The name for users to read, with the first setting if there is one."""
        return f"{self.name}({self.settings[0]})" if self.settings else self.name

    def is_identity(self) -> bool:
        return self.name == "identity"

    def of(self, z: Tensor) -> Tensor:
        return KINDS[self.name].function(z, *self.settings)

    def then(self, later: "Activation") -> "Activation | None":
        """Returns the one activation that equals this one followed by `later`, if there is one."""
        if self.name == "identity" or later.name == "identity":
            return later if self.name == "identity" else self
        if self.kind.is_piecewise_linear and later.kind.is_piecewise_linear:
            keeps_signs = self.negative_slope >= 0
            return leaky_relu(self.negative_slope * later.negative_slope) if keeps_signs else None
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return make_activation, (self.name, *self.settings)  # the codes may change between builds


def make_activation(name: str, *settings: Any) -> Activation:
    """Returns the activation of this name. Settings that are left out have their defaults."""
    if name == "leaky_relu" and settings and settings[0] in (0, 1):
        name, settings = "identity" if settings[0] else "relu", ()
    kind = KINDS[name]
    settings = (*settings, *[*kind.settings.values()][len(settings) :])
    params = kind.params(*settings)
    if kind.family is None or native is None:
        return Activation(name, settings, params, ())
    return Activation(name, settings, params, (float(_FAMILY_CODES[kind.family]), *params))


DEFAULTS = {name: make_activation(name) for name in KINDS}
IDENTITY, RELU = DEFAULTS["identity"], DEFAULTS["relu"]


def leaky_relu(negative_slope: float) -> Activation:
    return RELU if negative_slope == 0 else make_activation("leaky_relu", negative_slope)


def activation_of(module: nn.Module) -> Activation:
    """Returns what `module` computes. Its exact type must be one of `NAME_OF_MODULE`."""
    name = NAME_OF_MODULE[type(module)]
    if not KINDS[name].settings:
        return DEFAULTS[name]
    values = [getattr(module, setting) for setting in KINDS[name].settings]
    return make_activation(name, *[v if isinstance(v, str) else float(v) for v in values])
