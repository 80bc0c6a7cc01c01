"""Times seeded random shapes through every entry point against plain PyTorch, on the CPU.

A ratio is monofast's time over PyTorch's. The exit status is 1 if any is above the limit.
"""

import argparse
import random
import statistics
import sys
from collections.abc import Iterator, Sequence

import torch

from bench.harness import Contender, Turn, thread_count
from bench.sweep_cases import ENTRIES, Shape, contenders, draw

TURN_SECONDS, ROUNDS, SECOND_LOOK_ROUNDS = 0.001, 3, 15


def shapes(seed: int, entries: Sequence[str], count: int, threads: int) -> Iterator[Shape]:
    """Draws `count` shapes per entry point, independently of which other ones are swept."""
    for entry in entries:
        rng = random.Random(f"{seed} {entry}")
        yield from (draw(entry, rng, threads) for _ in range(count))


def best_times(calls: Sequence[Contender], rounds: int) -> list[float]:
    """Returns each call's best time. The calls take turns, so that all meet the same noise."""
    turns = [Turn(call, "cpu", TURN_SECONDS) for call in calls]
    times = [[turn.time() for turn in turns] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def measure(shape: Shape, limit: float) -> tuple[float, float]:
    """Returns monofast's time and PyTorch's. A shape above the limit gets more rounds."""
    torch.manual_seed(0)
    with thread_count(shape.threads), torch.set_grad_enabled(shape.backward):
        calls = contenders(shape)
        ours, plain = best_times(calls, ROUNDS)
        if ours > limit * plain:
            ours, plain = best_times(calls, SECOND_LOOK_ROUNDS)
    return ours, plain


def report(times: dict[Shape, tuple[float, float]], limit: float, listed: int) -> str:
    ratios = {shape: ours / plain for shape, (ours, plain) in times.items()}
    groups: dict[str, list[float]] = {}
    for shape, ratio in ratios.items():
        groups.setdefault(shape.entry, []).append(ratio)
    lines = [f"| entry | shapes | median | worst | above {limit} |", "| --- " * 5 + "|"]
    for name, own in {**groups, "all": [*ratios.values()]}.items():
        median, above = statistics.median(own), sum(ratio > limit for ratio in own)
        lines.append(f"| {name} | {len(own)} | {median:.2f} | {max(own):.2f} | {above} |")
    lines += ["", "| ratio | PyTorch, µs | shape |", "| --- " * 3 + "|"]
    for shape in sorted(ratios, key=ratios.__getitem__, reverse=True)[:listed]:
        lines.append(f"| {ratios[shape]:.2f} | {times[shape][1] * 1e6:.0f} | {shape} |")
    return "\n".join(lines)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--shapes", type=int, default=50, help="per entry point (default: 50)")
    add("--entries", nargs="+", choices=[*ENTRIES], default=[*ENTRIES])
    add("--threads", type=int, default=2, help="for half of the shapes; the rest get one")
    add("--limit", type=float, default=1.15)
    add("--worst", type=int, default=20, help="how many shapes to list (default: 20)")
    options = parser.parse_args(arguments)
    torch.empty(31 * 2**20, dtype=torch.uint8)  # for the reason given in `harness.interleave`
    drawn = shapes(options.seed, options.entries, options.shapes, options.threads)
    times = {shape: measure(shape, options.limit) for shape in drawn}
    print(report(times, options.limit, options.worst))
    return int(any(ours > options.limit * plain for ours, plain in times.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
