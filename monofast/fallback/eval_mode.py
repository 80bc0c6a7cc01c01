"""Evaluates a module as it will be deployed, in the middle of training."""

import threading
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from monofast import _compat

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# The context edits modules that threads may share, and code inside it edits global settings.
_ONE_AT_A_TIME = threading.RLock()


class eval_mode:
    """Turns dropout off, and freezes the statistics of batch norm and of fake quantisers.

    A callable that is not a module is left alone.
    The flags are set directly, since an overridden `train()` may do more, such as merge adapters.
    The context can be entered again later, and then uses the same statistics as the first time.

    Attributes:
        running_buffers: Inside the context, the scalar and vector buffers of the modules that
            were in training mode.
    """

    def __init__(self, model: Any) -> None:
        self.modules = list(model.modules()) if isinstance(model, nn.Module) else []
        self._copies: dict[tuple[int, str], Tensor] = {}

    def __enter__(self) -> None:
        self._locked = not is_compiling() and _ONE_AT_A_TIME.acquire()
        self._training: list[nn.Module] = []
        self._statistics: list[tuple[dict[str, Any], str, Tensor]] = []
        self.running_buffers: list[Tensor] = []
        try:
            for index, module in enumerate(self.modules):
                if _compat.own_buffers(module):
                    self._copy_statistics(index, module)
                if module.training:
                    self._training.append(module)
                    _set_training(module, False)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for module in self._training:
            _set_training(module, True)
        for buffers, name, buffer in self._statistics:
            buffers[name] = buffer
        if self._locked:
            _ONE_AT_A_TIME.release()

    def _copy_statistics(self, index: int, module: nn.Module) -> None:
        """Swaps the module's small buffers for copies.

        Batch norm saves its buffers for backward, and a later training pass would overwrite them.
        """
        buffers = _compat.own_buffers(module)
        for name, buffer in list(buffers.items()):
            if buffer is None:
                if name == "running_mean" and isinstance(module, _BATCH_NORMS):
                    raise ValueError(
                        f"The model has a {type(module).__name__} with no running statistics, so "
                        "a row's output depends on the other rows. Set track_running_stats=True."
                    )
            elif buffer.ndim <= 1:
                if (index, name) not in self._copies:
                    self._copies[index, name] = buffer.clone()
                    if name == "observer_enabled":  # A fake quantiser ignores eval mode.
                        self._copies[index, name].zero_()
                self._statistics.append((buffers, name, buffer))
                buffers[name] = self._copies[index, name]
                if module.training:
                    self.running_buffers.append(self._copies[index, name])


def _set_training(module: nn.Module, value: bool) -> None:
    if "training" in module.__dict__:  # This is ten times as quick as `Module.__setattr__`.
        module.__dict__["training"] = value
    else:  # Scripted and compiled modules keep the flag elsewhere.
        module.training = value
