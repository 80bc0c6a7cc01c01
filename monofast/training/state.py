"""A constraint's tensors: where they lie, and how they are saved and loaded."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from monofast.ops.engine import real_dtype
from monofast.ops.table import Table
from monofast.spec import Constraint
from monofast.training.ledger import Ledger

FORMAT_VERSION = 1
"""Of the buffers below, which docs/large-models.md describes and tests/integration has saved."""


class ConstraintState(nn.Module):
    """The buffers of a `MonotoneConstraint`, at least float32, and what is derived from them."""

    mu: Tensor
    t: Tensor
    box: Tensor
    pinned: Tensor
    output_scale: Tensor
    counter: Tensor

    def __init__(
        self,
        constraints: tuple[Constraint, ...],
        out_features: int,
        sources: list[int],
        t: float,
        box: Tensor,
        seed: int,
        like: Tensor,
    ) -> None:
        super().__init__()
        self.constraints, self._sources = constraints, sources
        self.in_features, self.out_features = box.shape[1], out_features
        shape = (len(sources), len(constraints))
        with torch.device("cpu"), torch.inference_mode(False):
            state = {
                "format_version": torch.tensor(FORMAT_VERSION),
                "constrained": torch.tensor(constraints, dtype=torch.int64).view(-1, 3),
                "source_kinds": torch.tensor(sources),
                "mu": torch.zeros(shape, dtype=torch.float64),
                "t": torch.full(shape, t, dtype=torch.float64),
                "box": box.clone(),
                "pinned": box[0].isfinite().to(torch.uint8),
                "output_scale": torch.zeros(2, out_features, dtype=torch.float64),
                "counter": torch.tensor([seed, 0]),
            }
        for name, tensor in state.items():
            self.register_buffer(name, tensor)
        self._place(like.device, real_dtype(like.dtype))

    def discard(self) -> None:
        """Forgets the backward passes since the last step, as `zero_grad` forgets gradients."""
        self.ledger.discard()

    def _place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves the state, and builds beside it what is derived and not saved."""
        if device.type == "meta":  # the state has values even before the model does
            device = torch.device("cpu")
        self._move_buffers(device, dtype)
        with torch.inference_mode(False):
            self._table = Table.of(self.constraints, self.out_features, dtype, device)
            constrained = {feature for _, feature, _ in self.constraints}
            free = [feature not in constrained for feature in range(self.in_features)]
            self._free = torch.tensor(free, dtype=torch.uint8, device=device)
            self._outputs = self.get_buffer("constrained")[:, 0].to(torch.int32).contiguous()
            self.ledger = Ledger(self.mu, self.out_features, self.in_features)
        self._placement = self.mu.device, dtype

    def _move_buffers(self, device: torch.device, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            for name, buffer in self.named_buffers():
                own = dtype if buffer.is_floating_point() else buffer.dtype
                self._buffers[name] = buffer.to(device, own)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ConstraintState":
        # `.to()` and its kin: half precision would lose the small steps of t and mu.
        like = fn(self.mu)
        if (like.device, real_dtype(like.dtype)) != (self.mu.device, self.mu.dtype):
            self._place(like.device, real_dtype(like.dtype))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._place(self.mu.device, self.mu.dtype)

    def check_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Raises if `state` was saved by a constraint that means something else."""
        version = state.get(prefix + "format_version")
        if version is not None and int(version) != FORMAT_VERSION:
            raise ValueError(
                f"the saved constraint has format version {int(version)}, and this monofast reads "
                f"version {FORMAT_VERSION}"
            )
        for name, own in self.named_buffers():
            saved = state.get(prefix + name, own)
            identifies = name in ("constrained", "source_kinds")
            if saved.shape != own.shape or (identifies and saved.tolist() != own.tolist()):
                found, expected = (t.tolist() if identifies else [*t.shape] for t in (saved, own))
                raise ValueError(
                    f"the saved state is for other constraints: its {name} is {found}, "
                    f"not {expected}"
                )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        self.check_state_dict(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._move_buffers(*self._placement)  # `assign=True` brings the saved device and dtype
        self.discard()
