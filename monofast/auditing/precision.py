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
"""A model's own rules lower the output at a few thresholds, and rounding does so all over."""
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
    """The spacing of the narrowest type that `features` go in as, or the outputs come out as."""
    dtypes = [adapter.output_dtype, *(adapter.feed.dtypes[feature] for feature in features)]
    if _were_rounded_to(torch.float32, outputs):
        dtypes.append(torch.float32)
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def suspected_eps(adapter: ModelAdapter, points: Tensor, outputs: Tensor) -> float:
    """The spacing of a reduced precision that the model seems to use inside, or 0."""
    products = _Products()
    with contextlib.suppress(Exception), products:  # a compiled model may refuse to be watched
        adapter(points[:8])
    halves = (torch.bfloat16, torch.float16)
    used = [t for t in halves if t in products.dtypes or _were_rounded_to(t, outputs)]
    return max([0, *map(product_eps, set(products.dtypes)), *(torch.finfo(t).eps for t in used)])


def product_eps(dtype: torch.dtype) -> float:
    """The spacing to which torch has been allowed to round the factors of a matrix product."""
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
    """Outputs that were widened on the way out still fit the narrow type.

    So do a scorecard's, which are exact: they are whole, or else round and either few or spaced
    more widely than the type would space them.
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

    A suspected precision excuses drops only then, since exact outputs can fit any type by chance.
    `eps` is the precision that is known.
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
        if len(grid) > CELLS:  # the slope makes up for small drops over so long a cell
            fine = torch.linspace(low, high, len(points) * CELLS, dtype=torch.float64, device="cpu")
            fine = space.round_column(fine, column).view(len(points), CELLS)
            close = adapter.along(points, column, fine)[:, :, output]
            places = max(places, int(falls(close, target).sum()))
        for cell in (drops.double().mean(0) > 0.9).nonzero().flatten().tolist():
            # A drop that comes whatever the output's last digits are is a rule's.
            places -= len(values[:, cell].unique()) > 2 * FEW_PLACES
        if places > (FEW_PLACES if len(grid) > 4 * FEW_PLACES else 0):
            return True
    return False


def agree(first: Tensor, second: Tensor, eps: float) -> bool:
    """Whether two evaluations of the same points share at least half their digits."""
    size = first.abs().nan_to_num().amax(0)
    return not ((first - second).abs() > eps**0.5 * size).any()
