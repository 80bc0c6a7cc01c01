"""The one place that chooses between a native kernel and the pure-PyTorch reference."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from monofast._native import native
from monofast.ops.backend.cpu import CpuEngine
from monofast.ops.backend.cuda import CudaEngine
from monofast.ops.backend.engine import Engine, Load
from monofast.ops.backend.tracing import is_transformed
from monofast.spec.tensors import device_type

ENGINES: dict[str, Engine] = {} if native is None else {"cpu": CpuEngine(), "cuda": CudaEngine()}
"""The engine for each type of device."""

_PLAIN_TYPES = (Tensor, nn.Parameter, type(None))


def select_backend(
    kernel: str,
    x: Tensor,
    others: Iterable[Tensor | None] = (),
    widths: tuple[int, ...] = (),
    n_features: int = 0,
    load: Load | None = None,
) -> Engine | None:
    """Returns the engine that should run `kernel`, or None for the reference.

    Args:
        kernel: The name of the forward kernel.
        x: The input rows.
        others: The call's other tensors.
        widths: The sizes of the layers, from the input to the output.
        n_features: How many columns of the Jacobian are computed, if any.
        load: If this is given, the kernel must also be faster than the reference.
    """
    engine = ENGINES.get(device_type(x))
    if engine is None or is_transformed() or type(x) not in _PLAIN_TYPES:
        return None
    if load is not None and not engine.is_faster(kernel, x, widths, n_features, load):
        return None
    for tensor in others:
        if type(tensor) not in _PLAIN_TYPES:
            return None
    if x.numel() == 0 or 0 in widths or not engine.supports(kernel, x, widths, n_features):
        return None
    return engine


def has_kernel(kernel: str, like: Tensor) -> bool:
    """`select_backend` from inside a registered op, whose insides no tracer needs to see."""
    engine = ENGINES.get(device_type(like))
    return engine is not None and engine.supports(kernel, like, (), 0)


def launch(kernel: str, like: Tensor, *arguments: Any) -> None:
    """Runs a native kernel on the device of `like`. A fake or meta tensor has nothing to fill."""
    engine = ENGINES.get(device_type(like))
    if engine is not None and type(like) in _PLAIN_TYPES:
        getattr(engine.module, kernel)(engine.context(like), *arguments)
