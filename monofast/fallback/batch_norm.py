"""Lets the penalty's gradient see that batch norm's statistics follow the weights.

With the running statistics as constants, a model can satisfy the penalty by shifting or scaling
what enters a batch norm. Training mode normalises that change away, so the statistics trail for
ever and the deployed model is neither monotone nor accurate. The cure is that of batch
renormalisation (Ioffe, 2017): keep the deployed values, and take the gradient through the
statistics of the batch.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monofast.fallback.checkpointing import outside_checkpoints
from monofast.fallback.sweeps import Model
from monofast.spec.tensors import acc_dtype


def renormalised(model: Model, running: list[Tensor], on_batch: Callable[[Model], Any]) -> Model:
    """`model`, with the same values and partials, but gradients as described above.

    Args:
        model: A model in eval mode.
        running: Its buffers that training keeps updating. Other batch norms are frozen.
        on_batch: Calls the model that it is given on the training batch.
    """
    moments: dict[int, tuple[Tensor, Tensor]] = {}

    def call(x: Tensor, measures: bool = False) -> Tensor:
        with _Renormalise(running, moments, measures):
            return model(x)

    on_batch(lambda x: call(x, measures=True))
    return call


class _Renormalise(TorchFunctionMode):
    def __init__(
        self, running: list[Tensor], moments: dict[int, tuple[Tensor, Tensor]], measures: bool
    ) -> None:
        super().__init__()
        self.running, self.moments, self.measures = running, moments, measures

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm:
            for index, buffer in enumerate(self.running):
                if buffer is args[1]:
                    with outside_checkpoints():  # their recomputation runs without this mode
                        args = (self._attach(args[0], index, kwargs["eps"]), *args[1:])
        return func(*args, **(kwargs or {}))

    def _attach(self, z: Tensor, index: int, eps: float) -> Tensor:
        """`z`, with the gradient that it would have after normalisation by the batch."""
        if self.measures:
            axes = [0, *range(2, z.ndim)]
            variance, mean = torch.var_mean(z.to(acc_dtype(z.dtype)), axes, False, True)
            self.moments[index] = mean, (variance + eps).sqrt()
        if index not in self.moments:  # a branch that the batch did not take
            return z
        mean, deviation = self.moments[index]
        zero = (z - mean) * (deviation.detach() / deviation - 1) + (mean.detach() - mean)
        return z + zero.to(z.dtype)
