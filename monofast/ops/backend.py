"""The one place that chooses between a native kernel and the pure-PyTorch reference."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from monofast.ops.cpu import CpuEngine
from monofast.ops.cuda import CudaEngine
from monofast.ops.engine import Engine, Load

HOST = CpuEngine()
ENGINES: dict[str, Engine] = {"cpu": HOST, "cuda": CudaEngine()}

_LIBRARY = torch.library.Library("monofast", "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))
_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def device_type(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else tensor.device.type  # `device.type` is the slower call


def pick(
    kernel: str,
    x: Tensor,
    others: Iterable[Tensor | None] = (),
    widths: tuple[int, ...] = (),
    n_features: int = 0,
    load: Load | None = None,
) -> Engine | None:
    """The engine that should run `kernel` on the rows `x`, or None for the reference.

    `others` are the call's other tensors; `widths` the sizes from the input to the output. With
    a `load`, the kernel must also be the faster way.
    """
    engine = ENGINES.get(device_type(x))
    if engine is None or is_transformed() or type(x) not in _PLAIN_TYPES:
        return None
    if load is not None and not engine.pays(kernel, x, widths, n_features, load):
        return None
    for tensor in others:
        if type(tensor) not in _PLAIN_TYPES:
            return None
    if x.numel() == 0 or 0 in widths or not engine.takes(kernel, x, widths, n_features):
        return None
    return engine


def ordinary_widths(x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[int, ...] | None:
    """A chain's widths, at once, if the rows `x` and the parameters are plain tensors that fit."""
    return None if is_compiling() else HOST.module.ordinary_widths(x, parameters)


def is_transformed() -> bool:
    """Whether something must see each op: an export, a tracer, `torch.func` or forward-mode AD."""
    if torch._C._are_functorch_transforms_active():
        return True
    if is_compiling():
        return torch.compiler._is_exporting_flag  # torch 2.11 traces `is_exporting()` as True
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def is_traced() -> bool:
    """Whether a new tensor may be a stand-in, which must not outlive the call."""
    return is_compiling() or is_transformed()


def backward_needs_reference(upstream: Tensor) -> bool:
    """Whether a backward pass is itself differentiated (`create_graph=True`) or batched."""
    if is_compiling():
        return False
    return torch.is_grad_enabled() or not torch._C._has_storage(upstream) or is_transformed()


def reference_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    upstream: Tensor,
) -> Sequence[Tensor | None]:
    """The gradients of `function(*inputs)` by autograd, differentiable if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the gradients of inputs that are, or derive from, one tensor.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        result = function(*aliases)
    targets = [cast(Tensor, alias) for alias, want in zip(aliases, wanted, strict=True) if want]
    found = torch.autograd.grad(
        result, targets, upstream, create_graph=create_graph, materialize_grads=True
    )
    return spread(found, wanted)


class _NoContext:
    """Stands for autograd's context where no backward pass will follow."""

    def save_for_backward(self, *_: Tensor | None) -> None:
        pass

    mark_non_differentiable = save_for_backward


class Function(torch.autograd.Function):
    """An autograd Function for calls that `pick` has accepted."""

    @classmethod
    def call(cls, *arguments: Any) -> Any:
        """`apply`, without the Python wrapper that serves `torch.func` and costs 10 µs."""
        if is_compiling():
            needed = any(isinstance(a, Tensor) and a.requires_grad for a in arguments)
            if needed and torch.is_grad_enabled():
                return cls.apply(*arguments)
            # Dynamo would guess from the number of arguments whether `forward` takes a context.
            return cls.forward(_NoContext(), *arguments)
        return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]


def empty_gradients(tensors: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """Uninitialised results for a backward kernel: a tensor where one is wanted, or else None."""
    if all(wanted):
        return [*map(torch.empty_like, tensors)]
    return [torch.empty_like(t) if want else None for t, want in zip(tensors, wanted, strict=True)]


def present(tensors: list[Any]) -> list[Tensor]:
    """`tensors` without the Nones, which a registered op cannot return; `spread` undoes this."""
    return [tensor for tensor in tensors if tensor is not None]


def spread(values: Sequence[Tensor], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    """`values` at the wanted places, and None at the others."""
    if len(values) == len(wanted):
        return values
    remaining = iter(values)
    return [next(remaining) if want else None for want in wanted]


def launch(kernel: str, like: Tensor, *arguments: Any) -> None:
    """Runs a native kernel on the device of `like`. A fake or meta tensor has nothing to fill."""
    engine = ENGINES.get(device_type(like))
    if engine is not None and type(like) is not FakeTensor:
        getattr(engine.module, kernel)(engine.launch(like), *arguments)


def launch_anywhere(kernel: str, like: Tensor, *arguments: Any, writes: Sequence[Tensor]) -> None:
    """`launch`, with `like` as the first argument, for a small kernel that has no reference.

    On a device without it, the CPU's runs on copies, and those of `writes` are copied back. So it
    does if one of them is lazily negated, which a kernel cannot update in place.
    """
    engine = ENGINES.get(device_type(like))
    if type(like) is FakeTensor or like.is_meta:
        return
    if engine and engine.takes(kernel, like, (), 0) and not any(map(Tensor.is_neg, writes)):
        getattr(engine.module, kernel)(engine.launch(like), like, *arguments)
        return
    tensors = [a for a in (like, *arguments) if isinstance(a, Tensor)]
    copies = {id(tensor): tensor.detach().cpu().resolve_neg() for tensor in tensors}
    getattr(HOST.module, kernel)(
        HOST.launch(like), *[copies.get(id(a), a) for a in (like, *arguments)]
    )
    for tensor in writes:
        tensor.copy_(copies[id(tensor)])


def registered(*mutates: str) -> Callable[[_Kernel], _Kernel]:
    """Registers a function that allocates results and calls `launch` as `torch.ops.monofast.*`.

    The function serves as its own fake kernel. The dispatcher costs more than a small kernel does,
    so only compiled code goes through it, and code under a dispatch mode, which must see each op.
    """

    def register(function: _Kernel) -> _Kernel:
        name = function.__name__
        # `custom_op` would wrap each call in Python for autograd, which our Functions see to.
        schema = torch.library.infer_schema(function, mutates_args=mutates, op_name=name)
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"monofast::{name}", function, lib=_LIBRARY)
        overload = getattr(torch.ops.monofast, name).default

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if is_compiling() or torch._C._len_torch_dispatch_stack() > 0:
                return overload(*arguments)
            return function(*arguments)

        return cast(_Kernel, call)

    return register


def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A small read-only tensor. Eager calls share one, which spares a copy to the device."""
    if is_traced():
        return torch.tensor(values, dtype=dtype, device=device)
    return _shared_constant(values, dtype, device)


@functools.lru_cache(maxsize=4096)
def _shared_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it may later be saved for a backward pass
        return torch.tensor(values, dtype=dtype, device=device)
