"""Lets the penalty's gradient see that batch norm's statistics follow the weights.

With the running statistics as constants, a model can satisfy the penalty by shifting or scaling
what enters a batch norm. Training mode normalises that change away, so the statistics never catch
up and the deployed model is neither monotone nor accurate. The cure is that of batch
renormalisation (Ioffe, 2017): keep the deployed values, and take the gradient through the
statistics of the batch. Instance norm with running statistics gets the same treatment.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from monofast.fallback.checkpointing import outside_checkpoints
from monofast.fallback.sweeps import Model
from monofast.fallback.watcher import UnfitModel
from monofast.spec.tensors import acc_dtype

# `F.batch_norm` and `F.instance_norm` take their arguments in this order.
_ARGUMENTS = ("input", "running_mean", "running_var", "weight", "bias", "mode", "momentum", "eps")


def renormalised(model: Model, running: list[Tensor], on_batch: Callable[[Model], Any]) -> Model:
    """Returns a function with the values and partials of `model`, and renormalised gradients.

    Args:
        model: A model in eval mode.
        running: The buffers that training updates. A batch norm with other buffers is frozen.
        on_batch: Calls the model that it is given on the training batch.
    """
    moments: dict[int, tuple[Tensor, Tensor]] = {}

    def call(x: Tensor, measures: bool = False) -> Tensor:
        with _Renormalise(running, moments, measures):
            return model(x)

    on_batch(lambda x: call(x, measures=True))
    return call


def refuse_scripted(model: Model, running: list[Tensor]) -> None:
    """Raises if TorchScript hides a batch norm that is being trained from `renormalised`."""
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, torch.jit.ScriptModule):
            mean = getattr(module, "running_mean", None)
            if any(buffer is mean for buffer in running):
                raise UnfitModel(
                    f"The layer {name!r} updates running statistics inside TorchScript, where the "
                    "constraint cannot take gradients through them. Train the module before you "
                    "script it, or freeze the statistics by calling eval() on that layer."
                )


class _Renormalise(TorchFunctionMode):
    """Routes the gradient of each norm's input through `moments`, and may measure those first."""

    def __init__(
        self, running: list[Tensor], moments: dict[int, tuple[Tensor, Tensor]], measures: bool
    ) -> None:
        super().__init__()
        self.running, self.moments, self.measures = running, moments, measures

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm or func is F.instance_norm:
            # Under torch.compile, the arguments arrive as the caller wrote them.
            given = {**dict(zip(_ARGUMENTS, args, strict=False)), **(kwargs or {})}
            z, per_sample = given["input"], func is F.instance_norm
            for index, buffer in enumerate(self.running):
                if buffer is given.get("running_mean"):
                    with outside_checkpoints():  # A checkpoint recomputes without this mode.
                        if self.measures:
                            self.moments[index] = _moments(z, per_sample, given.get("eps", 1e-5))
                        args = (self._attach(z, index), *args[1:])
        return func(*args, **(kwargs or {}))

    def _attach(self, z: Tensor, index: int) -> Tensor:
        """Returns `z`, with the gradient that it would have after normalisation by the batch."""
        if index not in self.moments:  # The batch did not take this branch of the model.
            return z
        mean, deviation = self.moments[index]
        zero = (z - mean) * (deviation.detach() / deviation - 1) + (mean.detach() - mean)
        return z + zero.to(z.dtype)


def _moments(z: Tensor, per_sample: bool, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the mean and the standard deviation that the running statistics would follow."""
    z, axes = z.to(acc_dtype(z.dtype)), [*range(2, z.ndim)]
    variance, mean = torch.var_mean(z, axes if per_sample else [0, *axes], False, True)
    return mean.mean(0, True), (variance.mean(0, True) + eps).sqrt()
