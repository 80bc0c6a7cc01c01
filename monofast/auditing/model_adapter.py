"""Calls the audited model in batches, and checks what it returns."""

import torch
from torch import Tensor

from monofast.auditing.data import to_float64
from monofast.auditing.input_formats import Feed, add_note
from monofast.auditing.input_space import Space


class ModelAdapter:
    """A model as a function from float64 `[points, columns]` to float64 `[points, outputs]`.

    With a `space`, it takes that space's encoded points. Without one, it takes the values of `x`.
    """

    def __init__(
        self, feed: Feed, batch_size: int, series: bool, space: Space | None = None
    ) -> None:
        self.feed, self.batch_size, self.series, self.space = feed, batch_size, series, space
        self.output_dtype = torch.float64
        self.output_shape: tuple[int, ...] = ()
        """The shape of one row's outputs, before they are flattened."""
        self.constrained: list[int] = []
        self.non_finite: Tensor | None = None
        """The first input with a value in a `constrained` column and no finite output."""

    def __call__(self, points: Tensor) -> Tensor:
        """Evaluates `points`. Infinite outputs become NaN, so that every comparison is false."""
        outputs = [self._batch(batch.clone()) for batch in points.split(self.batch_size)]
        return self._finite(torch.cat(outputs), points)

    def along(self, points: Tensor, column: int | Tensor, positions: Tensor) -> Tensor:
        """Evaluates each point with `column` at its `positions`: `[points, positions, outputs]`."""
        size = max(1, self.batch_size // positions.shape[1])
        outputs = []
        for start in range(0, len(points), size):
            part = slice(start, start + size)
            moves = (
                points[part],
                column if isinstance(column, int) else column[part],
                positions[part],
            )
            batches = moved(*moves).split(self.batch_size)
            returned = torch.cat([self._batch(batch) for batch in batches])
            if not returned.sum().isfinite():  # the model may have overwritten the batch
                returned = self._finite(returned, moved(*moves))
            outputs.append(returned)
        return torch.cat(outputs).unflatten(0, positions.shape)

    def _finite(self, outputs: Tensor, points: Tensor) -> Tensor:
        finite = outputs.isfinite()
        if finite.all():
            return outputs
        if self.non_finite is None:
            failed = points[~finite.all(1)]
            failed = failed[~failed[:, self.constrained].isnan().all(1)]
            self.non_finite = failed[0].clone() if len(failed) else None
        return outputs.where(finite, torch.nan)

    def _batch(self, points: Tensor) -> Tensor:
        """Calls the model on one batch, which it may overwrite, and checks the result's shape."""
        try:
            returned = self.feed.call(points if self.space is None else self.space.decode(points))
        except Exception as error:
            if self.space is not None:
                add_note(
                    error,
                    "The audit gave the model rows of x, or inputs that it made up within each "
                    "feature's range. bounds= sets the ranges.",
                )
            raise
        try:
            outputs = to_float64(returned)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                "model must return one tensor or array of real numbers, got "
                f"{type(returned).__name__}; wrap it in a function that picks the output to audit"
            ) from error
        if len(points) == 1 and (outputs.ndim < 2 or (self.series and len(outputs) != 1)):
            outputs = outputs.reshape(1, -1)  # the model squeezed the row away
        if not 1 <= outputs.ndim <= 2 + self.series or len(outputs) != len(points):
            shapes = "[rows] or [rows, outputs]"
            if self.series:
                shapes = (
                    "[batch], [batch, outputs], [batch, time] or [batch, time, outputs] for x of "
                    "shape [batch, time, features] (wrap a time-first model to transpose both)"
                )
            raise ValueError(
                f"model must return shape {shapes}; for {len(points)} rows it returned "
                f"{tuple(outputs.shape)}"
            )
        if isinstance(returned, Tensor) and returned.is_floating_point():
            self.output_dtype = returned.dtype
        self.output_shape = tuple(outputs.shape[1:])
        return outputs.reshape(len(points), -1).clone()  # the model may reuse its buffer


def moved(points: Tensor, column: int | Tensor, positions: Tensor) -> Tensor:
    """Repeats each point with `column` at each of its `positions`, and flattens to rows."""
    copies = points[:, None].expand(-1, positions.shape[1], -1)
    copies = copies.clone(memory_format=torch.contiguous_format)
    if isinstance(column, int):
        copies[:, :, column] = positions
    else:
        copies.scatter_(2, column.view(-1, 1, 1).expand(*positions.shape, 1), positions[..., None])
    return copies.flatten(0, 1)
