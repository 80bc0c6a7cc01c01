"""Checks that contenders agree, times them in turns, and measures their memory."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

OURS = "monofast"
TURN_SECONDS, CASE_SECONDS, LEAST_ROUNDS = 0.01, 1.0, 5
# Rounding flips a few ReLU masks, which changes a gradient by about the square root of epsilon.
# These tolerances only catch a baseline that computes something else; the tests check accuracy.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.15}

Contender = Callable[[], Any]


@dataclass
class Workload:
    ours: Contender
    baselines: dict[str, Contender]
    """Other ways to compute the same result. The fastest of them is the one to beat."""
    references: dict[str, Contender] = field(default_factory=dict)
    """Calls that compute something else, and are timed only for comparison."""
    flops: float | None = None
    """The least arithmetic that the result needs, where that is known."""


@dataclass
class Backward:
    """A forward and a backward pass, which return the output and the gradients of `leaves`."""

    forward: Callable[[], Tensor]
    leaves: Sequence[Tensor]
    upstream: Tensor | None = None

    def __call__(self) -> list[Tensor | None]:
        output = self.forward()
        output.backward(self.upstream)
        results = [output.detach()]
        for leaf in self.leaves:
            results.append(leaf.grad)
            leaf.grad = None
        return results

    def kept_bytes(self) -> int:
        """Returns the size of the tensors that the forward pass saves for the backward pass."""
        storages = {}

        def note(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.forward()
        return sum(storage.nbytes() for storage in storages.values())


@contextlib.contextmanager
def thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_agreement(ours: Contender, baselines: dict[str, Contender], tolerance: float) -> None:
    """Raises unless each baseline returns the tensors that `ours` does. None stands for zeros."""
    if not baselines or (expected := ours()) is None:
        return
    for name, baseline in baselines.items():
        for index, pair in enumerate(zip(expected, baseline(), strict=True)):
            a, b = (torch.zeros(()) if t is None else t.double() for t in pair)
            error, size = (a - b).norm().item(), a.norm().item()
            if not error <= tolerance * size:
                raise AssertionError(
                    f"{name} differs from monofast in result {index} by {error:.3g} in {size:.3g}"
                )


def captured(contender: Contender) -> Contender:
    """Captures `contender` in a CUDA graph, so that its time includes no Python overhead."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # compilation, autotuning and lazy state cannot be captured
            contender()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        results = contender()

    def replay() -> Any:
        graph.replay()
        return results

    replay.inputs = contender  # keeps the inputs alive, since the graph has only their addresses
    return replay


def peak_bytes(contender: Contender, device: str) -> int | None:
    """Returns the peak memory that one call adds, or None if the system cannot report it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        contender()
        return torch.cuda.max_memory_allocated() - before
    # Count resident pages, since the kernels' scratch memory bypasses torch's allocator.
    reset = Path("/proc/self/clear_refs")
    if platform.libc_ver()[0] != "glibc" or not os.access(reset, os.W_OK):
        return None
    ctypes.CDLL(None).malloc_trim(0)
    reset.write_text("5")
    before = _high_water_mark()
    contender()
    return max(_high_water_mark() - before, 0)


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def gemms(size: int, like: dict[str, Any]) -> dict[str, Contender]:
    """Returns a square GEMM from each available library. On AMD, oneDNN can beat MKL by 2×."""
    a, b, out = torch.randn(3, size, size, **like)
    products = {"mm": functools.partial(torch.mm, a, b, out=out)}
    if a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products["onednn"] = functools.partial(F.linear, a.to_mkldnn(), b.to_mkldnn())
    return products


class Turn:
    """One contender's turn in a round: enough calls in a row to take about `seconds`."""

    def __init__(self, contender: Contender, device: str, seconds: float) -> None:
        self.contender, self.calls = contender, 1
        self.synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
        while (elapsed := self.time() * self.calls) < seconds / 2:
            self.calls = math.ceil(self.calls * min(seconds / elapsed, 10))
        self.seconds = elapsed

    def prepare(self) -> None:
        if self.calls > 1:  # the previous turn has left the caches cold
            self.contender()
        self.synchronize()

    def run(self) -> None:
        for _ in range(self.calls):
            self.contender()
        self.synchronize()

    def time(self) -> float:
        self.prepare()
        start = time.perf_counter()
        self.run()
        return (time.perf_counter() - start) / self.calls


def interleave(
    benchmark: Any, contenders: dict[str, Contender], device: str, once: bool = False
) -> dict[str, list[float]]:
    """Returns each contender's seconds per call in each round.

    pytest-benchmark times monofast, and its setup hook times the others between those rounds.
    """
    # glibc calls mmap for each large block until it has freed a larger one, up to 32 MiB. Free one
    # now, as any long-running process has, or the baselines' temporaries would pay for page faults.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    turns = {name: Turn(c, device, 0 if once else TURN_SECONDS) for name, c in contenders.items()}
    fitting = round(CASE_SECONDS / sum(turn.seconds for turn in turns.values()))
    ours = turns.pop(OURS)
    seconds: dict[str, list[float]] = {name: [] for name in turns}

    def others() -> None:
        benchmark.stats.iterations = ours.calls  # `pedantic` rejects this if given a setup
        for name, turn in turns.items():
            seconds[name].append(turn.time())
        ours.prepare()

    benchmark.pedantic(ours.run, setup=others, rounds=1 if once else max(fitting, LEAST_ROUNDS))
    return {OURS: list(benchmark.stats.stats.data), **seconds}
