"""Tells a real drop in the output from the model's own rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from monofast.auditing.data import uniform
from monofast.auditing.input_space import Space
from monofast.auditing.model_adapter import ModelAdapter, moved
from monofast.auditing.precision import SINGLE

STENCIL = 16
ROUGHNESS_TO_NOISE = 16.0
"""White noise has a roughness of about 0.85 standard deviations, so this tolerates 13 of them."""
CLEAR_CUT = 64.0
"""A drop this many times the usual noise counts without a measurement of the local noise."""
FLAT = 2 * SINGLE
"""A slope counts as flat if, over the whole range, it moves the output by under this fraction."""
DENSE_LEVELS = 2**16
"""A column with this many levels is fine enough to measure noise along, like a continuous one."""


class Pairs(NamedTuple):
    """Pairs of inputs that may violate a constraint.

    Pair `i` is `points[i]` with `column[i]` set to each of `ends[i]`. From the lower end to the
    higher, output `output[i]` moves the wrong way by `drop[i]`. Noise explains `tolerance[i]`.
    """

    points: Tensor
    column: Tensor
    output: Tensor
    ends: Tensor
    drop: Tensor
    tolerance: Tensor

    @property
    def score(self) -> Tensor:
        """Ranks the pairs: by the drop where it exceeds the noise, and else by minus the slope."""
        excess = self.drop - self.tolerance
        score = excess.where(excess > 0, excess / (self.ends[:, 1] - self.ends[:, 0]))
        return score.nan_to_num(-torch.inf, neginf=-torch.inf)

    def take(self, index: Tensor) -> "Pairs":
        return Pairs(*(field[index] for field in self))

    def best(self, count: int) -> "Pairs":
        return self.take(self.score.topk(min(count, len(self.drop))).indices)

    @staticmethod
    def join(parts: list["Pairs"]) -> "Pairs":
        return Pairs(*(torch.cat(fields) for fields in zip(*parts, strict=True)))


class Noise:
    """The rounding noise of a model with machine epsilon `eps`, measured at the `pilot` points."""

    def __init__(
        self,
        adapter: ModelAdapter,
        space: Space,
        eps: float,
        pilot: Tensor,
        generator: torch.Generator,
    ) -> None:
        self.adapter, self.space, self.eps, self._generator = adapter, space, eps, generator
        fine = torch.tensor([torch.finfo(t).eps <= eps for t in adapter.feed.dtypes], device="cpu")
        self._movable = fine.repeat(len(space.low) // len(fine)) & (space.width > 0)
        # An unconstrained whole number may be an ID, whose real effect would look like noise.
        dense = torch.zeros_like(space.whole)
        dense[adapter.constrained] = True
        self._movable &= ~space.whole | (dense & (space.width >= DENSE_LEVELS))
        self._movable[list(space.tables)] = False
        outputs = adapter(pilot)
        self.magnitude = outputs.abs().nanmedian(0).values.nan_to_num()
        finite = outputs.where(outputs.isfinite(), outputs.nanmedian(0).values).nan_to_num()
        self._spread = finite.amax(0) - finite.amin(0)
        roughness = self._roughness(pilot[:128]).nanmedian(0).values.nan_to_num()
        if eps <= SINGLE and not self._movable[space.width > 0].all():
            # Noise cannot be measured along discrete columns, so assume that of a long sum.
            roughness = roughness.maximum(eps * self.magnitude)
        self._usual = eps * self.magnitude + ROUGHNESS_TO_NOISE * roughness

    def tolerance(
        self, output: int | Tensor, before: Tensor, after: Tensor, fraction: Tensor
    ) -> Tensor:
        """Returns the largest drop to ignore, for inputs a `fraction` of the range apart."""
        size = before.abs().maximum(after.abs())
        flat = FLAT * fraction * (size + self.magnitude[output])
        return self._usual[output] + 2 * self.eps * size + flat

    def exceeds(self, pairs: Pairs) -> Tensor:
        """Returns whether each pair's drop exceeds both its tolerance and the local noise.

        The local noise can be far above the usual noise where large terms cancel.
        """
        real = pairs.drop > pairs.tolerance
        for _ in range(2):  # among thousands of pairs, one measurement sometimes comes out too low
            doubtful = (real & (pairs.drop < CLEAR_CUT * pairs.tolerance)).nonzero().flatten()
            if not len(doubtful) or not self._movable.any():
                break
            for index in doubtful.split(max(1, self.adapter.batch_size // (2 * STENCIL))):
                some = pairs.take(index)
                roughness = self._roughness(moved(some.points, some.column, some.ends))
                roughness = of_output(roughness.unflatten(0, (-1, 2)), some.output).amax(1)
                real[index] = ~(some.drop <= ROUGHNESS_TO_NOISE * roughness)
        return real

    def _roughness(self, points: Tensor) -> Tensor:
        """Measures how far each output strays from linear, on a short line from each point.

        The result is the median distance of an output from the chord through its two neighbours.
        The points of a line are far enough apart to round differently, and too close for curvature
        to show. Uneven gaps avoid aliasing with a sawtooth error, and the median ignores a kink or
        a jump.
        """
        low, high = self.space.low, self.space.high
        digits_in_range = (high - low) / (self.eps * low.abs().maximum(high.abs()))
        longest_gap = int(
            (digits_in_range.where(self._movable, torch.inf).min() / 512).clamp(2, 16)
        )
        gaps = (1 + longest_gap * uniform(self._generator, len(points), STENCIL, 1)).floor()
        # Move by whole multiples of the last digit, so that rounding the inputs adds no error.
        length = (high - low) * min(STENCIL * self.eps ** (2 / 3), 1 / 4)
        digit = (self.eps * (points.abs() + 2 * length).log2().floor().exp2()).clamp(min=1e-300)
        digit = digit.maximum(self.space.whole)
        unit = length * (0.5 + uniform(self._generator, *points.shape)) / (gaps.sum(1) * digit)
        room = (high - low) / (2 * gaps.sum(1) * digit)
        unit = unit.ceil().minimum(room.floor())
        unit = unit.where(points <= (low + high) / 2, -unit)
        lines = (points / digit).round()[:, None] + gaps.cumsum(1) * unit[:, None]
        lines = (lines * digit[:, None]).clamp(
            points.minimum(low)[:, None], points.maximum(high)[:, None]
        )
        lines = lines.where(self._movable, points[:, None])
        outputs = self.adapter(lines.flatten(0, 1)).unflatten(0, lines.shape[:2])
        chord = outputs[:, :-2].lerp(outputs[:, 2:], gaps[:, 1:-1] / (gaps[:, 1:-1] + gaps[:, 2:]))
        roughness = (outputs[:, 1:-1] - chord).abs().nanmedian(1).values
        # Rounding spoils at most half the digits of the output's variation. A rougher output is
        # the model's own doing, such as a fast seasonal term, and must not excuse a drop.
        eps, size = max(self.eps, SINGLE), outputs.abs().nan_to_num().amax(1)
        return roughness.minimum(eps**0.5 * self._spread / ROUGHNESS_TO_NOISE + 16 * eps * size)


def of_output(values: Tensor, output: Tensor) -> Tensor:
    """Selects each point's own `output` from `[points, positions, outputs]`."""
    return values.gather(2, output.view(-1, 1, 1).expand(*values.shape[:2], 1))[:, :, 0]
