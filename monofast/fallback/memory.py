"""Remembers what is known about a model for as long as the model exists."""

from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

_NOTES = WeakIdKeyDictionary()  # model -> notes
_LATEST = WeakIdKeyDictionary()  # code object -> the captured values and notes of its last function


def notes_on(model: Any) -> dict[Any, Any]:
    """Returns a dict that belongs to `model`.

    A lambda or a bound method in a training loop is a new object at every step. It inherits the
    notes of the last one that had the same code and captured the same objects.
    """
    try:
        if (notes := _NOTES.get(model)) is None:
            notes = _NOTES[model] = _inherited(model)
    except TypeError:  # This callable allows no weak reference.
        return {}
    return notes


def _inherited(model: Any) -> dict[Any, Any]:
    function, owner = (model.__func__, model.__self__) if type(model) is MethodType else (model, 0)
    if type(function) is not FunctionType:
        return {}
    code = function.__code__
    try:
        values = [
            owner,
            *(cell.cell_contents for cell in function.__closure__ or ()),
            *(function.__globals__.get(name) for name in code.co_names),
            *(function.__defaults__ or ()),
            *(function.__kwdefaults__ or {}).values(),
        ]
        captured = [*map(_token, values)]
    except (TypeError, ValueError):  # A value is a container, or a cell is empty.
        return {}
    latest = _LATEST.get(code)
    if latest is None or latest[0] != captured:
        latest = _LATEST[code] = captured, {}
    return latest[1]


def _token(value: Any) -> Any:
    """Returns what must stay equal in a captured value. A tensor is data, which may change."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.ndim, value.dtype
    return value if isinstance(value, (int, float, str, type(None))) else WeakIdRef(value)
