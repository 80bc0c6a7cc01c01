"""A constraint's hinges on its probes, for a model of any shape that may jump or be undefined."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from monofast.fallback.layout import Layout
from monofast.fallback.levels import Ranges
from monofast.fallback.partials import at_every_step
from monofast.fallback.sweeps import Model, Wanted, sweep
from monofast.fallback.traits import restored_rng
from monofast.ops import backend
from monofast.ops.index import ConstraintIndex
from monofast.ops.mlp import reference
from monofast.spec.monotone import Requirement
from monofast.spec.tensors import autocast_dtype

# In a series, a slope below this fraction of its margin counts as flat. A recurrent model's slopes
# in the distant past are tiny and have either sign.
_FLAT = 1e-3
_ROUNDING = 4  # A difference of at most this many units in the last place counts as flat.
_LEAST_PAIRS = 16  # Each source has at least this many pairs for each discrete feature.
_GOLDEN = 40503  # This is 2^16 over the golden ratio, so its multiples spread evenly modulo 2^16.


class Hinges(NamedTuple):
    """What `reference.hinge` returns, for some or all of the constraints."""

    mean: Tensor
    rates: Tensor


class Prober(NamedTuple):
    """A model in eval mode, and the constraints whose slopes are to be measured on it."""

    model: Model
    layout: Layout
    requirements: tuple[Requirement, ...]
    constraints: ConstraintIndex
    wanted: Wanted
    out_features: int
    signed_width: Tensor
    t: Tensor
    step: Tensor  # The training step varies the positions and the pairs that are tried.
    is_random: bool

    def call(self, samples: Tensor) -> Tensor:
        y = self.layout.call(self.model, samples.clone(), self.out_features)
        check_outputs(y.shape[2], self.out_features)
        return y

    def outputs(self, probes: Tensor) -> Tensor:
        """Returns the model's output at the last position of each probe, without a gradient."""

        def measure(points: Tensor) -> tuple[Tensor, Tensor]:
            y = self.call(points)[:, -1]
            return y, y

        with torch.no_grad():
            return _where_defined(measure, probes)[0]

    def by_gradients(self, probes: Tensor) -> tuple[Hinges, Tensor]:
        """Returns the hinges of all constraints on `[probes, steps, features]`, and the output.

        For a series, each probe picks one position of the output and measures that position's
        slopes at every step of the input.
        """
        steps = self.layout.steps
        # An infinite partial in a free column would turn the weights' gradients into NaN.
        wanted = self.wanted._replace(checks_every_column=True)
        if self.layout.step_shape:
            wanted = wanted._replace(features=at_every_step(wanted.features, probes))

        def at_one_position(flat: Tensor) -> Tensor:
            y = self.call(flat.view(probes.shape))
            return y[torch.arange(len(y), device=y.device), self._turns(len(y)) % y.shape[1]]

        def measure(points: Tensor) -> tuple[Tensor, Tensor]:
            model = at_one_position if self.layout.step_shape else self.model
            partials, y = sweep([model], points.flatten(1), wanted)
            check_outputs(y.shape[1], self.out_features)
            return partials, y

        partials, y, undefined = _where_defined(measure, probes)
        if undefined is None and not self.layout.step_shape:
            return Hinges(
                *reference.hinge(partials, self.constraints, self.signed_width, self.t)
            ), y
        partials = (
            partials.unflatten(1, (-1, steps, self.constraints.n_features))
            .transpose(1, 2)
            .flatten(2)
        )
        slopes = partials.index_select(2, self.constraints.positions) * self.signed_width
        slopes = slopes.unflatten(0, (len(self.t), -1))
        ignored = torch.zeros_like(slopes, dtype=torch.bool)
        if self.layout.step_shape:
            ignored = slopes.abs() <= self.t[:, None, None] * (_FLAT / steps)
        if undefined is not None:
            ignored = ignored | undefined.view(len(self.t), -1, 1, 1)
        return _hinges(slopes, ignored, self.t), y

    def by_differences(self, probes: Tensor, chosen: list[int], ranges: Ranges) -> Hinges:
        """Returns the hinges of the `chosen` constraints, with slopes from pairs of points.

        Each pair moves one feature at one step, and has a slope at every position of the output.
        """
        features = sorted({self.requirements[c].feature for c in chosen})
        pairs, gaps = self._pairs(probes, features, ranges)

        def measure(pairs: Tensor) -> tuple[Tensor, Tensor]:
            if self.is_random:  # Both ends of a pair must get the same noise.
                with restored_rng(pairs):
                    first = self.call(pairs[:, 0])
                y = torch.stack([first, self.call(pairs[:, 1])], 1)
            else:
                y = self.call(pairs.flatten(0, 1)).unflatten(0, (-1, 2))
            return y, y

        y, _, undefined = _where_defined(measure, pairs.flatten(0, 2))
        eps = torch.finfo(y.dtype).eps
        y = y.to(self.t.dtype).unflatten(0, gaps.shape)  # [features, sources, pairs, 2, ...]
        rise = y[:, :, :, 1] - y[:, :, :, 0]
        usable = gaps.abs() > 0  # The gap is NaN if the value is missing.
        if undefined is not None:
            usable = usable & ~undefined.view(gaps.shape)
        flat = rise.abs() <= _ROUNDING * eps * y.abs().amax((2, 3, 4), keepdim=True).squeeze(3)
        ignored = flat | ~usable[..., None, None]
        slopes = rise / gaps.where(usable, 1)[..., None, None]

        own = _indices([features.index(self.requirements[c].feature) for c in chosen], y)
        outputs = _indices([self.requirements[c].output for c in chosen], y)
        slopes, ignored = (a.movedim(0, -1)[..., outputs, own] for a in (slopes, ignored))
        picked = _indices(chosen, y)
        return _hinges(slopes * self.signed_width[picked], ignored, self.t[:, picked])

    def _pairs(self, probes: Tensor, features: list[int], ranges: Ranges) -> tuple[Tensor, Tensor]:
        """Returns the pairs `[features, sources, pairs, 2, steps, columns]` and their signed gaps.

        The probes are divided among the features, so the cost barely grows with their number.
        """
        probes = probes.unflatten(0, (len(self.t), -1))
        sources, available, steps, inputs = probes.shape
        count = min(available, max(2 * available // len(features), _LEAST_PAIRS))
        turns = self._turns(len(features) * count).view(len(features), 1, count)
        starts = probes[:, turns[:, 0] % available].transpose(0, 1).flatten(3)
        columns = _indices(features, probes).view(-1, 1, 1)
        scattered = turns * _GOLDEN % 2**16
        places = (scattered % steps * inputs + columns).expand(-1, sources, -1).unsqueeze(3)
        values = starts.gather(3, places).squeeze(3)
        eps = torch.finfo(autocast_dtype(probes) or probes.dtype).eps
        moved = ranges.neighbours(
            values, columns, scattered / 2**16, scattered // 2**8 % 2 == 1, eps
        )
        pairs = torch.stack([starts, starts.scatter(3, places, moved.unsqueeze(3))], 3)
        return pairs.unflatten(4, (steps, inputs)), moved.to(self.t.dtype) - values

    def _turns(self, count: int) -> Tensor:
        """Returns `count` consecutive numbers, whose start changes with every training step."""
        return torch.arange(count, device=self.step.device) + self.step * 7919 % 2**24


def check_outputs(outputs: int, out_features: int) -> None:
    if outputs != out_features:
        raise ValueError(
            f"The model has {outputs} outputs, but out_features is {out_features}. Pass "
            f"out_features={outputs}, or give monotone one row of signs for each output."
        )


def _hinges(slopes: Tensor, ignored: Tensor, t: Tensor) -> Hinges:
    """Returns the hinges of slopes of the shape `[sources, probes, parts, constraints]`.

    The parts of a probe are the steps or the positions of a series. The margin is divided equally
    among them, and the probe violates if any part does.
    """
    shortfall = t[:, None, None] / slopes.shape[2] - slopes + (slopes - slopes).detach()
    values = shortfall.relu().masked_fill(ignored, 0).sum(2)
    flags = torch.stack([values != 0, ((slopes < 0) & ~ignored).any(2)])
    return Hinges(values.mean(1), flags.to(t.dtype).mean(2))


def _where_defined(
    measure: Callable[[Tensor], tuple[Tensor, Tensor]], points: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns `measure(points)`, and a mask of the points where its first result is not finite.

    A model such as `log(a - b)` is undefined on part of its box. Masking the result would still
    leave NaN in the gradients, so those points are replaced by a good one and measured again. If
    there is no good one, the model is broken, and the NaN stays.
    """
    if points.is_cpu and not backend.is_traced():
        first, second = measure(points)
        if reference.surely_finite(first.detach()):
            return first, second, None
    else:  # Asking a GPU whether a second pass is needed would stall it.
        with torch.no_grad():
            first, _ = measure(points)
    undefined = ~first.isfinite().flatten(1).all(1)
    undefined = undefined & ~undefined.all()
    places = torch.arange(len(points), device=points.device)
    places = torch.where(undefined, undefined.to(torch.uint8).argmin(), places)
    return *measure(points[places]), undefined


def _indices(values: list[int], like: Tensor) -> Tensor:
    return backend.constant(tuple(values), torch.int64, like.device)
