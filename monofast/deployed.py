"""Evaluates a module as it will be deployed, in the middle of training."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn


@contextlib.contextmanager
def as_deployed(model: Any) -> Iterator[None]:
    """Turns dropout off and puts batch norm on its running statistics; a callable is left alone.

    The flags are set directly, since an overridden `train()` may do more, such as merge adapters.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    training = [module for module in modules if module.training]
    # Batch norm saves its statistics for backward, and a later training pass would overwrite them.
    statistics = [
        (module._buffers, name, buffer)
        for module in training
        for name, buffer in module._buffers.items()
        if buffer is not None and buffer.ndim <= 1
    ]
    try:
        for module in training:
            module.__dict__["training"] = False
        for buffers, name, buffer in statistics:
            buffers[name] = buffer.clone()
        yield
    finally:
        for module in training:
            module.__dict__["training"] = True
        for buffers, name, buffer in statistics:
            buffers[name] = buffer
