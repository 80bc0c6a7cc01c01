"""A list of constraints in the form that the kernels read."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monofast.ops import backend
from monofast.ops.chain import Chain
from monofast.ops.engine import native, real_dtype
from monofast.spec import Constraint, Monotone, constrained_outputs, parse_monotone

_MOST_REMEMBERED = 256
_remembered: dict[Hashable, "Table"] = {}


class Table(NamedTuple):
    """Where each constraint lies in the Jacobian `[outputs, len(features)]`."""

    features: Tensor  # the constrained columns, ascending
    slots: Tensor  # per partial: its constraint, or -1
    positions: Tensor  # per constraint: its partial
    columns: Tensor  # per constraint: its feature
    signs: Tensor  # per constraint
    n_features: int
    n_constraints: int
    # These have defaults because a pickle of format version 1 lacks them.
    outputs: Tensor | None = None  # the constrained outputs, ascending, if there are others too
    narrow: "Table | None" = None  # then, the table for a network that has only those
    kept: tuple[int, ...] | None = None  # and `outputs` as numbers

    @staticmethod
    def of(
        constraints: Sequence[Constraint], outputs: int, dtype: torch.dtype, device: torch.device
    ) -> "Table":
        columns = [constraint.feature for constraint in constraints]
        features = sorted(set(columns))
        place = {feature: i for i, feature in enumerate(features)}
        positions = [output * len(features) + place[feature] for output, feature, _ in constraints]
        slots = [-1] * (outputs * len(features))
        for slot, position in enumerate(positions):
            slots[position] = slot
        kept, index, narrow = constrained_outputs(constraints), None, None
        if 0 < len(kept) < outputs:
            rank = {output: i for i, output in enumerate(kept)}
            renumbered = [Constraint(rank[output], *rest) for output, *rest in constraints]
            index = backend.constant(kept, torch.int64, device)
            narrow = Table.of(renumbered, len(kept), dtype, device)
        return Table(
            backend.constant(tuple(features), torch.int32, device),
            backend.constant(tuple(slots), torch.int32, device),
            backend.constant(tuple(positions), torch.int32, device),
            backend.constant(tuple(columns), torch.int32, device),
            backend.constant(
                tuple([sign for _, _, sign in constraints]), real_dtype(dtype), device
            ),
            len(features),
            len(constraints),
            index,
            narrow,
            None if narrow is None else kept,
        )

    def narrowed(
        self, chain: Chain, widths: tuple[int, ...]
    ) -> tuple["Table", Chain, tuple[int, ...]]:
        """This table, the chain and its widths, without the outputs that have no constraint.

        The constraints keep their order, and gradients reach the original parameters.
        """
        if self.outputs is None or self.narrow is None:
            return self, chain, widths
        return self.narrow, chain.only(self.outputs), (*widths[:-1], self.outputs.shape[0])


def read_table(
    monotone: Monotone, x: Tensor, widths: Sequence[int], feature_names: Sequence[Any] | None = None
) -> Table:
    """The table for the argument `monotone` on the rows `x` and a network of these widths."""
    inputs, outputs = widths[0], widths[-1]
    key = None
    if not backend.is_traced() and (signs := _signs_key(monotone)) is not None:
        # Parsing can cost far more than the kernel, so tables are remembered by their contents.
        feature_names = None if feature_names is None else tuple(feature_names)
        key = signs, feature_names, inputs, outputs, x.dtype, x.device
        try:
            return _remembered[key]
        except KeyError:
            pass
        except TypeError:  # unhashable, and so wrong, which the parser will say
            key = None
    constraints = parse_monotone(monotone, inputs, outputs, feature_names)
    table = Table.of(constraints, outputs, x.dtype, x.device)
    if key is not None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = table
    return table


def _signs_key(monotone: Any) -> Hashable | None:
    """A value that is equal only for arguments that state the same signs, or None if unsure."""
    kind = type(monotone)
    if kind is dict:
        return (*monotone, *monotone.values())
    if kind is list or kind is tuple:
        if (key := native.signs_key(monotone)) is not None:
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
