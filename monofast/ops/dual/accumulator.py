"""What a constraint's backward passes have recorded since its last step."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from monofast import _compat


class AccumulatorLayout(NamedTuple):
    """Where each quantity starts in the accumulator's one vector.

    Sums come first. Each pass enters them weighted by its upstream gradient, so that loss scales
    cancel. Maxima follow, which are -inf while there has been no pass.
    """

    upstream: int
    hinge: int  # this and the next two have one value per multiplier
    active: int
    violating: int
    offset: int  # the first and second moment of each output about its centre
    square: int
    minus_low: int  # the first of the maxima; this and the next have one value per input
    high: int
    box_decay: int
    loss_scale: int  # the size of the task's gradient, which no kernel writes
    size: int

    @property
    def sums(self) -> int:
        return self.minus_low


@functools.lru_cache(maxsize=256)
def layout_of(n_multipliers: int, outputs: int, inputs: int) -> AccumulatorLayout:
    lengths = (1, *[n_multipliers] * 3, outputs, outputs, inputs, inputs, 1, 1)
    return AccumulatorLayout(*itertools.accumulate(lengths, initial=0))


def note_pass(values: Tensor) -> None:
    """Bumps the version, from which the host learns of a pass without waiting for the device."""
    torch.autograd.graph.increment_version(values)


class DualAccumulator:
    """Gathers the backward passes of one optimizer step, as `.grad` gathers their gradients."""

    def __init__(self, mu: Tensor, outputs: int, inputs: int) -> None:
        self.layout = layout = layout_of(mu.numel(), outputs, inputs)
        self._empty = mu.new_zeros(layout.size)
        self._empty[layout.sums :] = -torch.inf
        self.values = self._empty.clone()
        self.mark_empty()

    def mark_empty(self) -> None:
        """Notes that `values` has just been emptied."""
        self._empty_version = _compat.version(self.values)
        self._stashed: Tensor | None = None
        self.called_on_empty_batch = False

    def passes(self) -> int:
        return _compat.version(self.values) - self._empty_version

    def discard(self) -> None:
        # Lightning clears gradients between the forward and the backward pass, so this flag stays.
        called = self.called_on_empty_batch
        if self.passes():
            self.values.copy_(self._empty)
        self.mark_empty()
        self.called_on_empty_batch = called

    def stash(self) -> None:
        """Puts the passes aside. The next step uses them, unless another pass comes first."""
        if self.passes():
            kept = self.values.clone()
            self.discard()
            self._stashed = kept

    def finalize(self) -> bool:
        """Makes `values` final for a step, and returns whether the constraint was used."""
        if self.passes():
            return True
        if self._stashed is None:
            return self.called_on_empty_batch
        self.values.copy_(self._stashed)
        return True

    def note_loss_scale(self, scale: Tensor) -> None:
        """Adds the size of the task's gradient to the final values, without counting as a pass."""
        self.values.data[self.layout.loss_scale].copy_(scale)

    def replace_by_total(self, ranks: Tensor) -> None:
        """Takes the total of all ranks' values, `[ranks, size]`. A NaN on any rank stays one."""
        sums, maxima = ranks[:, : self.layout.sums], ranks[:, self.layout.sums :]
        self.values.copy_(torch.cat([sums.sum(0), maxima.amax(0)]))
