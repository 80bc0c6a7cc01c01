"""What a constraint's backward passes have recorded since its last step."""

import torch
from torch import Tensor

from monofast.ops.cpu import native


class Ledger:
    """Sums and then maxima, as `LedgerLayout` in csrc/jobs/dual.h orders them.

    Writers bump the version of `values`, so the host learns of a pass without asking the device.
    """

    def __init__(self, mu: Tensor, outputs: int, inputs: int) -> None:
        self._sums, maxima = native.ledger_sizes(mu.numel(), outputs, inputs)
        self._empty = mu.new_tensor([0.0] * self._sums + [-torch.inf] * maxima)
        self.values = self._empty.clone()
        self.mark_empty()

    def mark_empty(self) -> None:
        self._empty_version = self.values._version
        self._aside: Tensor | None = None
        self.excused = False  # the constraint was called, and had nothing to record

    def passes(self) -> int:
        return self.values._version - self._empty_version

    def discard(self) -> None:
        excused = self.excused  # Lightning clears gradients between the forward and backward pass
        if self.values._version != self._empty_version:
            self.values.copy_(self._empty)
        self.mark_empty()
        self.excused = excused

    def set_aside(self) -> None:
        """Keeps the passes so far for the next step, but only if no others come before it."""
        if self.values._version != self._empty_version:
            kept = self.values.clone()
            self.discard()
            self._aside = kept

    def close(self) -> bool:
        """Makes `values` final for a step; returns whether the constraint was used."""
        if self.values._version != self._empty_version:
            return True
        if self._aside is None:
            return self.excused
        self.values.copy_(self._aside)
        return True

    def note_loss_scale(self, scale: Tensor) -> None:
        """Adds the size of the task's gradient to a closed ledger, without counting as a pass."""
        self.values.data[-1:].copy_(scale)

    def replace_by_total(self, ledgers: Tensor) -> None:
        """Takes the total of `[ranks, size]`. A NaN on any rank stays one."""
        sums, maxima = ledgers[:, : self._sums], ledgers[:, self._sums :]
        self.values.copy_(torch.cat([sums.sum(0), maxima.amax(0)]))
