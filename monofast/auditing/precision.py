"""Finds the precision that a model computes in, which may be lower than that of its outputs."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monofast.auditing.input_space import Space
from monofast.auditing.model_adapter import ModelAdapter
from monofast.auditing.targets import Target

SINGLE = torch.finfo(torch.float32).eps
LINES, CELLS = 64, 256
FEW_PLACES = 4
"""Drops at up to this many places are the model's own thresholds; rounding drops everywhere."""
_REDUCED_EPS = {"tf32": 2.0**-10, "bf16": 2.0**-7}
_PRODUCTS = {
    "linear",
    "matmul",
    "__matmul__",
    "mm",
    "bmm",
    "addmm",
    "einsum",
    "conv1d",
    "gru",
    "lstm",
}


def known_eps(adapter: ModelAdapter, outputs: Tensor, features: list[int]) -> float:
    """Returns the machine epsilon of the narrowest dtype among `features` and the outputs."""
    dtypes = [adapter.output_dtype, *(adapter.feed.dtypes[feature] for feature in features)]
    if _were_rounded_to(torch.float32, outputs):
        dtypes.append(torch.float32)
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def suspected_eps(adapter: ModelAdapter, points: Tensor, outputs: Tensor) -> float:
    """Returns the epsilon of a reduced precision that the model seems to use inside, or 0."""
    products = _Products()
    with contextlib.suppress(Exception), products:  # a compiled model may reject the mode
        adapter(points[:8])
    halves = (torch.bfloat16, torch.float16)
    used = [t for t in halves if t in products.dtypes or _were_rounded_to(t, outputs)]
    return max([0, *map(product_eps, set(products.dtypes)), *(torch.finfo(t).eps for t in used)])


def product_eps(dtype: torch.dtype) -> float:
    """Returns the epsilon of TF32 or bfloat16 if torch may use them in float32 products, or 0."""
    if dtype is not torch.float32:
        return 0.0
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    return max(_REDUCED_EPS.get(library.matmul.fp32_precision, 0.0) for library in libraries)


class _Products(TorchFunctionMode):
    """Records the dtypes of the matrix products that run inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: list[torch.dtype] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if getattr(func, "__name__", "") in _PRODUCTS and isinstance(first, Tensor):
            self.dtypes.append(first.dtype)
        return result


def _were_rounded_to(dtype: torch.dtype, outputs: Tensor) -> bool:
    """Whether `outputs` were computed in `dtype` and then upcast, judging by their values.

    Such outputs are all representable in `dtype`, but so are a scorecard's exact points. Outputs
    count as exact if they are whole numbers, or if they are multiples of 1/16 that are either few
    or further apart than neighbouring values of `dtype`.
    """
    values = outputs[outputs.isfinite()].unique()
    if not values.equal(values.to(dtype).double()) or not values.frac().any():
        return False
    if values.mul(16).frac().any():
        return True
    spacing = torch.finfo(dtype).eps * values.abs().min()
    return len(values) >= 32 and bool(values.diff().min() <= spacing)


def drops_like_rounding(
    adapter: ModelAdapter, space: Space, targets: list[Target], points: Tensor, eps: float
) -> bool:
    """Whether the outputs' drops along the features are scattered, as those of rounding are.

    Only then does a suspected precision excuse drops, since exact outputs can fit a narrow dtype
    by chance. `eps` is the epsilon of the precision that is known for certain.
    """
    points = points[:: max(1, len(points) // LINES)]

    def falls(values: Tensor, target: Target) -> Tensor:
        return -target.constraint.sign * values.diff() > 4 * eps * values[:, 1:].abs()

    for target in targets:
        column, output = int(target.columns[-1]), int(target.outputs[-1])
        low, high = space.low[column].item(), space.high[column].item()
        grid = torch.linspace(low, high, CELLS + 1, dtype=torch.float64, device="cpu")
        grid = space.round_column(grid, column).unique()
        values = adapter.along(points, column, grid.expand(len(points), -1))[:, :, output]
        drops = falls(values, target)
        places = int(drops.any(0).sum())
        if len(grid) > CELLS:  # over cells this long, the slope can hide a small drop
            fine = torch.linspace(low, high, len(points) * CELLS, dtype=torch.float64, device="cpu")
            fine = space.round_column(fine, column).view(len(points), CELLS)
            close = adapter.along(points, column, fine)[:, :, output]
            places = max(places, int(falls(close, target).sum()))
        for cell in (drops.double().mean(0) > 0.9).nonzero().flatten().tolist():
            # A drop at the same place on nearly every line, at many output values, is real.
            places -= len(values[:, cell].unique()) > 2 * FEW_PLACES
        if places > (FEW_PLACES if len(grid) > 4 * FEW_PLACES else 0):
            return True
    return False


def agree(first: Tensor, second: Tensor, eps: float) -> bool:
    """Whether two evaluations of the same points agree in at least half their digits."""
    size = first.abs().nan_to_num().amax(0)
    return not ((first - second).abs() > eps**0.5 * size).any()
