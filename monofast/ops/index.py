"""A list of constraints in the form that the kernels read."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monofast._native import native
from monofast.network.graph import Network
from monofast.ops import backend
from monofast.spec.monotone import Monotone, Requirement, constrained_outputs, parse_monotone
from monofast.spec.tensors import acc_dtype

_MOST_REMEMBERED = 256
_remembered: dict[Hashable, "ConstraintIndex"] = {}


class ConstraintIndex(NamedTuple):
    """Where each constraint lies in the Jacobian `[outputs, len(features)]`."""

    features: Tensor  # the constrained columns, ascending
    constraint_of_partial: Tensor  # per partial: its constraint, or -1
    positions: Tensor  # per constraint: its partial
    columns: Tensor  # per constraint: its feature
    signs: Tensor  # per constraint
    n_features: int
    n_constraints: int
    outputs: Tensor | None  # the constrained outputs, ascending, if there are others too
    narrow: "ConstraintIndex | None"  # then, the index for a network that has only those
    kept: tuple[int, ...] | None  # and `outputs` as numbers

    @staticmethod
    def of(
        constraints: Sequence[Requirement], outputs: int, dtype: torch.dtype, device: torch.device
    ) -> "ConstraintIndex":
        columns = [constraint.feature for constraint in constraints]
        features = sorted(set(columns))
        place = {feature: i for i, feature in enumerate(features)}
        positions = [output * len(features) + place[feature] for output, feature, _ in constraints]
        constraint_of_partial = [-1] * (outputs * len(features))
        for number, position in enumerate(positions):
            constraint_of_partial[position] = number
        kept, kept_tensor, narrow = constrained_outputs(constraints), None, None
        if 0 < len(kept) < outputs:
            rank = {output: i for i, output in enumerate(kept)}
            renumbered = [Requirement(rank[output], *rest) for output, *rest in constraints]
            kept_tensor = backend.constant(kept, torch.int64, device)
            narrow = ConstraintIndex.of(renumbered, len(kept), dtype, device)
        return ConstraintIndex(
            backend.constant(tuple(features), torch.int32, device),
            backend.constant(tuple(constraint_of_partial), torch.int32, device),
            backend.constant(tuple(positions), torch.int32, device),
            backend.constant(tuple(columns), torch.int32, device),
            backend.constant(tuple([sign for _, _, sign in constraints]), acc_dtype(dtype), device),
            len(features),
            len(constraints),
            kept_tensor,
            narrow,
            None if narrow is None else kept,
        )

    def features_unless_all(self, inputs: int) -> Tensor | None:
        return self.features if self.n_features < inputs else None

    def narrowed(
        self, network: Network, widths: tuple[int, ...]
    ) -> tuple["ConstraintIndex", Network, tuple[int, ...]]:
        """Returns this index, the network and its widths, without the unconstrained outputs.

        The constraints keep their order, and gradients reach the original parameters.
        """
        if self.outputs is None or self.narrow is None:
            return self, network, widths
        return self.narrow, network.only(self.outputs), (*widths[:-1], self.outputs.shape[0])


def read_index(
    monotone: Monotone, x: Tensor, widths: Sequence[int], feature_names: Sequence[Any] | None = None
) -> ConstraintIndex:
    """Returns the index for `monotone`, on the rows `x` and a network of these widths."""
    inputs, outputs = widths[0], widths[-1]
    key = None
    if not backend.is_traced() and (signs := _signs_key(monotone)) is not None:
        # Parsing can cost far more than the kernel, so indices are remembered by their contents.
        feature_names = None if feature_names is None else tuple(feature_names)
        key = signs, feature_names, inputs, outputs, x.dtype, x.device
        try:
            return _remembered[key]
        except KeyError:
            pass
        except TypeError:  # unhashable, and so wrong, which the parser will say
            key = None
    constraints = parse_monotone(monotone, inputs, outputs, feature_names)
    index = ConstraintIndex.of(constraints, outputs, x.dtype, x.device)
    if key is not None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = index
    return index


def _signs_key(monotone: Any) -> Hashable | None:
    """Returns a key that is equal only for arguments with the same signs, or None if unsure."""
    kind = type(monotone)
    if kind is dict:
        return (*monotone, *monotone.values())
    if kind is list or kind is tuple:
        if native is not None and (key := native.signs_key(monotone)) is not None:
            return key
    elif kind is not np.ndarray and kind is not Tensor:
        return None
    try:
        signs = monotone.numpy(force=True) if kind is Tensor else np.asarray(monotone)
    except (TypeError, ValueError, RuntimeError):  # ragged, or of a type that NumPy lacks
        return None
    if signs.dtype.kind not in "biuf":
        return None
    flat = signs.ravel()
    (places,) = (flat != 0).nonzero()
    return signs.shape, signs.dtype.str, places.tobytes(), flat[places].tobytes()
