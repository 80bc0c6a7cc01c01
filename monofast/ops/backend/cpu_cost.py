"""Estimates whether a CPU kernel or the reference is faster.

An estimate is a count of the work in a call, times a price for each kind of work. The prices were
fitted to both sides' times on the shapes that `python -m bench.sweep` draws, on an AMD EPYC with
AVX-512. Only the ratio of the two estimates matters.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from monofast._native import native


class Costs(NamedTuple):
    """An amount of each kind of work, or the nanoseconds that one unit of it takes in float32."""

    call: float
    layer: float
    weight: float  # read once per call; a kernel packs it, and sums its gradient per thread
    product: float  # this and the rest are per row
    hidden: float
    input: float
    result: float


class Factors(NamedTuple):
    """How a dtype changes the prices."""

    layer: float
    weight: float
    product: float
    value: float  # hidden, input and result


# By op, and by whether a backward pass follows.
_KERNEL = {
    ("mlp", False): Costs(6_500, 940, 0.25, 0.008, 0.06, 0.11, 0.14),
    ("mlp", True): Costs(30_000, 7_900, 1, 0.029, 0.24, 0.27, 0.34),
    ("jacobian", False): Costs(13_000, 1_300, 0.25, 0.0087, 0.045, 0.096, 0.29),
    ("jacobian", True): Costs(40_000, 7_800, 0.62, 0.0074, 0.075, 0.13, 0.53),
    ("switch", False): Costs(2_100, 2_900, 0.12, 0.013, 0, 0.15, 0.18),
    ("switch", True): Costs(26_000, 7_200, 0.99, 0.025, 0, 0.7, 0.73),
}
_REFERENCE = {
    ("mlp", False): Costs(2_200, 4_200, 0.087, 0.015, 0.44, 0.071, 0.079),
    ("mlp", True): Costs(1_300, 22_000, 0.39, 0.039, 1.4, 0.16, 0.29),
    ("jacobian", False): Costs(7_300, 12_000, 0.1, 0.016, 0.73, 0.16, 0.15),
    ("jacobian", True): Costs(23_000, 52_000, 0.26, 0.017, 0.77, 0.092, 0.43),
    ("switch", False): Costs(6_000, 10_000, 0.52, 0.032, 0, 0.088, 1.2),
    ("switch", True): Costs(10_000, 56_000, 1.2, 0.13, 0, 0.64, 2.8),
}
_REAL_FACTORS = {torch.float32: Factors(1, 1, 1, 1), torch.float64: Factors(1, 2, 2, 2)}
_KERNEL_FACTORS = {
    **_REAL_FACTORS,
    torch.bfloat16: Factors(1.4, 0.72, 1.2, 1.1),
    torch.float16: Factors(1.1, 2.1, 1.3, 7.4),
}
# The kernels compute half precision in float32. Torch is fast in it only with the hardware for it.
_IN_HARDWARE, _EMULATED = Factors(1.6, 1.2, 0.26, 1.1), Factors(1.2, 0.26, 5, 6.4)
_REFERENCE_FACTORS = {
    **_REAL_FACTORS,
    torch.bfloat16: _IN_HARDWARE if native and native.multiplies_bfloat16() else _EMULATED,
    torch.float16: _EMULATED,
}
_WIDENED = Factors(1.6, 3, 1, 1.2)  # the reference copies half precision to float32 for partials

_LEAST_SPEEDUP = 1.1  # in doubt the reference runs, which is never far behind plain PyTorch
_BLOCK = 64  # rows; a kernel gives no thread fewer
_SETUP_ROWS = 16  # a kernel's buffers cost as much as this many more rows
_SETUP_RESULTS = 4  # and starting on a row as much as this many more results
_FURTHER_THREAD = 0.5  # what one adds to the speed of torch's many short ops
_LEAST_THREAD_WORK = 10_000  # nanoseconds of a layer, below which yet another thread adds nothing
_MOST_GRADIENT_COPIES = 2**28  # elements; in a backward pass each thread has its own gradients
# In larger layers the vendor's product can be as fast as ours, whatever these prices say. Only the
# skipping of closed units then repays recomputing the forward pass in the backward pass.
_MOST_DENSE_WEIGHTS = 2**18
# Where the estimates are compared, each 1.19 times the one before. The last stands for any more.
_ROW_COUNTS = sorted({round(2 ** (step / 4)) for step in range(81)})


def count_work(widths: Sequence[int], n_features: int, backward: bool) -> Costs:
    """The work in a forward pass, and in the sweeps for the partials in `n_features` columns."""
    weights = products = count_weights(widths)
    hidden, results = sum(widths[1:-1]), widths[-1]
    if n_features:
        path = [n_features, *widths[1:]]
        path = path[::-1] if path[-1] <= path[0] else path  # from the end that needs fewer sweeps
        sweeps = path[0] * (3 if backward else 1)
        weights += count_weights(path)
        products += sweeps * count_weights(path[1:])
        hidden += sweeps * hidden
        results *= n_features
    return Costs(1, len(widths) - 1, weights, products, hidden, widths[0], results + _SETUP_RESULTS)


def count_weights(widths: Sequence[int]) -> int:
    return sum([n_in * n_out for n_in, n_out in itertools.pairwise(widths)])


def _times(work: Costs, prices: Costs, factors: Factors) -> tuple[float, float, float, float]:
    """Nanoseconds of overhead and on the weights, and per row on products and on values."""
    call, layers, weights, products, *values = [a * b for a, b in zip(work, prices, strict=True)]
    return (
        call + layers * factors.layer,
        weights * factors.weight,
        products * factors.product,
        sum(values) * factors.value,
    )


@functools.lru_cache(maxsize=1024)
def crossovers(
    op: str,
    widths: tuple[int, ...],
    n_features: int,
    dtype: torch.dtype,
    skips: bool,
    backward: bool,
    threads: int,
) -> tuple[int, ...]:
    """The numbers of rows from which the kernel, then the reference, and so on, is the faster.

    `skips` says that all hidden layers have ReLUs, whose closed units a kernel skips. The result
    does not depend on a call's rows, so compiled code can keep those symbolic.
    """
    size = count_weights(widths)
    if backward and op != "switch" and threads * size > _MOST_GRADIENT_COPIES:
        return ()
    if op == "mlp" and not skips and size > _MOST_DENSE_WEIGHTS:
        return ()
    work = count_work(widths, n_features, backward)
    ours = _times(work, _KERNEL[op, backward], _KERNEL_FACTORS[dtype])
    factors = _WIDENED if op == "jacobian" and dtype.itemsize == 2 else _REFERENCE_FACTORS[dtype]
    theirs = _times(work, _REFERENCE[op, backward], factors)

    def is_faster(rows: int) -> bool:
        overhead, weights, products, values = ours
        team = min(threads, math.ceil(rows / _BLOCK))
        kernel = overhead + weights + (rows * products + (rows + _SETUP_ROWS) * values) / team
        overhead, weights, products, values = theirs
        serial = weights + rows * (products + values)
        team = min(threads, max(2, int(serial / (work.layer * _LEAST_THREAD_WORK))))
        return kernel * _LEAST_SPEEDUP < overhead + serial / (1 + _FURTHER_THREAD * (team - 1))

    changes: list[int] = []
    for rows in _ROW_COUNTS:
        if is_faster(rows) != len(changes) % 2:
            changes.append(rows)
    return tuple(changes)
