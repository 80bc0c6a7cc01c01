"""Reads the `monotone` argument into a list of constraints."""

import contextlib
import functools
import numbers
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike
from torch.compiler import is_compiling

Monotone = Mapping[Any, int] | Sequence[int] | Sequence[Sequence[int]] | ArrayLike
"""A sign per feature, a dict from feature to sign, or a matrix `[outputs, features]` of signs."""


class Requirement(NamedTuple):
    """`output` must not fall (`sign` +1) or not rise (`sign` -1) as `feature` rises."""

    output: int
    feature: int
    sign: int


def declared_sizes(monotone: Monotone) -> tuple[int | None, int | None]:
    """Returns the numbers of features and of outputs that `monotone` implies, or None for each."""
    signs = _plain(monotone)
    if isinstance(signs, Mapping):
        return None, None
    return (len(signs[0]), len(signs)) if _is_matrix(signs) else (len(signs), None)


def parse_monotone(
    monotone: Monotone,
    in_features: int,
    out_features: int,
    feature_names: Sequence[Any] | None = None,
) -> tuple[Requirement, ...]:
    """Returns the constraints that `monotone` states, ordered by output and then by feature."""
    names = columns_by_name(read_feature_names(feature_names, in_features))
    signs = _plain(monotone, names)
    if isinstance(signs, Mapping):
        rows = [_dict_signs(signs, in_features, names)] * out_features
    elif _is_matrix(signs):
        if len(signs) != out_features:
            raise ValueError(
                f"monotone has {len(signs)} rows, but the model has {out_features} outputs; give "
                "one row of signs per output"
            )
        rows = [_vector_signs(row, in_features) for row in signs]
    else:
        rows = [_vector_signs(signs, in_features)] * out_features
    return tuple(
        [
            Requirement(output, feature, sign)
            for output, row in enumerate(rows)
            for feature, sign in row
            if sign
        ]
    )


def constrained_outputs(constraints: Sequence[Requirement]) -> tuple[int, ...]:
    return tuple(sorted({constraint.output for constraint in constraints}))


def select_features(
    features: Any, in_features: int, feature_names: Sequence[Any] | None = None
) -> Sequence[int]:
    """Returns the indices of the columns that `features` lists, or all of them for None."""
    names = columns_by_name(read_feature_names(feature_names, in_features))
    if features is None:
        return range(in_features)
    keys = features.tolist() if hasattr(features, "tolist") else features
    keys = [keys] if isinstance(keys, (int, str)) else keys
    if not isinstance(keys, (list, tuple, Iterable)):
        raise TypeError(f"features must list columns by index or name, got {features!r}")
    if not names and isinstance(keys, (list, tuple, range)) and not is_compiling():
        with contextlib.suppress(TypeError):  # keys that cannot be cached are handled below
            return _remembered_indices(in_features, *keys)
    return [feature_index(key, in_features, names, "features") for key in keys]


@functools.lru_cache(maxsize=256, typed=True)  # typed, since True is not the column 1
def _remembered_indices(in_features: int, *keys: Any) -> tuple[int, ...]:
    if not all(isinstance(key, numbers.Integral) for key in keys):
        raise TypeError("only integers are cached, since a tensor's value can change")
    return tuple([feature_index(key, in_features, {}, "features") for key in keys])


def read_feature_names(feature_names: Sequence[Any] | None, in_features: int) -> list[Any] | None:
    """Checks that there is one distinct name per feature."""
    if feature_names is None:
        return None
    names = list(feature_names)
    if len(names) != in_features:
        raise ValueError(f"feature_names has {len(names)} names for {in_features} features")
    if len(set(names)) != len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"feature_names repeats {repeated!r}; give each column its own name")
    return names


def columns_by_name(names: list[Any] | None) -> dict[Any, int]:
    return {} if names is None else {name: column for column, name in enumerate(names)}


def feature_index(key: Any, in_features: int, names: dict[Any, int], argument: str) -> int:
    """Returns the column of `key`, a name or an index. Errors say that it came from `argument`."""
    if names and not isinstance(key, list) and key in names:
        return names[key]
    if isinstance(key, str):
        known = f"feature_names are {[*names]}" if names else "no feature_names were given"
        raise ValueError(f"{argument} names the unknown feature {key!r}: {known}")
    if type(key) is not int:
        if isinstance(key, bool) or not hasattr(key, "__index__"):
            raise TypeError(f"{argument} must give features by index or name, got {key!r}")
        key = operator.index(key)
    if not 0 <= key < in_features:
        raise ValueError(f"{argument} has feature {key}, out of range for {in_features} features")
    return key


def in_column_order(values: Any, names: Collection[Any]) -> Any:
    """Reorders a pandas Series whose labels name features, and returns anything else as it is."""
    if not names or not hasattr(values, "reindex"):
        return values
    labels, columns = list(values.keys()), columns_by_name(list(names))
    missing = [name for name in names if name not in values.index]
    if not missing:
        return values.reindex(list(names))
    named = [(at, label) for at, label in enumerate(labels) if isinstance(label, str)]
    if any(columns.get(label, at) != at for at, label in named):
        raise ValueError(
            f"a Series with the labels {labels} has no entry for feature {missing[0]!r}; give it "
            "one entry for each feature"
        )
    return values


def _plain(monotone: Any, names: Collection[Any] = ()) -> Any:
    """Converts `monotone` to a mapping or to nested lists."""
    if isinstance(monotone, Mapping):
        return monotone
    if hasattr(monotone, "to_dict") and monotone.ndim == 1:  # a Series: its labels name features
        return monotone.to_dict()
    signs = monotone.tolist() if hasattr(monotone, "tolist") else monotone
    if not isinstance(signs, (list, tuple)):
        raise TypeError(
            "monotone must be one sign per feature, a dict from feature to sign, or a matrix "
            f"[outputs, features], got {type(monotone).__name__}"
        )
    return [
        in_column_order(row, names).tolist() if hasattr(row, "tolist") else row for row in signs
    ]


def _is_matrix(signs: list[Any]) -> bool:
    return len(signs) > 0 and all(isinstance(row, (list, tuple)) for row in signs)


def _sign(value: Any, feature: Any) -> int:
    if value not in (-1, 0, 1):
        raise ValueError(f"monotone gives feature {feature!r} the sign {value!r}; use -1, 0 or +1")
    return int(value)


def _vector_signs(signs: Sequence[Any], in_features: int) -> list[tuple[int, int]]:
    if len(signs) != in_features:
        raise ValueError(
            f"monotone has {len(signs)} signs for {in_features} features; give one sign per "
            "feature, with 0 for an unconstrained one"
        )
    return [(feature, _sign(value, feature)) for feature, value in enumerate(signs) if value != 0]


def _dict_signs(
    signs: Mapping[Any, Any], in_features: int, names: dict[Any, int]
) -> list[tuple[int, int]]:
    by_index: dict[int, int] = {}
    for key, value in signs.items():
        feature = feature_index(key, in_features, names, "monotone")
        if feature in by_index:
            raise ValueError(f"monotone gives feature {feature} twice, by name and by index")
        by_index[feature] = _sign(value, key)
    return sorted(by_index.items())
