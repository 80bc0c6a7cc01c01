"""Draws a constraint's probe points, or checks those that the user gives."""

import torch
from torch import Tensor

from monofast.ops import backend
from monofast.ops.dual import probes_reference
from monofast.ops.dual.arguments import LagrangianArgs, ProbeSpace


def draw(
    args: LagrangianArgs, x: Tensor, n_probes: int, allow_missing: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Draws `n_probes` points from each source, around the rows `x`.

    Returns:
        The probes of each source in turn; the low and the high of each column of `x`; and each
        constraint's sign times the box's width. That is NaN if `x` has a value that is not finite,
        unless `allow_missing` is set.
    """
    return draw_probes(x, args.space, " ".join(args.sources), n_probes, allow_missing)


@backend.registered()
def draw_probes(
    x: Tensor, space: ProbeSpace, sources: str, n_probes: int, allow_missing: bool
) -> tuple[Tensor, Tensor, Tensor]:
    names = sources.split()
    if not backend.has_kernel("draw_probes", x):
        return probes_reference.draw_probes(x, space, names, n_probes, allow_missing)
    results = (
        x.new_empty(len(names) * n_probes, x.shape[1]),
        space.box.new_empty(space.box.shape),
        torch.empty_like(space.signs),
    )
    backend.launch("draw_probes", x, x, space, names, n_probes, allow_missing, *results)
    return results


def read_probes(
    probes: Tensor, sources: int, x: Tensor, step_shape: tuple[int, ...] = ()
) -> Tensor:
    """Returns the user's `probes`, source after source, in the dtype of the rows `x`."""
    point = (*step_shape, x.shape[1])
    if probes.ndim == len(point) + 1:
        probes = probes.expand(sources, *probes.shape)
    if (*probes.shape[:1], *probes.shape[2:]) != (sources, *point):
        sizes = ", ".join(map(str, point))
        raise ValueError(
            f"probes must be [points, {sizes}] or [{sources}, points, {sizes}], "
            f"got {[*probes.shape]}"
        )
    if probes.device != x.device:
        raise ValueError(f"x is on device {x.device}, but probes is on {probes.device}")
    return probes.detach().flatten(0, 1).to(x.dtype).contiguous()
