"""The partials and the hinge of a model, by the fused path where it applies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monofast.distributed import ddp
from monofast.fallback.partials import by_step, jacobian, worst_excess
from monofast.fallback.sweeps import Model, Wanted
from monofast.ops import backend, reference
from monofast.ops.chain import check_floating
from monofast.ops.hinge import Margin, chain_hinge, read_margin
from monofast.ops.partials import chain_partials
from monofast.ops.table import read_table
from monofast.spec import (
    Monotone,
    declared_sizes,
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
    module is differentiated as it will be deployed. A row whose output is not finite has NaN
    partials. For a model of series that has an output at each step, these are the partials of each
    step's output in that step's features.
    """
    check_floating(x, "x")
    columns = select_features(features, x.shape[-1], feature_names)
    chain = read_mlp(model)
    if not isinstance(chain, str):
        return ddp.averaged(model, chain_partials(chain, x, columns))
    index = backend.constant(tuple(columns), torch.int32, x.device)
    partials, outputs, traits = jacobian(model, x, Wanted(index))
    if traits.axes:
        partials = by_step(partials, traits.layout(x))
    else:
        partials = partials.reshape(*x.shape[:-1], outputs, len(columns))
    return ddp.averaged(model, partials.to(x.dtype))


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
    for no rows, and NaN if any row's output or partial is not finite. For a model of series, each
    step counts with the output that it moves most wrongly.
    """
    chain = read_mlp(model)
    if not isinstance(chain, str):
        return ddp.averaged(model, chain_hinge(chain, x, monotone, t, feature_names))
    check_floating(x, "x")
    # The outputs can be counted only after the model has run, and the features are needed before.
    declared = declared_sizes(monotone)[1]
    assumed = declared or 1
    table = read_table(monotone, x, (x.shape[-1], assumed), feature_names)
    partials, outputs, traits = jacobian(model, x, Wanted(table.features, table.kept), declared)
    if traits.without_gradient:
        _refuse_features_without_gradient(table.features.tolist(), traits.without_gradient)
    if outputs != assumed:
        table = read_table(monotone, x, (x.shape[-1], outputs), feature_names)
    table = table.narrow or table
    margin = read_margin(t, table)
    if traits.axes:
        values = worst_excess(partials, table, margin)
    else:
        values = reference.excess(partials, table, table.signs, margin)
    return ddp.averaged(model, reference.mean_over_rows(values))


def _refuse_features_without_gradient(features: list[int], without: tuple[int, ...]) -> None:
    if stuck := sorted({*features} & {*without}):
        raise ValueError(
            f"Feature {stuck[0]} reaches the output only through an embedding, a comparison or "
            "another step, so a penalty on its partials cannot act. Use MonotoneConstraint, "
            "which compares pairs of points there."
        )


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
