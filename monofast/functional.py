"""The partials and the hinge of a model, by the fused path where it applies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monofast import general
from monofast.general import Model
from monofast.ops import backend, reference
from monofast.ops.chain import as_rows, check_floating
from monofast.ops.hinge import Margin, chain_hinge, read_margin
from monofast.ops.partials import chain_partials
from monofast.ops.table import read_table
from monofast.spec import (
    Monotone,
    constrained_outputs,
    declared_sizes,
    parse_monotone,
    select_features,
)
from monofast.structure import read_mlp


def input_partials(
    model: Model,
    x: Tensor,
    features: Sequence[Any] | None = None,
    *,
    feature_names: Sequence[Any] | None = None,
) -> Tensor:
    """`∂model/∂x`, shaped `[..., outputs, features]` and differentiable in `model` and `x`.

    `features` lists columns by index or by one of `feature_names`; the default is all of them. A
    module is differentiated as it will be deployed. A row whose input or output is not finite has
    NaN partials.
    """
    check_floating(x, "x")
    columns = select_features(features, x.shape[-1], feature_names)
    chain = read_mlp(model)
    if not isinstance(chain, str):
        return chain_partials(chain, x, columns)
    index = backend.constant(tuple(columns), torch.int32, x.device)
    partials, y = general.jacobian(model, as_rows(x), index)
    return partials.to(x.dtype).reshape(*x.shape[:-1], y.shape[1], len(columns))


def monotone_hinge(
    model: Model,
    x: Tensor,
    monotone: Monotone,
    t: Margin = 1e-4,
    *,
    feature_names: Sequence[Any] | None = None,
) -> Tensor:
    """For each constraint, the mean over rows of `[t − sign·∂model/∂x]₊`.

    Constraints are ordered by output, then by feature. `t` is a number or one value per
    constraint, in the units of the partials. The result is float32 for half-precision input, zero
    for no rows, and NaN if any row's input, output or partial is not finite.
    """
    chain = read_mlp(model)
    if not isinstance(chain, str):
        return chain_hinge(chain, x, monotone, t, feature_names)
    check_floating(x, "x")
    # The outputs can be counted only after the model has run, and the features are needed before.
    assumed = declared_sizes(monotone)[1] or 1
    table = read_table(monotone, x, (x.shape[-1], assumed), feature_names)
    swept = None
    if assumed > 1:
        swept = constrained_outputs(parse_monotone(monotone, x.shape[-1], assumed, feature_names))
    partials, y = general.jacobian(model, as_rows(x), table.features, swept)
    if y.shape[1] != assumed:
        table = read_table(monotone, x, (x.shape[-1], y.shape[1]), feature_names)
    values = reference.excess(partials, table, table.signs, read_margin(t, table))
    return reference.mean_over_rows(values)


@dataclass(frozen=True)
class Path:
    """How the partials of a model are computed."""

    fused: bool
    """Whether the closed form applies; if not, autograd differentiates the model twice."""
    backend: str
    """`cpu-<instruction set>`, `cuda`, `pytorch` (the closed form on its ops) or `autograd`."""
    reason: str

    def __str__(self) -> str:
        return f"{'fused, ' if self.fused else ''}{self.backend}: {self.reason}"


def which_path(model: Model, x: Tensor | None = None) -> Path:
    """Which path `model` gets, and why. The backend can depend on the number of rows in `x`."""
    chain = read_mlp(model, gather=False)
    if isinstance(chain, str):
        return Path(False, "autograd", chain)
    if x is None:
        x = chain.weights[0][:1].detach().expand(4096, -1)
    rows, widths = chain.penalty_rows(x)
    load = (rows.shape[0], chain.slopes)
    engine = backend.pick("hinge_forward", rows, chain.parameters, widths, 1, load)
    if engine is None:
        return Path(True, "pytorch", "a plain MLP, for which no kernel on this device is faster")
    return Path(True, engine.describe(rows), "a plain MLP")
