"""How a model's input and output divide into samples that do not affect each other."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from monofast.fallback.sweeps import Model, check_output


class Layout(NamedTuple):
    """The shape of one sample, and where the samples lie in the input and in the output.

    For a row-wise model a sample is a row. Otherwise it is a series: a row for each of its steps,
    which the model must see together. Either way, samples are handled as `[samples, steps,
    features]`, and the model's results as `[samples, positions, outputs]`.
    """

    step_shape: tuple[int, ...] = ()  # This is empty for a row-wise model.
    axis: int = 0
    output_axis: int = 0

    @property
    def steps(self) -> int:
        return math.prod(self.step_shape)

    def samples(self, x: Tensor) -> Tensor:
        """Returns the model's input `x` as `[samples, steps, features]`."""
        return x.movedim(self.axis, 0).reshape(-1, self.steps, x.shape[-1])

    def call(self, model: Model, samples: Tensor, out_features: int | None = None) -> Tensor:
        """Returns the model's result on `samples`, as `[samples, positions, outputs]`."""
        count = samples.shape[0]
        x = samples.reshape(count, *self.step_shape, samples.shape[-1]).movedim(0, self.axis)
        y: Any = model(x.contiguous())
        if not self.step_shape:
            return check_output(y, count).unsqueeze(1)
        if y.ndim > self.output_axis and y.shape[self.output_axis] == count:
            y = y.movedim(self.output_axis, 0)
        else:  # The model has squeezed away the axis of a single sample.
            y = y.unsqueeze(0)
        return check_output(y, count).unflatten(1, (-1, self._outputs(y.shape[1:], out_features)))

    def _outputs(self, shape: tuple[int, ...], out_features: int | None) -> int:
        """Returns the number of outputs per position, if a sample's result has this `shape`."""
        if not shape or shape[-1] == out_features:
            return shape[-1] if shape else 1
        rank = len(self.step_shape)
        return math.prod(shape[rank:]) if shape[:rank] == self.step_shape else shape[-1]
