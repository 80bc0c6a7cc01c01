"""What a state dict says about the function that its weights were trained for."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_KEY = "_extra_state"
_TEXT_BYTES = 32  # fixed, since a distributed checkpoint loads only into tensors of its own shapes


class Recorded(nn.Module):
    """A module that saves a record beside its weights, and refuses weights with another record.

    The record is computed from the module, so nothing that is loaded or averaged can change it.
    """

    def _record(self) -> np.ndarray:
        """Values among -1, 0 and +1, which every dtype holds exactly."""
        raise NotImplementedError

    def _conflict(self, saved: np.ndarray) -> str | None:
        """How the record `saved` differs from this module's, if it does."""
        raise NotImplementedError

    def get_extra_state(self) -> Tensor:
        # Floating point, because an average that is written back into integers is truncated.
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        return torch.tensor(self._record(), dtype=like.dtype, device=like.device)

    def set_extra_state(self, state: Tensor) -> None:
        self._check(state, "")

    def _check(self, state: Tensor | None, key: str) -> None:
        if state is None or state.untyped_storage().device.type == "meta":  # or a fake tensor
            return
        saved = state.detach().cpu().double().numpy()
        if size := np.abs(saved).max():  # the weights of an average need not add up to 1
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
        # torch would check each record only after it has copied the weights before it.
        for path, module in self.named_modules(prefix=prefix[:-1], remove_duplicate=False):
            if isinstance(module, Recorded):
                key = f"{path}.{_KEY}" if path else _KEY
                module._check(state_dict.get(key), key)
        state_dict.setdefault(prefix + _KEY, self.get_extra_state())  # weights may come alone
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def encode(text: str) -> np.ndarray:
    """The bits of a short ASCII text as -1 and +1, or zeros for no text."""
    data = np.frombuffer(text.encode().ljust(_TEXT_BYTES), np.uint8)
    return np.where(np.unpackbits(data), 1, -1) * bool(text)


def decode(record: np.ndarray) -> str:
    if not record.any():
        return ""
    return np.packbits(record > 0).tobytes().decode(errors="replace").rstrip()
