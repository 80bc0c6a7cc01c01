"""Checks that `x`, `feature_names` and a fitted model agree on the name of each column."""

import functools
from collections.abc import Sequence
from typing import Any

from monofast.layers.switch_mlp import SwitchMLP
from monofast.spec.monotone import read_feature_names


def fitted_names(model: Any) -> list[Any] | None:
    """Returns the column names that a model records, also through a method such as `predict`."""
    while isinstance(model, functools.partial):
        model = model.func
    owner = getattr(model, "__self__", model)
    if isinstance(owner, SwitchMLP):
        return list(owner.feature_names) or None
    # scikit-learn, CatBoost, and the boosters of XGBoost and LightGBM, in that order.
    for attribute in ("feature_names_in_", "feature_names_", "feature_names", "feature_name"):
        names = getattr(owner, attribute, None)
        if callable(names):
            names = names() if type(owner).__name__ == "Booster" else None
        if names is not None and not isinstance(names, str) and hasattr(names, "__len__"):
            names = [str(name) if isinstance(name, str) else name for name in names]
            made_up = [f"Column_{index}" for index in range(len(names))]  # LightGBM's defaults
            return None if names == made_up else names
    return None


def choose_names(
    given: Sequence[Any] | None, own: list[Any] | None, fitted: list[Any] | None, features: int
) -> list[Any] | None:
    """Returns the features' names. `given` may rename a column, but not to another's name."""
    source, known = "x", own
    if own is None and fitted is not None and len(fitted) == features:
        source, known = "the model", fitted
    names = read_feature_names(known if given is None else given, features)
    if given is not None and names is not None and known is not None:
        name = misplaced(names, known)
        if name is not None:
            remedy = "leave feature_names out" if own else "put x's columns in the model's order"
            raise ValueError(
                f"feature_names calls column {names.index(name)} {name!r}, but {source} has that "
                f"name in another place: its columns are {known}; {remedy}"
            )
    return names


def misplaced(names: list[Any], known: list[Any]) -> Any:
    """Returns the first of `names` that `known` has at another position, or None."""
    position = positions(names, known)
    return next((names[i] for i, at in enumerate(position) if at not in (None, i)), None)


def positions(names: list[Any], known: list[Any]) -> list[int | None]:
    """Finds each of `names` in `known`, where LightGBM has turned spaces into underscores."""
    exact = {name: index for index, name in enumerate(known)}
    loose = {str(name).replace(" ", "_"): index for index, name in enumerate(known)}
    return [exact.get(name, loose.get(str(name).replace(" ", "_"))) for name in names]
