"""The partials and the hinge of a model, by the fused path where it applies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monofast._native import native
from monofast.distributed import ddp
from monofast.fallback.partials import by_step, jacobian, worst_excess
from monofast.fallback.sweeps import Model, Wanted
from monofast.network.capture import capture_relu_mlp
from monofast.ops import backend
from monofast.ops.index import read_index
from monofast.ops.mlp import reference
from monofast.ops.mlp.hinge import Margin, network_hinge, read_margin
from monofast.ops.mlp.partials import network_partials
from monofast.spec.monotone import Monotone, declared_sizes, select_features
from monofast.spec.tensors import check_floating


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
    network = capture_relu_mlp(model).network
    if network is not None:
        return ddp.averaged(model, network_partials(network, x, columns))
    wanted = backend.constant(tuple(columns), torch.int32, x.device)
    partials, outputs, traits = jacobian(model, x, Wanted(wanted))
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
    network = capture_relu_mlp(model).network
    if network is not None:
        return ddp.averaged(model, network_hinge(network, x, monotone, t, feature_names))
    check_floating(x, "x")
    # The outputs can be counted only after the model has run, and the features are needed before.
    declared = declared_sizes(monotone)[1]
    assumed = declared or 1
    index = read_index(monotone, x, (x.shape[-1], assumed), feature_names)
    partials, outputs, traits = jacobian(model, x, Wanted(index.features, index.kept), declared)
    if traits.without_gradient:
        _refuse_features_without_gradient(index.features.tolist(), traits.without_gradient)
    if outputs != assumed:
        index = read_index(monotone, x, (x.shape[-1], outputs), feature_names)
    index = index.narrow or index
    margin = read_margin(t, index)
    if traits.axes:
        values = worst_excess(partials, index, margin)
    else:
        values = reference.excess(partials, index, index.signs, margin)
    return ddp.averaged(model, reference.mean_over_rows(values))


def _refuse_features_without_gradient(features: list[int], without: tuple[int, ...]) -> None:
    if stuck := sorted({*features} & {*without}):
        raise ValueError(
            f"Feature {stuck[0]} reaches the output only through an embedding, a comparison or "
            "another step, so a penalty on its partials cannot act. Use MonotoneConstraint, "
            "which compares pairs of points there."
        )


@dataclass(frozen=True)
class ExecutionPath:
    """How the partials of a model are computed."""

    fused: bool
    """Whether the closed form applies; if not, autograd differentiates the model twice."""
    backend: str
    """`cpu-<instruction set>`, `cuda`, `pytorch` (the closed form on its ops) or `autograd`."""
    reason: str

    def __str__(self) -> str:
        return f"{'fused, ' if self.fused else ''}{self.backend}: {self.reason}"


def which_path(model: Model, x: Tensor | None = None) -> ExecutionPath:
    """Which path `model` gets, and why. The backend can depend on the number of rows in `x`."""
    network, reason = capture_relu_mlp(model, gather=False)
    if network is None:
        return ExecutionPath(False, "autograd", reason)
    if x is None:
        x = network.weights[0][:1].detach().expand(4096, -1)
    rows, widths = network.penalty_rows(x)
    load = (rows.shape[0], network.activations)
    engine = backend.select_backend("hinge_forward", rows, network.parameters, widths, 1, load)
    if engine is not None:
        return ExecutionPath(True, engine.describe(), "a plain MLP")
    if native is None:
        why = "but monofast was installed without its native kernels"
    else:
        why = "for which no kernel on this device is faster"
    return ExecutionPath(True, "pytorch", f"a plain MLP, {why}")
