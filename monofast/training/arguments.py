"""Reads those arguments of a `MonotoneConstraint` that are more than a number."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import distributed as dist

from monofast.network.capture import capture_relu_mlp
from monofast.ops.dual.arguments import SOURCES
from monofast.spec.checks import integer
from monofast.spec.monotone import Monotone, declared_sizes

_WIDEST = 2**28


def source_codes(sources: str | Sequence[str]) -> list[int]:
    several = isinstance(sources, Iterable) and not isinstance(sources, str)
    names: list[Any] = list(sources) if several else [sources]
    if not names or any(name not in SOURCES for name in names) or len(set(names)) < len(names):
        raise ValueError(f"sources must be distinct names out of {SOURCES}, got {sources!r}")
    return [SOURCES.index(name) for name in names]


def model_sizes(
    model: Any,
    monotone: Monotone,
    feature_names: Sequence[Any] | None,
    in_features: int | None,
    out_features: int | None,
) -> tuple[int, int]:
    """Returns the numbers of inputs and outputs, from the first argument that gives them."""
    network = capture_relu_mlp(model, gather=False).network
    if network is not None:
        sizes = network.weights[0].shape[-1], network.weights[-1].shape[0]
        given = {"in_features": in_features, "out_features": out_features}
        for (name, stated), size in zip(given.items(), sizes, strict=True):
            if stated not in (None, size):
                raise ValueError(f"{name} is {stated}, but the model has {size}")
        return sizes
    inputs, outputs = declared_sizes(monotone)
    if in_features is None:
        in_features = inputs if feature_names is None else len(feature_names)
    if in_features is None:
        raise ValueError(
            "Cannot infer this model's input size. Pass in_features= or feature_names=."
        )
    inputs = integer(in_features, "in_features", 1, _WIDEST)
    out_features = (outputs or 1) if out_features is None else out_features
    return inputs, integer(out_features, "out_features", 1, _WIDEST)


def process_group(value: Any) -> Any:
    is_group = dist.is_available() and isinstance(value, dist.ProcessGroup)
    if not (is_group or value is None or value is False):
        raise TypeError(
            f"process_group must be a process group with this rank, None or False, got {value!r}"
        )
    return value
