"""Tells a real drop in the output from the model's own rounding."""

from typing import Any

import torch
from torch import Tensor

from monofast.audit.response import Response
from monofast.audit.rows import Box, uniform

STENCIL = 16
ROUGHNESS_TO_NOISE = 16.0
"""The roughness of white noise is about 0.85 of its deviation, so this allows 13."""
CLEAR_CUT = 64.0
"""A drop this many times the usual noise needs no measurement of the noise around it."""
FLAT = 2 * torch.finfo(torch.float32).eps
"""A slope that moves the output by less than this share of it, over the whole range, is flat."""
_REDUCED_EPS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


class Noise:
    """The rounding noise of a response, measured at the `pilot` points."""

    def __init__(
        self, response: Response, box: Box, pilot: Tensor, generator: torch.Generator
    ) -> None:
        self.response, self.box, self._generator = response, box, generator
        outputs = response(pilot)
        self.eps = _precision(response, outputs)
        self.magnitude = outputs.abs().nanmedian(0).values.nan_to_num()
        roughness = self._roughness(pilot[:128]).nanmedian(0).values.nan_to_num()
        self._usual = self.eps * self.magnitude + ROUGHNESS_TO_NOISE * roughness

    def tolerance(self, output: int, before: Tensor, after: Tensor, share: Tensor) -> Tensor:
        """The largest meaningless change between outputs `share` of a feature's range apart."""
        size = before.abs().maximum(after.abs())
        flat = FLAT * share * (size + self.magnitude[output])
        return self._usual[output] + 2 * self.eps * size + flat

    def exceeds(
        self, output: int, feature: int, points: Tensor, ends: Tensor, drop: Tensor, usual: Tensor
    ) -> Tensor:
        """Whether each `drop` between the two `ends` tops the `usual` and the local noise.

        Noise can be far above its usual level, where large terms cancel.
        """
        real = drop > usual
        for _ in range(2):  # among thousands of pairs, a single measurement sometimes falls short
            doubtful = (real & (drop < CLEAR_CUT * usual)).nonzero().flatten()
            if not len(doubtful):
                break
            for index in doubtful.split(max(1, self.response.batch_size // (2 * STENCIL))):
                pairs = points[index].repeat_interleave(2, dim=0)
                pairs[:, feature] = ends[index].flatten()
                roughness = self._roughness(pairs)[:, output].view(-1, 2).amax(1)
                real[index] = ~(drop[index] <= ROUGHNESS_TO_NOISE * roughness)
        return real

    def _roughness(self, points: Tensor) -> Tensor:
        """Per output, the median distance from the chord, along a short line from each point.

        The points of a line are far enough apart to round differently, and too close for
        curvature to show. Uneven gaps keep out of step with a sawtooth error, and the median
        ignores a kink or a jump.
        """
        low, high = self.box
        digits_in_range = (high - low) / (self.eps * low.abs().maximum(high.abs()))
        longest_gap = int((digits_in_range.where(high > low, torch.inf).min() / 512).clamp(2, 16))
        gaps = (1 + longest_gap * uniform(self._generator, len(points), STENCIL, 1)).floor()
        # Whole multiples of the last digit stay on the line: rounding the inputs is no noise.
        length = (high - low) * min(STENCIL * self.eps ** (2 / 3), 1 / 4)
        digit = (self.eps * (points.abs() + 2 * length).log2().floor().exp2()).clamp(min=1e-300)
        unit = length * (0.5 + uniform(self._generator, *points.shape)) / (gaps.sum(1) * digit)
        room = (high - low) / (2 * gaps.sum(1) * digit)
        unit = unit.ceil().minimum(room.floor())
        unit = unit.where(points <= (low + high) / 2, -unit)
        lines = (points / digit).round()[:, None] + gaps.cumsum(1) * unit[:, None]
        lines = (lines * digit[:, None]).clamp(
            points.minimum(low)[:, None], points.maximum(high)[:, None]
        )
        outputs = self.response(lines.flatten(0, 1)).unflatten(0, lines.shape[:2])
        chord = outputs[:, :-2].lerp(outputs[:, 2:], gaps[:, 1:-1] / (gaps[:, 1:-1] + gaps[:, 2:]))
        return (outputs[:, 1:-1] - chord).abs().nanmedian(1).values


def _precision(response: Response, outputs: Tensor) -> float:
    """The spacing of the narrowest type that the inputs or the outputs pass through."""
    values = outputs[outputs.isfinite()].unique()
    narrow = (torch.bfloat16, torch.float16, torch.float32)
    hidden = [dtype for dtype in narrow if _were_rounded_to(dtype, values)]
    return max(torch.finfo(dtype).eps for dtype in (response.dtype, response.output_dtype, *hidden))


def _were_rounded_to(dtype: torch.dtype, values: Tensor) -> bool:
    """Outputs that were widened on the way out still fit the narrow type.

    So do a scorecard's, which are exact: they are whole, or else round and either few or spaced
    more widely than the type would space them. `values` are distinct and ascending.
    """
    if not values.equal(values.to(dtype).double()) or not values.frac().any():
        return False
    if values.mul(16).frac().any():
        return True
    spacing = torch.finfo(dtype).eps * values.abs().min()
    return len(values) >= 32 and bool(values.diff().min() <= spacing)


def product_eps(dtype: torch.dtype) -> float:
    """The spacing to which torch has been allowed to round the factors of a matrix product."""
    if dtype is not torch.float32:
        return 0.0
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    return max(_REDUCED_EPS.get(library.matmul.fp32_precision, 0.0) for library in libraries)


def agree(first: Tensor, second: Tensor, eps: float) -> bool:
    """Whether two evaluations of the same points share at least half their digits."""
    size = first.abs().nan_to_num().amax(0)
    return not ((first - second).abs() > eps**0.5 * size).any()
