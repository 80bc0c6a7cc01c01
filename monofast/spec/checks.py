"""Checks the arguments that are single numbers."""

import math
import numbers
import operator
from typing import Any


def number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def fraction(value: Any, name: str) -> float:
    if not 0 <= number(value, name) < 1:
        raise ValueError(f"{name} must be in [0, 1), got {value}")
    return float(value)


def optional_positive(value: Any, name: str) -> float:
    """Returns a positive setting, or 0 for None, since the kernels take 0 to mean unset."""
    if value is None:
        return 0.0
    if not 0 < number(value, name) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def integer(value: Any, name: str, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    whole = operator.index(value)
    if whole < least or (most is not None and whole > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return whole
