"""Finds out how a model must be probed, by calling it a few times."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from monofast import _compat
from monofast.fallback.layout import Layout
from monofast.fallback.sweeps import Model, check_output, needs_vjp
from monofast.fallback.watcher import UnfitModel, Watcher, rows_mix, sources_of

_TRIAL_ROWS = 16
# A model can change, so it is inspected again: on calls 1, 2, 4 and so on, then at this interval.
_LONGEST_INTERVAL = 256


class Traits(NamedTuple):
    """What an inspection found."""

    axes: tuple[int, ...] = ()
    """The axis of the samples in the input and in the output. Empty for a row-wise model."""
    discrete: tuple[int, ...] = ()
    """The columns in which the output may jump, so that their partials do not tell everything."""
    without_gradient: tuple[int, ...] = ()
    """Those of the discrete columns that have no partials at all."""
    uses_batch_norm: bool = False

    def layout(self, x: Tensor) -> Layout:
        if not self.axes:
            return Layout()
        axis, output_axis = self.axes
        return Layout((*x.shape[:axis], *x.shape[axis + 1 : -1]), axis, output_axis)


_INSPECTED = WeakIdKeyDictionary()  # model -> (rank of x, features) -> [calls, traits]


def traits_of(model: Model, x: Tensor) -> Traits:
    """The traits of `model`, which is in eval mode, on input like `x`."""
    if torch.compiler.is_compiling():  # the callers keep series out of compiled code
        return Traits()
    try:
        known = _INSPECTED.setdefault(model, {})
    except TypeError:  # a callable that allows no weak reference
        known = {}
    entry = known.setdefault((x.ndim, x.shape[-1]), [0, None])
    if needs_vjp() or x.numel() == 0 or x.is_meta or type(x) not in (Tensor, nn.Parameter):
        if entry[1] is None and x.ndim > 2 and needs_vjp():
            raise RuntimeError(
                "Under torch.func, monofast cannot tell whether this model treats the rows of a "
                f"{x.ndim}-D input alone. Flatten x to [rows, features] if it does, or else make "
                "the same call once outside the transform."
            )
        return entry[1] or Traits()
    calls = entry[0] + 1
    if calls & (calls - 1) == 0 or calls % _LONGEST_INTERVAL == 0:
        entry[1] = inspect(model, x)
    entry[0] = calls
    return entry[1]


def forget(model: Model) -> None:
    """Makes the next call inspect `model` afresh."""
    with contextlib.suppress(TypeError):
        _INSPECTED.pop(model, None)


def inspect(model: Model, x: Tensor) -> Traits:
    """Inspects `model` on `x`, and leaves no trace in the caller's graph or random numbers.

    Raises:
        ValueError: If the model mixes the samples of a batch, or is a random function.
    """
    devices = [] if x.is_cpu else [x.device]
    with (
        _compat.without_dispatch_modes(),  # a selective checkpoint would record these calls
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices, device_type=x.device.type),
    ):
        x = x.detach().clone()
        rows = x.reshape(-1, x.shape[-1])
        # The model may refuse the first form: it may be tied to this batch, or need flat rows.
        first, second = (x, rows) if x.ndim > 2 else (rows[:_TRIAL_ROWS], rows)
        try:
            trial = _Trial(model, first)
        except UnfitModel:
            raise
        except Exception as error:
            try:
                trial = _Trial(model, second)
            except Exception:
                raise error from None
        return trial.traits()


class _Trial:
    """One watched forward pass, and the comparisons with it."""

    def __init__(self, model: Model, x: Tensor) -> None:
        self.model, self.x, self.watcher = model, x.requires_grad_(), Watcher()
        with self.watcher:
            y = model(x.clone())
        check_output(y, len(x) if x.ndim == 2 else None)
        self.y: Tensor = y

    def traits(self) -> Traits:
        discrete = self._columns(sources_of(self.watcher.lost, self.x))
        modules = self.model.modules() if isinstance(self.model, nn.Module) else [self.model]
        if any(isinstance(m, (torch.jit.ScriptModule, torch.jit.ScriptFunction)) for m in modules):
            discrete = tuple(range(self.x.shape[-1]))  # the watcher cannot see inside
        smooth = self._columns(sources_of([self.y], self.x)) if discrete else ()
        without_gradient = tuple(column for column in discrete if column not in smooth)
        if _agree(self._call(self.x), self.y):
            axes = () if self._is_row_wise() else self._sample_axes()
        elif isinstance(self.model, nn.Module) and not discrete:  # random even when deployed
            axes = (0, 0) if self.x.ndim > 2 else ()
        else:
            raise UnfitModel(
                "The model gave two different outputs for the same input. If dropout is the "
                "cause, pass an nn.Module and not a function around one, so that it can be put "
                "in eval mode."
            )
        return Traits(axes, discrete, without_gradient, self.watcher.uses_batch_norm)

    def _call(self, x: Tensor) -> Any:
        return self.model(x.detach().requires_grad_().clone())

    @staticmethod
    def _columns(mask: Tensor) -> tuple[int, ...]:
        return tuple(mask.flatten(0, -2).any(0).nonzero().flatten().tolist())

    def _is_row_wise(self) -> bool:
        """Whether flattening the input into rows changes nothing, now or after more training."""
        x, y, rows = self.x, self.y, self.x.flatten(0, -2)
        if x.ndim == 2:
            if len(x) > 1 and self._output_axis(x, 0) != 0:
                raise rows_mix("one row's output changed when the other rows did")
            return True
        try:
            flat = check_output(self._call(rows), len(rows))
            if self._output_axis(rows, 0) != 0:
                return False
        except Exception:  # the model needs the shape that it was given
            return False
        if not isinstance(self.model, nn.Module) and y.shape[-1] == x.shape[-1] > flat.shape[1]:
            return True  # a formula such as `x[:, 0] * x[:, 1]`, which took steps for features
        if y.shape[: x.ndim - 1] != x.shape[:-1] or y.numel() != flat.numel():
            return False
        y = y.reshape(flat.shape)
        return _agree(flat, y) and bool(sources_of([y[len(y) // 2]], x).any(-1).sum() <= 1)

    def _sample_axes(self) -> tuple[int, int]:
        for axis in range(self.x.ndim - 1):
            if (output_axis := self._output_axis(self.x, axis)) is not None:
                return axis, output_axis
        raise rows_mix("along every axis, one sample's output changed when the others did")

    def _output_axis(self, x: Tensor, axis: int) -> int | None:
        """The output's axis that matches `axis`, if the samples along it are independent."""
        x = x.detach()
        try:
            if x.shape[axis] == 1:
                x = torch.cat([x.flip([*range(x.ndim - 1)]), x], axis)
            count = x.shape[axis]
            before = self._call(x)
            # One sample from the middle is kept, so that mixing in either direction shows.
            after = self._call(x.narrow(axis, count // 2, 1).expand_as(x).contiguous())
        except RuntimeError:
            if x.shape == self.x.shape:
                raise
            return None  # this axis has a fixed size
        for own in sorted(range(before.ndim), key=lambda own: own != axis):
            if before.shape[own] == count and _agree(before, after, own, count // 2):
                return own
        return None


def _agree(first: Tensor, second: Tensor, axis: int | None = None, index: int = 0) -> bool:
    """Whether two outputs share half their digits, everywhere or at one `index` of an `axis`."""
    first, second = first.detach(), second.detach()
    tolerance = torch.finfo(first.dtype).eps ** 0.5 * first.nan_to_num(0, 0, 0).abs().max()
    wrong = (first - second).abs() > tolerance
    return not (wrong if axis is None else wrong.select(axis, index)).any()
