"""The base class of the layers in a switch network."""

from typing import Any

import torch
from torch import Tensor

from monofast.layers.initialised import Initialised
from monofast.layers.record import Recorded


class SwitchLayer(Recorded, Initialised):
    """A layer with its own initialisation, and a record in its state dict."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_extra_state":
            # `from_pretrained` assigns this if the checkpoint lacks it. It then empties the missing
            # weights too, even those of a layer that was not built on the meta device.
            self._expect_empty_tensors()
        super().__setattr__(name, value)


def blank_like(parameter: Tensor) -> Tensor:
    """Like `empty_like`, but returns a plain, unsharded tensor even for a sharded `parameter`."""
    return torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
