"""Finds the input format that a model accepts: a frame, an array or a tensor, and its dtype.

A model that rejects the columns of a frame is never retried with a bare array, since it would then
read the wrong columns without complaint.
"""

import contextlib
import copy
import importlib
import re
import traceback
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from monofast.auditing.data import Rows, to_float64
from monofast.auditing.feature_names import fitted_names, misplaced, positions

MAX_COPIED_PARAMETERS = 50_000_000  # 400 MB in float64

_ABOUT_COLUMNS = re.compile(r"column|feature|field|\bnames?\b|\border\b|schema", re.IGNORECASE)
_ABOUT_ARRAYS = re.compile(
    r"array|tensor|numpy|determine the shape|many dimensions|coerce|truth value", re.IGNORECASE
)
_ABOUT_FRAMES = re.compile(r"DataFrame|Series|Table|slice|Ellipsis|Index must")
_ABOUT_DTYPES = re.compile(r"dtype|scalar type|bool|object|\bcast|ufunc|NAType|\bLong\b")


class Feed(NamedTuple):
    """Calls a model with one input format."""

    call: Callable[[Tensor], Any]
    """Takes float64 `[rows, columns]`, which it may overwrite."""
    dtype: torch.dtype
    """The float dtype in which the report gives a whole row."""
    dtypes: list[torch.dtype]
    """The float dtype that each feature is rounded to."""


def find_feed(model: Any, rows: Rows, trial: Tensor) -> Feed:
    """Returns the first input format in which `model` accepts the `trial` rows.

    Raises:
        Exception: The model's own error for the first format, if it accepts none.
    """
    fitted = fitted_names(model)
    if isinstance(model, nn.Module) and rows.numeric:
        feed = _first_that_works(_bare_feeds(model, rows), trial)
    elif rows.frame is not None:
        feed = _frame_feed(model, rows, trial)
    elif fitted is not None and len(fitted) == rows.features and len(rows.row_shape) == 1:
        feed = _first_that_works(
            [*_named_feeds(model, rows, fitted), *_bare_feeds(model, rows)], trial
        )
    else:
        feed = _first_that_works(_bare_feeds(model, rows), trial)
    if rows.frame is not None and fitted is not None:
        _check_column_order(model, rows, fitted, feed)
    return feed


def float64_feed(model: Any, rows: Rows, native: Feed, trial: Tensor) -> Feed | None:
    """Makes a float64 copy of a module, to tell small dips from rounding, or returns None."""
    if not isinstance(model, nn.Module) or native.dtype == torch.float64 or not rows.numeric:
        return None
    if sum(parameter.numel() for parameter in model.parameters()) > MAX_COPIED_PARAMETERS:
        return None
    own = next(chain(model.parameters(), model.buffers()), trial)
    try:
        twin = copy.deepcopy(model).double()
        feed = _feed(lambda x: twin(x.to(own.device)), rows, torch.float64)
        feed.call(trial.clone())
    except Exception:  # the module cannot be copied, or hard-codes its dtypes
        return None
    return feed


def add_note(error: BaseException, note: str) -> None:
    """Adds a remedy to a model's error, which keeps its type and message."""
    error.__dict__.setdefault("__notes__", []).append(note)  # `add_note` needs Python 3.11


def _feed(call: Callable[[Tensor], Any], rows: Rows, dtype: torch.dtype) -> Feed:
    floats = dtype if dtype.is_floating_point else torch.float64
    return Feed(
        lambda values: call(values.to(dtype).reshape(len(values), *rows.row_shape)),
        floats,
        [floats] * rows.features,
    )


def _bare_feeds(model: Any, rows: Rows) -> list[Feed]:
    """Lists the formats without column names, in the order in which to try them.

    A module gets tensors of its own dtype and device. Another callable is offered arrays too, and
    gets them first unless `x` is a tensor.
    """
    dtype, device = rows.dtype, rows.device
    if isinstance(model, nn.Module):
        tensors = (t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point())
        own = next(chain(model.parameters(), tensors), None)
        if own is not None and own.is_floating_point():
            dtype, device = own.dtype, own.device

    def on_tensor(values: Tensor) -> Any:
        return model(values.to(device))

    def on_array(values: Tensor) -> Any:
        return model(values.numpy())

    calls = [on_tensor]
    if not isinstance(model, nn.Module):
        calls.insert(1 if rows.is_tensor else 0, on_array)
    ways = [*((call, dtype) for call in calls), (on_tensor, torch.get_default_dtype())]
    if rows.integer_dtype is not None:
        ways += [(call, rows.integer_dtype) for call in calls]
    return [_feed(call, rows, dtype) for call, dtype in ways]


def _named_feeds(model: Any, rows: Rows, names: list[Any]) -> list[Feed]:
    """Wraps an array in a frame with the fitted names, for a model that selects by name."""
    try:
        pandas = importlib.import_module("pandas")
    except ImportError:
        return []
    return [_feed(lambda x: model(pandas.DataFrame(x.numpy(), columns=names)), rows, rows.dtype)]


def _first_that_works(feeds: list[Feed], trial: Tensor) -> Feed:
    errors = []
    for feed in feeds:
        try:
            feed.call(trial.clone())
        except Exception as error:
            errors.append(error)
        else:
            return feed
    raise errors[0]


def _frame_feed(model: Any, rows: Rows, trial: Tensor) -> Feed:
    """Passes frames like `x`, unless the model's error shows that it needs floats or arrays."""
    frame = rows.frame
    assert frame is not None
    dtypes = [column.dtype for column in rows.columns]
    feed = Feed(lambda values: model(frame.build(values.numpy())), rows.dtype, dtypes)
    try:
        returned = feed.call(trial.clone())
    except Exception as error:
        takes_no_frames = _takes_no_frames(error, frame.names)
        others = []
        if isinstance(error, (TypeError, RuntimeError)) and _ABOUT_DTYPES.search(str(error)):
            others.append(_feed(lambda x: model(frame.build_floats(x.numpy())), rows, rows.dtype))
        if takes_no_frames:
            others += _bare_feeds(model, rows)
        if rows.numeric and others:
            with contextlib.suppress(Exception):
                return _first_that_works(others, trial)
        if not rows.numeric and (takes_no_frames or isinstance(model, nn.Module)):
            feature = next(f for f, column in enumerate(rows.columns) if not column.numeric)
            raise TypeError(
                f"model does not accept a data frame, so column {rows.name(feature)!r} of x must "
                f"hold real numbers, got {rows.columns[feature].description}; encode the column, "
                "or pass a function that takes the frame"
            ) from error
        note = "The audit gave the model rows of x, as a frame with x's columns and dtypes."
        if not isinstance(error, KeyError) and not _ABOUT_COLUMNS.search(str(error)):
            note += " If the model takes arrays only, pass x.to_numpy() and feature_names=."
        add_note(error, note)
        raise
    if rows.numeric and hasattr(returned, "shape") and returned.shape[:1] != (len(trial),):
        # A model that loops over its input has gone through the frame's columns, not its rows.
        with contextlib.suppress(Exception):
            return _first_that_works(_bare_feeds(model, rows), trial)
    return feed


def _takes_no_frames(error: Exception, names: list[Any]) -> bool:
    """Whether `error` comes from using a frame as an array, and says nothing of its columns."""
    if isinstance(error, AttributeError):
        missing = re.search(r"has no attribute '(\w+)'", str(error))
        return missing is not None and any(hasattr(t, missing[1]) for t in (Tensor, np.ndarray))
    if isinstance(error, KeyError) or type(error).__name__ == "InvalidIndexError":
        key = error.args[0] if error.args else None
        if isinstance(key, tuple):  # x[:, 0]
            return any(isinstance(part, slice) or part is Ellipsis for part in key)
        return isinstance(key, int) and not any(isinstance(name, int) for name in names)
    text = str(error)
    if isinstance(error, AssertionError) and not text:
        text = traceback.extract_tb(error.__traceback__)[-1].line or ""
    named = any(repr(name) in text for name in names if isinstance(name, str) and name != "input")
    if named or _ABOUT_COLUMNS.search(text):
        return False
    wrong_type = isinstance(error, TypeError) and _ABOUT_FRAMES.search(text)
    return bool(wrong_type or _ABOUT_ARRAYS.search(text))


def _check_column_order(model: Any, rows: Rows, fitted: list[Any], feed: Feed) -> None:
    """Refuses a model that knows its columns' names, but reads a reordered frame by position."""
    assert rows.frame is not None
    name = misplaced(rows.frame.names, fitted)
    if name is None:
        return
    order = positions(fitted, rows.frame.names)
    if None not in order and not isinstance(model, nn.Module):
        values = rows.sample(64, torch.Generator().manual_seed(0))
        table, wanted = rows.frame.build(values.numpy()), [rows.frame.names[i or 0] for i in order]
        table = table[wanted] if hasattr(table, "iloc") else table.select(wanted)
        by_name, as_given = to_float64(model(table)), to_float64(feed.call(values))
        if by_name.allclose(as_given, equal_nan=True):
            return
    raise ValueError(
        f"model expects the columns {fitted} and reads them by position, but x has {name!r} "
        "in another place; put x's columns in the model's order"
    )
