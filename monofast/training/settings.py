"""Checks the arguments of a constraint."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from torch import distributed as dist

from monofast.spec import Monotone, declared_sizes
from monofast.structure import read_mlp

SOURCES = ("rows", "moved", "box")
"""The kinds of probe, in the order of `Source` in csrc/jobs/probes.h."""


def number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def fraction(value: Any, name: str) -> float:
    if not 0 <= number(value, name) < 1:
        raise ValueError(f"{name} must be in [0, 1), got {value}")
    return float(value)


def positive_or_zero(value: Any, name: str) -> float:
    """A positive setting, or 0 for None, which is how the kernels spell it."""
    if value is None:
        return 0.0
    if not 0 < number(value, name) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def integer(value: Any, name: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return int(value)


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
    """The numbers of inputs and outputs, from the first argument that tells."""
    chain = read_mlp(model, gather=False)
    if not isinstance(chain, str):
        sizes = chain.weights[0].shape[-1], chain.weights[-1].shape[0]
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
            f"in_features is needed: monotone is a dict, and the model is no plain MLP ({chain})"
        )
    out_features = (outputs or 1) if out_features is None else out_features
    return integer(in_features, "in_features", 1, 2**28), integer(
        out_features, "out_features", 1, 2**28
    )


def process_group(value: Any) -> Any:
    is_group = dist.is_available() and isinstance(value, dist.ProcessGroup)
    if not (is_group or value is None or value is False):
        raise TypeError(
            f"process_group must be a process group with this rank, None or False, got {value!r}"
        )
    return value
