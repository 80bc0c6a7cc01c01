"""The probes of csrc/jobs/probes.h in pure PyTorch, from the same hash.

A run therefore draws the same points with and without the kernels. Unsigned 32-bit words are held
in int64, since torch has few ops on `uint32`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from monofast.ops.dual.arguments import ProbeSpace

_WORD = 0xFFFFFFFF


def draw_probes(
    x: Tensor, space: ProbeSpace, sources: Sequence[str], n_probes: int, allow_missing: bool
) -> tuple[Tensor, Tensor, Tensor]:
    values, finite = x.to(space.box.dtype), x.isfinite()
    extent = torch.stack(
        [values.where(finite, torch.inf).amin(0), values.where(finite, -torch.inf).amax(0)]
    )
    low, high = probed_range(space, extent)

    # The width is the box's, which all ranks and micro-batches share. Until the box has one, it is
    # the batch's, and a column that has been constant so far is measured in its own units.
    width = space.box[1] - space.box[0]
    width = width.where(width > 0, (high - low).where(high > low, 1))
    signed_width = space.signs * width[space.columns.long()]
    if not allow_missing:
        signed_width = signed_width.where(finite.all(), torch.nan)
    if n_probes == 0:
        return x.new_empty(0, x.shape[1]), extent, signed_width

    call_key = _call_key(x, space.counter)
    numbers = torch.arange(len(sources) * n_probes, device=x.device).view(-1, n_probes)
    keys = _random_bits(_mix(call_key), numbers)
    rows = x[(call_key + numbers[0] * x.shape[0] // n_probes) % x.shape[0]]
    drawn = []
    for source, key in zip(sources, keys, strict=True):
        if source == "rows":
            drawn.append(rows)
        elif source == "moved":
            drawn.append(_moved(rows, key, space.features.long(), low, high))
        else:
            every = torch.arange(x.shape[1], device=x.device)
            drawn.append(_uniform(key, every, low, high).to(x.dtype))
    return torch.cat(drawn).contiguous(), extent, signed_width


def probed_range(space: ProbeSpace, extent: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the ends of each column: the box, widened by the batch unless it is pinned."""
    (low, high), pinned = space.box, space.pinned != 0
    # In this order, an end that weight averaging has turned into NaN counts as empty.
    return (
        low.where(pinned | (low < extent[0]), extent[0]),
        high.where(pinned | (high > extent[1]), extent[1]),
    )


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & _WORD
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & _WORD
    return bits ^ (bits >> 16)


def _random_bits(key: Tensor, index: Tensor) -> Tensor:
    return _mix(key + index * 0x9E3779B9 & _WORD)


def _call_key(x: Tensor, counter: Tensor) -> Tensor:
    """Hashes the seed, the step, and the first and the last row of the batch."""
    ends = torch.stack([x[0], x[-1]])
    bits = ends.float().view(torch.int32)
    if x.dtype is torch.float16:  # the kernels keep the payload of a NaN, and torch may not
        bits = torch.where(ends.isnan(), ends.view(torch.int16).int() << 13 | 0x7F800000, bits)
    first, last = bits.long() & _WORD
    columns = torch.arange(x.shape[1], device=x.device)
    key = _mix(_random_bits(first, columns) ^ last).sum() & _WORD
    for word in counter:
        key = _random_bits(_random_bits(key, word & _WORD), word >> 32 & _WORD)
    return key


def _uniform(keys: Tensor, columns: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Returns a value in each of `columns` for each probe."""
    fraction = (_random_bits(keys[:, None], columns + 1) >> 8).to(low.dtype) * 2.0**-24
    low, high = low[columns], high[columns]
    return torch.addcmul(low, fraction, high - low).minimum(high)


def _moved(rows: Tensor, keys: Tensor, features: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Draws one constrained feature of each row anew, or all of them, at even odds."""
    places = torch.arange(features.shape[0], device=rows.device)
    moves = (keys & 1 != 0)[:, None] | (((keys >> 1) % features.shape[0])[:, None] == places)
    values = _uniform(keys, features, low, high).to(rows.dtype).where(moves, rows[:, features])
    return rows.index_copy(1, features, values)
