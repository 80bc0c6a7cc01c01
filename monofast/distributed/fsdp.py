"""Reads a model whose parameters FSDP2 has sharded, without going through FSDP's hooks.

The hooks free a layer's weights after one backward pass, and a penalty on partials needs two.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from monofast import _compat

in_process_group = dist.is_initialized if dist.is_available() else lambda: False


def is_shard(tensor: Tensor | None) -> bool:
    return hasattr(type(tensor), "full_tensor")  # Importing DTensor would take a second.


def is_sharded(model: Any) -> bool:
    return (
        in_process_group()
        and isinstance(model, nn.Module)
        and any(
            _compat.is_fsdp_unit(m) or any(map(is_shard, _compat.own_parameters(m).values()))
            for m in model.modules()
        )
    )


class Unsharded:
    """A view of `model` without FSDP, whose gathered parameters pass gradients to the shards.

    Every rank must build it. With `gather=False` it does not communicate, and its parameters have
    their shapes but no values.
    """

    def __init__(self, model: nn.Module, gather: bool = True) -> None:
        self._attributes: list[tuple[nn.Module, str, Any]] = []
        gathered: dict[int, Tensor] = {}
        shards = _shards_of_units(model)
        for module in model.modules():
            parameters: dict[str, Any] = dict(_compat.own_parameters(module))
            for name, parameter in parameters.items():
                shard = shards.get(id(parameter), parameter)
                if is_shard(shard):
                    if id(shard) not in gathered:
                        gathered[id(shard)] = _gather(shard) if gather else _placeholder(shard)
                    parameters[name] = gathered[id(shard)]
            self._attributes.append((module, _compat.PARAMETER_TABLE, parameters))
            if _compat.is_fsdp_unit(module):
                self._attributes.append((module, "__class__", type(module).__bases__[-1]))
                for name in _compat.FORWARD_HOOK_TABLES:
                    hooks = getattr(module, name).items()
                    own = {key: hook for key, hook in hooks if not _is_fsdp_hook(hook)}
                    self._attributes.append((module, name, own))
        self.weights = list(gathered.values())

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Makes the model itself hold the gathered parameters, for the duration of the context."""
        before = [(module, name, getattr(module, name)) for module, name, _ in self._attributes]
        try:
            for attribute in self._attributes:
                object.__setattr__(*attribute)
            yield
        finally:
            for attribute in before:
                object.__setattr__(*attribute)


def _is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _shards_of_units(model: nn.Module) -> dict[int, Tensor]:
    """Maps the id of each parameter that a module holds now to the shard that the optimizer holds.

    The two may differ between passes, and FSDP would not reliably reduce the former's gradient.
    """
    units = filter(_compat.is_fsdp_unit, model.modules())
    return {id(shown): shard for unit in units for shown, shard in _compat.fsdp_shards(unit)}


def _gather(shard: Any) -> Tensor:
    from torch.distributed.tensor import Partial

    mesh = shard.device_mesh
    # An unnamed mesh marks FSDP's temporary copy, whose gradient nothing reads.
    if mesh.ndim > 1 and mesh.mesh_dim_names is None:
        raise RuntimeError(
            "The model lies inside an FSDP unit with an integer reshard_after_forward. Call "
            "fully_shard on the model itself too."
        )
    # Each rank has its own batch, so its gradient is one term of a mean.
    gathered = shard.full_tensor(grad_placements=[Partial("avg")] * mesh.ndim)
    gathered = gathered.wait() if hasattr(gathered, "wait") else gathered
    if gathered.requires_grad and not gathered.is_cpu:
        # FSDP may still be writing this gradient, on a stream of its own.
        gathered.register_hook(
            lambda _: None if shard.grad is None else torch.accelerator.synchronize()
        )
    return gathered


def _placeholder(shard: Any) -> Tensor:
    return torch.empty((), dtype=shard.dtype, device=shard.device).expand(shard.shape)
