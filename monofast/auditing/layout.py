"""Decides whether a model reads `x` row by row or as series, and refuses other layouts."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monofast.auditing.data import Rows, to_float64, uniform
from monofast.auditing.input_formats import find_feed
from monofast.auditing.model_adapter import ModelAdapter
from monofast.auditing.precision import SINGLE, agree, known_eps, suspected_eps

PROBE_SERIES = 37


class Layout(NamedTuple):
    """How the audit reads `x`, with the notes that tell the user so."""

    rows: Rows
    notes: list[str]
    may_be_series: bool = False
    """Whether `x` is read row by row, although the model computes something else on series."""


def check_rows_alone(adapter: ModelAdapter, points: Tensor, eps: float) -> None:
    """Refuses a model whose output for a row depends on chance, or on the rest of its batch."""
    if _treats_rows_alone(adapter, points, eps):
        return
    reason = (
        "treat each row alone. If it wraps a module with dropout or batch norm, call eval() on "
        "that module, or pass the module itself"
    )
    if adapter.series:
        reason = (
            "treat each row alone. x must be [batch, time, features], so wrap a time-first model "
            "in one that transposes its input and output, or set batch_first=True"
        )
    raise ValueError(
        f"model returned different outputs for the same rows; it must be deterministic and {reason}"
    )


def _treats_rows_alone(adapter: ModelAdapter, points: Tensor, eps: float) -> bool:
    outputs = adapter(points)
    again = torch.cat([adapter(half) for half in points.chunk(2)])
    if not agree(outputs, again, max(eps, SINGLE)):
        return False
    # Batches of equal size round identically, so replacing half the rows reveals weaker mixing.
    finite = outputs.where(outputs.isfinite(), outputs.nanmedian(0).values)
    spread = finite.amax(0) - finite.amin(0)
    allowed = max(eps, SINGLE) ** 0.5 * spread + 64 * eps * finite.abs().amax(0)
    for kept in (0, 1):
        others = points.clone()
        others[1 - kept :: 2] = points[-kept]
        if ((adapter(others) - outputs)[kept::2].abs() > allowed).any():
            return False
    return True


def choose_layout(model: Any, rows: Rows, sequence: bool | None, batch_size: int) -> Layout:
    """Reads `rows` as series if the model mixes time steps, and otherwise one by one."""
    if len(rows.shape) == 2 and sequence:
        raise ValueError(
            f"sequence=True needs x of shape [batch, time, features], got {rows.shape}"
        )
    if len(rows.shape) == 2 or sequence is False:
        return Layout(rows, [])
    series = rows.as_series()
    count = max(2, min(PROBE_SERIES, batch_size // series.steps))
    trial = series.sample(count, torch.Generator().manual_seed(0))
    notes: list[str] = []
    if sequence is None:
        row_wise, notes = _compare_layouts(model, rows, trial, batch_size)
        if row_wise:
            return Layout(rows, notes, may_be_series=bool(notes) and len(rows.shape) == 3)
    if len(rows.shape) > 3:
        raise ValueError(
            f"x has shape {rows.shape}, and model does not read its last axis row by row; reshape "
            "x to [batch, time, features], and wrap the model in one that undoes it"
        )
    if sequence is None and _reads_time_last(model, series, trial):
        raise ValueError(
            "model seems to read x as [batch, features, time], but the audit needs [batch, time, "
            "features]; transpose x, and wrap the model in one that transposes it back. If x is "
            "already laid out so, pass sequence=True"
        )
    return Layout(series, notes)


def _compare_layouts(
    model: Any, rows: Rows, trial: Tensor, batch_size: int
) -> tuple[bool, list[str]]:
    """Returns whether the model is row-wise, and a note if the other layout also works."""
    flat = trial.reshape(-1, rows.features)
    try:
        adapter = ModelAdapter(find_feed(model, rows, flat[:batch_size]), batch_size, series=False)
        by_row = adapter(flat)
        row_output = adapter.output_shape
        eps = max(known_eps(adapter, by_row, [0]), suspected_eps(adapter, flat, by_row))
        if not _treats_rows_alone(adapter, flat, eps):
            return False, []
    except Exception:  # the model rejects flat rows; if it rejects series too, the user sees that
        return False, []
    try:
        feed = find_feed(model, rows.as_series(), trial)
        whole = to_float64(feed.call(trial.clone())).clone()
    except Exception:
        return True, []
    steps = trial.view(len(trial), -1, rows.features)
    others = flat[uniform(torch.Generator().manual_seed(0), len(flat)).argsort()].view_as(steps)

    def changes_unless(kept: Tensor) -> Tensor:
        """Marks the outputs that change when the steps outside `kept` are replaced.

        The input keeps its shape and so rounds identically, which reveals even weak mixing.
        """
        again = to_float64(feed.call(steps.where(kept[..., None], others).flatten(1)))
        return (again - whole).abs() > 4 * eps * whole.abs().nan_to_num().max()

    if whole.numel() == by_row.numel() and agree(
        by_row, whole.reshape(by_row.shape), max(eps, SINGLE)
    ):
        kept = uniform(torch.Generator().manual_seed(1), *steps.shape[:2]) < 0.5
        if not changes_unless(kept).reshape(by_row.shape)[kept.flatten()].any():
            return True, []
    # In a row-wise model, x[:, 0] selects a feature. On series it selects a time step instead, so
    # the result still has a feature axis.
    keeps_features = whole.shape[-1:] == (rows.features,) and 1 < rows.features != by_row.shape[1]
    if keeps_features and rows.shape[1] == rows.features:  # the remaining axis may be time
        longer = _on_longer(model, rows, trial, 1)
        keeps_features = longer is not None and longer.numel() == whole.numel()
    # Likewise, net(x)[:, k] selects an output of rows, but all outputs at one step of series.
    picks_output, length = False, rows.shape[1]
    if not row_output and whole.shape[:-1] == (len(trial), *rows.shape[2:-1]):
        time = torch.arange(steps.shape[1], device="cpu") * length // steps.shape[1]
        outputs = by_row.view(-1, *rows.shape[1:-1])
        picks_output = any(
            agree(outputs[:, k], whole[..., k], max(eps, SINGLE))
            and not changes_unless(time == k).any()
            for k in range(min(whole.shape[-1], length - 1))
        )
    if whole.shape[:1] != (len(trial),) or keeps_features or picks_output:
        return True, ["x was read row by row; pass sequence=True if the model reads series."]
    return False, ["x was read as series; pass sequence=False if the model reads single rows."]


def _reads_time_last(model: Any, series: Rows, trial: Tensor) -> bool:
    """Whether the model convolves along the last axis, or lets only that axis vary in length."""
    feed, x = find_feed(model, series, trial), trial.view(len(trial), *series.row_shape)
    convolved = []

    def watch(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        seen = inputs[0].cpu() if inputs else x[0]
        convolved.append(seen.shape == x.shape and seen.equal(x.to(seen.dtype)))

    with contextlib.ExitStack() as hooks:
        for module in model.modules() if isinstance(model, nn.Module) else ():
            if isinstance(module, nn.Conv1d):
                hooks.enter_context(module.register_forward_pre_hook(watch))
        outputs = ModelAdapter(feed, len(trial), series=True)(trial)
    if any(convolved):
        return True

    if _on_longer(model, series, trial, 1) is not None:
        return False
    wider = _on_longer(model, series, trial, 2)
    return wider is not None and (wider.shape != outputs.shape or not agree(outputs, wider, SINGLE))


def _on_longer(model: Any, rows: Rows, trial: Tensor, axis: int) -> Tensor | None:
    """Returns the flat outputs for `trial` doubled along `axis`, or None if the model fails."""
    series = rows.as_series()
    x = trial.view(len(trial), *series.row_shape)
    longer = torch.cat([x, x.roll(1, 0)], axis)
    series.row_shape, values = tuple(longer.shape[1:]), longer.flatten(1)
    try:
        return ModelAdapter(find_feed(model, series, values), len(x), series=True)(values)
    except Exception:
        return None
