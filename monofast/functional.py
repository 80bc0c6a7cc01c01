"""The partials and the hinge of a model, in closed form where that applies."""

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
    """Computes `∂model/∂x` for each row of `x`.

    Args:
        model: A module, or a deterministic callable that treats each sample alone.
        x: The input, `[..., features]`.
        features: The columns to differentiate in, by index or by name. The default is all of them.
        feature_names: The name of each column.

    Returns:
        The partials, `[..., outputs, features]`, differentiable in the model's parameters and in
        `x`. For a ReLU network the gradients of `x` and of the biases are zeros, and not None. A
        row whose output is not finite has NaN partials. For a model of series with an output at
        each step, these are the partials of each step's output in that step's features.

    Raises:
        TypeError: If `x` or the model's output is not a floating-point tensor.
        ValueError: If `x` does not fit the model, a feature is unknown, or the model mixes the
            samples of a batch.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
        >>> mf.input_partials(model, torch.rand(256, 4), features=[0, 3]).shape
        torch.Size([256, 1, 2])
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
    """Computes each constraint's penalty, the mean over rows of `[t − sign·∂model/∂x]₊`.

    It has no state, so its weight in the loss is yours to choose. `MonotoneConstraint` learns that
    weight. For a model of series, each step counts with the output that it moves most wrongly.

    Args:
        model: A module, or a deterministic callable that treats each sample alone.
        x: The points at which the signs should hold, `[..., features]`.
        monotone: The sign of each feature.
        t: The margin, in the units of the partials: a number, or one value per constraint.
        feature_names: The name of each column.

    Returns:
        One value per constraint, differentiable in the model's parameters, `x` and `t`. It is
        float32 for half-precision input, zero for no rows, and NaN if a row's output or partial is
        not finite.

    Raises:
        TypeError: If `x` or the model's output is not a floating-point tensor.
        ValueError: If the arguments do not fit each other, the model mixes the samples of a batch,
            or a constrained feature has no gradient, as one behind an embedding has not.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> _ = nn.init.constant_(model.weight, 0.5)
        >>> penalty = mf.monotone_hinge(model, torch.rand(8, 2), [+1, -1], t=0.25)
        >>> penalty.tolist()
        [0.0, 0.75]
        >>> penalty.sum().backward()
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
    """How the partials of a model are computed, as `which_path` reports it.

    Attributes:
        fused: Whether the closed form applies. If not, autograd differentiates the model twice.
        backend: `cpu-avx512`, `cpu-avx2`, `cpu-sse2` or `cpu-neon` for the CPU kernels; `cuda`;
            `pytorch` for the closed form on PyTorch's ops, where no kernel applies or PyTorch's
            matrix product is faster; or `autograd`.
        reason: Why, in words. It names the layer or hook that prevents fusing.

    Example:
        >>> mf.which_path(nn.Sequential(nn.Linear(4, 8), nn.Tanh())).backend
        'autograd'
    """

    fused: bool
    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{'fused, ' if self.fused else ''}{self.backend}: {self.reason}"


def which_path(model: Model, x: Tensor | None = None) -> ExecutionPath:
    """Says how the partials of a model are computed, and why.

    A model is fused only if it provably is a chain of `Linear`, `ReLU`, `LeakyReLU`, `Dropout` and
    `Identity`, in `Sequential`s or `FusedMLP`s: exact types, no hooks and no replaced `forward`.
    DDP, FSDP2 and `torch.compile` around it do not matter. Other models get the same answer from
    autograd. That costs one backward pass for each constrained output, and training then needs
    layers that PyTorch can differentiate twice, which `Hardsigmoid` is not.

    Args:
        model: A module or a callable.
        x: Input rows, since the backend can depend on their number. The default stands for 4096.

    Returns:
        An `ExecutionPath`.

    Raises:
        ValueError: If `x` does not fit a fused model.

    Example:
        >>> mf.which_path(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))).fused
        True
        >>> print(mf.which_path(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))))
        autograd: Tanh cannot be fused
    """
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
