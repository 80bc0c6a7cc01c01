"""Makes the kernels available to `torch.compile`, as the ops `torch.ops.monofast.*`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from monofast import _compat
from monofast._native import native
from monofast.network.activations import Activation
from monofast.ops.backend.tracing import specialized

_LIBRARY = torch.library.Library("monofast", "FRAGMENT")
_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def registered(*mutates: str) -> Callable[[_Kernel], _Kernel]:
    """Registers a function that allocates results and calls `launch` as `torch.ops.monofast.*`.

    The function also serves as the op's fake kernel. The dispatcher costs more than a small kernel
    does, so eager calls go straight to the function, unless a dispatch mode must see each op.

    Args:
        mutates: The names of the arguments that the function writes to.
    """

    def register(function: _Kernel) -> _Kernel:
        name, flat = function.__name__, _with_lists_for_named_tuples(function)
        # Not `custom_op`: it adds a Python autograd wrapper to every call, and our Functions
        # already implement the backward pass.
        schema = torch.library.infer_schema(flat, mutates_args=mutates, op_name=name)
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, flat, "CompositeExplicitAutograd")
        torch.library.register_fake(f"monofast::{name}", flat, lib=_LIBRARY)
        overload = getattr(torch.ops.monofast, name).default

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if is_dynamo_compiling() or _compat.count_dispatch_modes() > 0:
                return overload(*[[*a] if isinstance(a, tuple) else a for a in arguments])
            return function(*arguments)

        return cast(_Kernel, call)

    return register


def _with_lists_for_named_tuples(function: Callable[..., Any]) -> Callable[..., Any]:
    """An op cannot take a named tuple, but it can take a list if all the fields have one type."""
    signature = inspect.signature(function)
    parameters = [*signature.parameters.values()]
    named = {i: p.annotation for i, p in enumerate(parameters) if hasattr(p.annotation, "_fields")}
    if not named:
        return function

    def flat(*arguments: Any) -> Any:
        return function(*[named[i](*a) if i in named else a for i, a in enumerate(arguments)])

    for i, named_tuple in named.items():
        (field_type,) = set(named_tuple.__annotations__.values())
        parameters[i] = parameters[i].replace(annotation=Sequence[field_type])  # type: ignore[valid-type]
    flat.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return flat


class Encoded(NamedTuple):
    """The activations of a network, and the flat list of numbers in which an op takes them."""

    activations: Sequence[Activation]
    numbers: Sequence[float]


def encode(activations: Sequence[Activation]) -> Encoded:
    numbers: tuple[float, ...] = ()
    for activation in activations:
        numbers += activation.numbers
    return Encoded(activations, specialized(numbers) if is_dynamo_compiling() else numbers)


def tape_bytes(program: str, rows: int, widths: tuple[int, ...], *others: Any) -> int:
    """Returns the size of the tape in which `program` keeps what its backward pass needs.

    The native module lays tapes out, and so only it can size them. In compiled code `rows` may be
    a symbol. The size is then extrapolated from two concrete ones, and rounded up.
    """
    if not is_dynamo_compiling():
        return _exact_bytes(program, rows, widths, *others)
    widths, others = specialized(widths), specialized(others)
    block, first, step = _growth(program, widths, *others)
    return first + (rows - 1) // block * step


@functools.lru_cache(maxsize=1024)
def _exact_bytes(program: str, rows: int, *sizes: Any) -> int:
    return getattr(native, f"{program}_tape_bytes")(rows, *sizes)


@torch.compiler.assume_constant_result
def _growth(program: str, *sizes: Any) -> tuple[int, int, int]:
    """Returns the rows in a block, the bytes for one block, and those for each further one."""
    block = native.TAPE_ROWS
    first = _exact_bytes(program, block, *sizes)
    return block, first, _exact_bytes(program, 2 * block, *sizes) - first
