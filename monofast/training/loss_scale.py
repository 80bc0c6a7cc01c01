"""Measures the task's gradient, from which the multipliers get their first value."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from monofast.distributed import fsdp


@torch.no_grad()
def gradient_size(parameters: Iterable[Any], like: Tensor) -> Tensor | None:
    """Returns the norm of `parameter * gradient`, or None if there are no gradients.

    The result has the device and the dtype of `like`. The product is in the units of the loss,
    whatever the units of the inputs and of the weights.
    """
    norms = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse or gradient.is_meta or gradient.is_complex():
            continue
        if fsdp.is_shard(parameter):
            parameter, gradient = parameter.to_local(), gradient.to_local()
        product = parameter.to(like.dtype) * gradient.to(like.dtype)
        norms.append(torch.linalg.vector_norm(product).to(like.device))
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else None
