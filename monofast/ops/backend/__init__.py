"""How an op is run: by which backend, through which autograd Function, and under which tracer."""

from monofast.ops.backend.function import (
    Function,
    backward_needs_reference,
    empty_gradients,
    present,
    reference_gradients,
    spread,
)
from monofast.ops.backend.library import Encoded, encode, registered, tape_bytes
from monofast.ops.backend.select import ENGINES, has_kernel, launch, select_backend
from monofast.ops.backend.tracing import constant, is_traced, is_transformed, specialized

__all__ = [
    "ENGINES",
    "Encoded",
    "Function",
    "backward_needs_reference",
    "constant",
    "empty_gradients",
    "encode",
    "has_kernel",
    "is_traced",
    "is_transformed",
    "launch",
    "present",
    "reference_gradients",
    "registered",
    "select_backend",
    "specialized",
    "spread",
    "tape_bytes",
]
