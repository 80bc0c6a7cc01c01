"""Keeps the constraints of data-parallel ranks identical, by one collective a step."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.optim import Optimizer

from monofast.distributed import ddp, fsdp

Groups = tuple[Any, ...]
"""The process groups that span the replicas. A partial mesh needs one for each dimension."""


class Replicated(Protocol):
    """The attributes that synchronisation reads from a `MonotoneConstraint`."""

    model: Any
    process_group: Any
    requirements: Any
    accumulator: Any


class Replicas:
    """The ranks that train the same models as this one, found from the parameters."""

    def __init__(self, optimizer: Optimizer, constraints: Sequence[Replicated]) -> None:
        self.world = dist.group.WORLD
        self._steps = 0
        self._by_groups: dict[Groups, list[Replicated]] = {}
        self._copies: dict[Groups, list[Tensor]] = {}  # DDP should keep these parameters equal.
        optimized = [p for group in optimizer.param_groups for p in group["params"]]
        for constraint in constraints:
            if constraint.process_group is False or not constraint.requirements:
                continue
            model = constraint.model
            parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
            groups: Groups = (constraint.process_group,)
            if constraint.process_group is None:
                # A callable has no parameters, and an FSDP module may be holding gathered ones.
                groups = _groups_of_shards(parameters or optimized)
                if not groups and fsdp.is_sharded(model):
                    groups = _groups_of_shards(optimized)
                wrapper = None if groups else ddp.wrapper_of(parameters or optimized)
                if wrapper is not None:
                    groups = (wrapper.process_group,)
                    self._copies.setdefault(groups, []).extend(parameters)
            if groups:
                self._by_groups.setdefault(groups, []).append(constraint)
        ddp.OLDER_WRAPPERS.stop()

    def synchronize(self, found_inf: Tensor | None) -> None:
        """Gives each constraint the total of all ranks' finalized accumulators."""
        self._steps += 1
        # Comparing the parameters stalls a GPU, so it is done only at powers of two.
        checks = self._steps & (self._steps - 1) == 0
        for groups, constraints in self._by_groups.items():
            accumulators = [constraint.accumulator for constraint in constraints]
            parts = [accumulator.values for accumulator in accumulators]
            if found_inf is not None:  # If one rank skips the step, all ranks must.
                parts = [
                    part.masked_fill(found_inf.to(part.device) != 0, torch.nan) for part in parts
                ]
            copies = self._copies.get(groups) if checks else None
            parts.append(_checksum(copies) if copies else parts[0].new_zeros(1))
            message = torch.cat([part.to(parts[0].device) for part in parts])[None]
            for group in groups:
                message = _all_gather(message, group)
            *totals, checksums = message.split([len(part) for part in parts], 1)
            for accumulator, total in zip(accumulators, totals, strict=True):
                accumulator.replace_by_total(total)
            if copies and not torch.allclose(checksums, checksums[0], 1e-6, 0, equal_nan=True):
                raise RuntimeError(
                    "The constrained model's parameters differ between DDP's ranks, because DDP "
                    "averages only one backward pass per forward pass. Add constraint(x) to the "
                    "loss and call backward() once, or give the constraint the DDP wrapper itself. "
                    "If the ranks are meant to differ, pass process_group=False."
                )


def _groups_of_shards(parameters: Sequence[Any]) -> Groups:
    mesh = next((p.device_mesh for p in parameters if fsdp.is_shard(p)), None)
    if mesh is None:
        return ()
    whole_world = mesh.size() == dist.get_world_size()
    return (dist.group.WORLD,) if whole_world else tuple(mesh.get_all_groups())


def _checksum(parameters: Sequence[Tensor]) -> Tensor:
    norms = [p.detach().abs().sum(dtype=torch.float32) for p in parameters]
    return torch.stack(norms).sum()[None]


def _all_gather(rows: Tensor, group: Any) -> Tensor:
    """Returns every rank's `rows`, in order. An all-reduce cannot give both sums and maxima."""
    if rows.is_cpu and dist.get_backend(group) == "nccl":  # The constraint has seen no batch yet.
        rows = rows.cuda()
    gathered = rows.new_empty(dist.get_world_size(group), *rows.shape)
    dist.all_gather(list(gathered.unbind()), rows, group)
    return gathered.flatten(0, 1)
