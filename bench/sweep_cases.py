"""Seeded random shapes for every entry point, each with a plain PyTorch equivalent."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import monofast as mf
from bench.harness import Backward, Contender
from bench.switch_baselines import PUBLISHED

MOST_WEIGHTS, MOST_MULTIPLY_ADDS, MOST_VALUES = 2**22, 2**27, 2**22
MARGIN, SOURCES = 1e-4, 3
ACTIVATIONS = {"relu": F.relu, "celu": F.celu, "tanh": torch.tanh}

Forward = Callable[[], Tensor]
Pair = tuple[Forward, Forward, Sequence[Tensor]]
"""monofast's forward pass, PyTorch's, and the tensors that get gradients."""


@dataclass(frozen=True)
class Shape:
    entry: str
    rows: int
    widths: tuple[int, ...]
    dtype: torch.dtype
    threads: int
    backward: bool
    negative_slope: float
    activation: str
    switch: str
    n_outputs: int  # the number of constrained outputs
    n_features: int  # the number of constrained features
    form: str  # how `monotone` is passed: as lists, an array or a tensor

    def __str__(self) -> str:
        runs = [(width, len([*run])) for width, run in itertools.groupby(self.widths)]
        widths = "-".join(f"{width}x{n}" if n > 1 else f"{width}" for width, n in runs)
        if "switch" in self.entry.lower():
            detail = f"{self.activation} on the {self.switch}"
        else:
            detail = "leaky" if self.negative_slope else "relu"
        if self.entry in _PENALTIES:
            detail += f", {self.n_outputs}x{self.n_features} partials, {self.form}"
        return (
            f"{self.entry}, {self.rows} rows, {widths}, {str(self.dtype)[6:]}, {detail}, "
            f"{self.threads} threads, {'backward' if self.backward else 'no_grad'}"
        )


def draw(entry: str, rng: random.Random, most_threads: int) -> Shape:
    """Draws a shape. Sizes are log-uniform, so lopsided shapes are as likely as ordinary ones."""

    def size(most: int) -> int:
        return int(math.exp(rng.uniform(0, math.log(most + 1))))

    while True:
        depth = 0 if entry in _LAYERS else rng.choice([0, 1, 1, 2, 2, 3, 4, 5 + size(60)])
        hidden = [size(2048)] * depth if rng.random() < 0.6 else [size(2048) for _ in range(depth)]
        outputs = size(5000) if rng.random() < (0.8 if entry in _LAYERS else 0.4) else 1
        if entry.endswith("input_partials"):  # this op costs one sweep for every output
            outputs = min(outputs, size(16))
        widths, rows = (size(4096), *hidden, outputs), size(16384)
        n_outputs = outputs if entry.endswith("input_partials") else size(min(outputs, 8))
        passes = n_outputs if entry in _PENALTIES else 1
        passes *= SOURCES if entry == "MonotoneConstraint" else 1
        weights = sum(a * b for a, b in itertools.pairwise(widths))
        if (
            passes * weights <= MOST_WEIGHTS
            and passes * rows * weights <= MOST_MULTIPLY_ADDS
            and passes * rows * sum(widths) <= MOST_VALUES
        ):
            break
    return Shape(
        entry,
        rows,
        widths,
        rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16]),
        rng.choice([1, most_threads]),
        rng.random() < 0.5 or entry == "MonotoneConstraint",
        rng.choice([0.0, 0.0, 0.1]),
        rng.choice(["relu", *ACTIVATIONS]),
        rng.choice(["input", "output"]),
        n_outputs,
        widths[0] if rng.random() < 0.3 else size(widths[0]),
        rng.choice(["lists", "array", "tensor"]),
    )


def contenders(shape: Shape) -> tuple[Contender, Contender]:
    """Builds monofast's call and PyTorch's. Both return the result and then any gradients."""
    ours, plain, leaves = ENTRIES[shape.entry](shape)
    if not shape.backward:
        return lambda: [ours()], lambda: [plain()]
    upstream = torch.rand_like(ours())
    return Backward(ours, leaves, upstream), Backward(plain, leaves, upstream)


def _rows(shape: Shape) -> Tensor:
    return torch.randn(shape.rows, shape.widths[0], dtype=shape.dtype)


def _network(shape: Shape) -> nn.Sequential:
    layers: list[nn.Module] = []
    for n_in, n_out in itertools.pairwise(shape.widths):
        layers.append(nn.Linear(n_in, n_out))
        nn.init.kaiming_normal_(layers[-1].weight)  # so that a deep network has no subnormals
        layers.append(nn.LeakyReLU(shape.negative_slope) if shape.negative_slope else nn.ReLU())
    return nn.Sequential(*layers[:-1]).to(shape.dtype)


def _raw(model: nn.Sequential) -> tuple[list[Any], list[Any]]:
    return [layer.weight for layer in model[::2]], [layer.bias for layer in model[::2]]


def _double_backward(shape: Shape, model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Builds a function from rows to `[rows, constrained outputs, constrained features]`."""

    def partials(x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            y = model(x)
            totals = [y.sum()] if y.shape[1] == 1 else y[:, : shape.n_outputs].sum(0).unbind()
        grads = [torch.autograd.grad(total, x, None, True, shape.backward)[0] for total in totals]
        if shape.n_features < x.shape[1]:
            grads = [grad[:, : shape.n_features] for grad in grads]
        return torch.stack(grads, 1) if len(grads) > 1 else grads[0].unsqueeze(1)

    return partials


def _monotone(shape: Shape) -> Any:
    signs = torch.zeros(shape.widths[-1], shape.widths[0], dtype=torch.int8)
    signs[: shape.n_outputs, : shape.n_features] = 1
    signs = signs[0] if len(signs) == 1 else signs
    return {"lists": signs.tolist, "array": signs.numpy, "tensor": signs.clone}[shape.form]()


def _partials(shape: Shape, raw: bool = False) -> Pair:
    model, x = _network(shape), _rows(shape)
    features = None if shape.n_features == shape.widths[0] else [*range(shape.n_features)]
    if raw:
        ours = functools.partial(
            mf.ops.input_partials, x, *_raw(model), features, slopes=shape.negative_slope
        )
    else:
        ours = functools.partial(mf.input_partials, model, x, features)
    return ours, functools.partial(_double_backward(shape, model), x), [*model.parameters()]


def _hinge(shape: Shape, raw: bool = False) -> Pair:
    model, x, monotone = _network(shape), _rows(shape), _monotone(shape)
    partials = _double_backward(shape, model)
    if raw:
        ours = functools.partial(
            mf.ops.monotone_hinge, x, *_raw(model), monotone, MARGIN, slopes=shape.negative_slope
        )
    else:
        ours = functools.partial(mf.monotone_hinge, model, x, monotone, MARGIN)
    return ours, lambda: F.relu(MARGIN - partials(x)).mean(0).flatten(), [*model.parameters()]


def _constraint(shape: Shape) -> Pair:
    """The PyTorch version draws its own probes, so only the times are comparable."""
    model, x = _network(shape), _rows(shape)
    constraint = mf.MonotoneConstraint(model, _monotone(shape), n_probes=shape.rows)
    constraint(x).backward()
    constraint.step()  # one step makes the multipliers positive
    model.zero_grad()
    partials, mu = _double_backward(shape, model), constraint.mu.clone()
    low, high = x.aminmax(dim=0)
    is_moved = torch.arange(x.shape[1]) < shape.n_features

    def plain() -> Tensor:
        box = torch.lerp(low, high, torch.rand_like(x))
        slopes = partials(torch.cat([x, torch.where(is_moved, box, x), box]))
        return (mu * F.relu(MARGIN - slopes).reshape(SOURCES, len(x), -1).mean(1)).sum()

    return functools.partial(constraint, x), plain, [*model.parameters()]


def _mlp(shape: Shape, raw: bool = False) -> Pair:
    model, x = _network(shape), _rows(shape)
    if raw:
        ours = functools.partial(mf.ops.fused_mlp, x, *_raw(model), slopes=shape.negative_slope)
    else:
        ours = functools.partial(mf.FusedMLP(*model), x)
    return ours, functools.partial(model, x), [*model.parameters()]


def _switch(shape: Shape, raw: bool = False) -> Pair:
    x, how = _rows(shape).requires_grad_(), (shape.activation, shape.switch)
    layer = mf.SwitchLinear(*shape.widths, True, *how, dtype=shape.dtype)
    nn.init.kaiming_normal_(layer.weight)
    tensors = x, layer.weight, layer.bias
    ours = functools.partial(*((mf.switch_linear, *tensors, *how) if raw else (layer, x)))
    plain = functools.partial(PUBLISHED[shape.switch], *tensors, ACTIVATIONS[shape.activation])
    return ours, plain, tensors


def _switch_mlp(shape: Shape) -> Pair:
    inputs, *hidden, outputs = shape.widths
    signs = [1] * shape.n_features + [0] * (inputs - shape.n_features)
    model = mf.SwitchMLP(
        signs, hidden, outputs, activation=shape.activation, switch=shape.switch, dtype=shape.dtype
    )
    x, (first, *switches) = _rows(shape), model.towers[0]
    is_signed = torch.tensor(signs) != 0
    free_scale = 0.4 / max(inputs - shape.n_features, 1) ** 0.5
    scale = 1000 * torch.where(is_signed, 1, free_scale).to(shape.dtype)

    def plain() -> Tensor:
        factor = scale * torch.sigmoid(5 * first.gain - math.log(999))
        y = F.linear(
            x, torch.where(is_signed, first.weight.abs(), first.weight) * factor, first.bias
        )
        for layer in switches:
            if layer.activation.is_identity():
                y = F.linear(y, layer.weight.abs(), layer.bias)
            else:
                activation = ACTIVATIONS[shape.activation]
                y = PUBLISHED[shape.switch](y, layer.weight, layer.bias, activation)
        return y

    return functools.partial(model, x), plain, [*model.parameters()]


_PENALTIES: dict[str, Callable[[Shape], Pair]] = {
    "input_partials": _partials,
    "ops.input_partials": functools.partial(_partials, raw=True),
    "monotone_hinge": _hinge,
    "ops.monotone_hinge": functools.partial(_hinge, raw=True),
    "MonotoneConstraint": _constraint,
}
_LAYERS = {"SwitchLinear": _switch, "switch_linear": functools.partial(_switch, raw=True)}
ENTRIES: dict[str, Callable[[Shape], Pair]] = {
    **_PENALTIES,
    "FusedMLP": _mlp,
    "ops.fused_mlp": functools.partial(_mlp, raw=True),
    **_LAYERS,
    "SwitchMLP": _switch_mlp,
}
