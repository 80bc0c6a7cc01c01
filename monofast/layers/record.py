"""Records a layer's settings in its state dict, so that other layers refuse its weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_KEY = "_extra_state"
_TEXT_BYTES = 32  # fixed, since a distributed checkpoint loads only into tensors of its own shapes


class Recorded(nn.Module):
    """A module that saves a record beside its weights, and refuses weights with another record.

    The record encodes the settings that give the weights their meaning, such as the activation. It
    is computed from the module, so nothing that is loaded or averaged can change it.
    """

    def _record(self) -> np.ndarray:
        """Encodes this module's settings as -1, 0 and +1, which every dtype holds exactly."""
        raise NotImplementedError

    def _conflict(self, saved: np.ndarray) -> str | None:
        """Describes how the record `saved` differs from this module's, or returns None."""
        raise NotImplementedError

    def get_extra_state(self) -> Tensor:
        # The record is floating-point, because weight averaging would truncate integers.
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        return torch.tensor(self._record(), dtype=like.dtype, device=like.device)

    def set_extra_state(self, state: Tensor) -> None:
        self._check(state, "")

    def _check(self, state: Tensor | None, key: str) -> None:
        if state is None or state.untyped_storage().device.type == "meta":  # fake tensors too
            return
        saved = state.detach().cpu().double().numpy()
        if size := np.abs(saved).max():  # an average of checkpoints may have scaled the record
            saved = saved / size
        conflict: str | None = "is damaged, or is an average over different models"
        if np.allclose(saved, saved.round(), rtol=0, atol=0.05):
            conflict = self._conflict(saved.round().astype(int))
        if conflict:
            raise RuntimeError(
                f"the state dict of this {type(self).__name__} {conflict}. Build the model as the "
                f"saved one was built or, to take the weights anyway, drop the key "
                f"{repr(key) if key else f'that ends in {_KEY!r}'}."
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        # Check the submodules' records first, so that a refused load overwrites none of them.
        for path, module in self.named_modules(prefix=prefix[:-1], remove_duplicate=False):
            if isinstance(module, Recorded):
                key = f"{path}.{_KEY}" if path else _KEY
                module._check(state_dict.get(key), key)
        # A state dict without a record, such as an older one, loads unchecked.
        state_dict.setdefault(prefix + _KEY, self.get_extra_state())
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def encode(text: str) -> np.ndarray:
    """Returns the bits of a short ASCII text as -1 and +1, or zeros for an empty text."""
    data = np.frombuffer(text.encode().ljust(_TEXT_BYTES), np.uint8)
    return np.where(np.unpackbits(data), 1, -1) * bool(text)


def decode(record: np.ndarray) -> str:
    if not record.any():
        return ""
    return np.packbits(record > 0).tobytes().decode(errors="replace").rstrip()
