"""Initialises a module's tensors, also when the module was built on the meta device.

`from_pretrained` in transformers builds a model on the meta device. It assigns the checkpoint's
tensors with `_is_hf_initialized` set on them, and uninitialised memory for all other tensors. It
then initialises only the layer types that it knows, and sets the same attribute on every module.
When it does so on one of our modules, that module fills its remaining tensors.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from monofast import _compat
from monofast.distributed import fsdp

_MARK = "_is_hf_initialized"


def is_pretrained(tensor: Tensor) -> bool:
    """Whether `from_pretrained` read this tensor from a checkpoint."""
    return getattr(tensor, _MARK, False)


class Initialised(nn.Module):
    """A module that fills the tensors which `from_pretrained` leaves empty."""

    _maybe_empty: tuple[str, ...] = ()  # the tensors whose memory may never have been written

    def _first_values(self) -> dict[str, Tensor]:
        """Returns an initial value for each of this module's own parameters and buffers."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Gives this module's own tensors the values of a new module."""
        # transformers protects loaded weights from `_init_weights` by replacing `nn.init`.
        protected = nn.init.zeros_.__module__ != nn.init.__name__
        own = self._own_tensors()
        self._fill(name for name in own if not (protected and is_pretrained(own[name])))
        self._maybe_empty = tuple(name for name in own if own[name].is_meta)

    def _own_tensors(self) -> dict[str, Tensor]:
        tensors = {**self._parameters, **self._buffers}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    @torch.no_grad()
    def _fill(self, names: Iterable[str]) -> None:
        wanted = set(names)
        if not wanted:  # drawing values would advance the random generator
            return
        for name, value in self._first_values().items():
            if name in wanted:
                _write(getattr(self, name), value)

    def _expect_empty_tensors(self) -> None:
        self._maybe_empty = tuple(self._own_tensors())

    def _finish_pretrained(self) -> None:
        """Fills what neither the checkpoint nor the model's own `_init_weights` has written."""
        own = {name: t for name, t in self._own_tensors().items() if name in self._maybe_empty}
        self._fill(name for name, tensor in own.items() if _is_unwritten(tensor))
        self._maybe_empty = tuple(name for name in own if own[name].is_meta)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == _MARK and value:
            self._finish_pretrained()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._maybe_empty = tuple(n for n in self._maybe_empty if prefix + n not in state_dict)


def _is_unwritten(tensor: Tensor) -> bool:
    return not is_pretrained(tensor) and (tensor.is_inference() or _compat.version(tensor) == 0)


def _write(tensor: Any, value: Tensor) -> None:
    if fsdp.is_shard(tensor):
        from torch.distributed.tensor import distribute_tensor  # not every build has it

        value = distribute_tensor(value.to(tensor.dtype), tensor.device_mesh, tensor.placements)
    tensor.copy_(value)
