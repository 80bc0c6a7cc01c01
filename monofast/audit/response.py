"""Calls the audited model, whatever it takes and returns."""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from monofast.audit.rows import Rows, to_float64

MAX_COPIED_PARAMETERS = 50_000_000  # 400 MB in float64


class Response:
    """A model as a function from float64 `[points, features]` to float64 `[points, outputs]`."""

    def __init__(self, call: Callable[[Tensor], Any], dtype: torch.dtype, batch_size: int) -> None:
        self._call = call
        self.dtype = dtype
        self.batch_size = batch_size
        self.output_dtype = torch.float64
        self.non_finite: Tensor | None = None
        """The first input whose output was NaN or infinite."""

    def representable(self, values: Tensor) -> Tensor:
        """`values` as the model will see them."""
        return values.to(self.dtype).double()

    def __call__(self, points: Tensor) -> Tensor:
        """Infinite outputs come back as NaN, so that no comparison with them holds."""
        return torch.cat([self._batch(batch) for batch in points.split(self.batch_size)])

    def along(self, points: Tensor, feature: int, positions: Tensor) -> Tensor:
        """`[points, positions, outputs]`, with `feature` of each point set to its `positions`."""
        per_point = positions.shape[1]
        size = max(1, self.batch_size // per_point)
        outputs = []
        for some_points, their_positions in zip(
            points.split(size), positions.split(size), strict=True
        ):
            moved = some_points.repeat_interleave(per_point, dim=0)
            moved[:, feature] = their_positions.flatten()
            outputs.append(self(moved))
        return torch.cat(outputs).unflatten(0, positions.shape)

    def _batch(self, points: Tensor) -> Tensor:
        returned = self._call(points.to(self.dtype, copy=True))  # the model may write to its input
        try:
            outputs = to_float64(returned)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"model must return one tensor or array of numbers, got {type(returned).__name__}"
            ) from error
        if len(points) == 1 and outputs.ndim < 2:  # the model may have squeezed the row away
            outputs = outputs.reshape(1, -1)
        if outputs.ndim not in (1, 2) or len(outputs) != len(points):
            raise ValueError(
                f"model must return shape [rows] or [rows, outputs]; for {len(points)} rows it "
                f"returned {tuple(outputs.shape)}"
            )
        if isinstance(returned, Tensor) and returned.is_floating_point():
            self.output_dtype = returned.dtype
        outputs = outputs.reshape(len(points), -1)
        finite = outputs.isfinite()
        if not finite.all() and self.non_finite is None:
            self.non_finite = self.representable(points[~finite.all(1)][0])
        return outputs.where(finite, torch.nan)


def response_of(model: Any, rows: Rows, trial: Tensor, batch_size: int) -> Response:
    """Feeds a module tensors like its own, and a callable the first kind of table it accepts."""
    dtype, device = rows.dtype, rows.device
    if isinstance(model, nn.Module):
        tensors = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
        own = next(chain(model.parameters(), tensors), None)
        if own is not None and own.is_floating_point():
            dtype, device = own.dtype, own.device

    def on_tensor(points: Tensor) -> Any:
        return model(points.to(device))

    def on_array(points: Tensor) -> Any:
        return model(points.numpy())

    def on_frame(points: Tensor) -> Any:
        frame: Any = rows.frame
        return model(type(frame)(points.numpy(), columns=frame.columns))

    ways = [(on_tensor, dtype), (on_tensor, torch.get_default_dtype())]
    if not isinstance(model, nn.Module):
        ways.insert(1 if rows.is_tensor else 0, (on_array, dtype))
        if rows.frame is not None:
            ways.insert(0, (on_frame, dtype))
    errors = []
    for call, call_dtype in ways:
        try:
            call(trial.to(call_dtype, copy=True))
        except Exception as error:
            errors.append(error)
        else:
            return Response(call, call_dtype, batch_size)
    raise errors[0]


def float64_response(model: Any, native: Response, trial: Tensor) -> Response | None:
    """A float64 copy of a module, which tells a dip from rounding; None if it cannot be had."""
    if not isinstance(model, nn.Module) or native.dtype == torch.float64:
        return None
    if sum(parameter.numel() for parameter in model.parameters()) > MAX_COPIED_PARAMETERS:
        return None
    own = next(chain(model.parameters(), model.buffers()), trial)
    try:
        twin = copy.deepcopy(model).double()
        response = Response(lambda x: twin(x.to(own.device)), torch.float64, native.batch_size)
        response(trial)
    except Exception:  # it cannot be copied, or it fixes its own types: audit it as it is
        return None
    return response
