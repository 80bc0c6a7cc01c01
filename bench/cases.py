"""What is measured, and the target that each measurement is held to."""

from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import NamedTuple


class Target(NamedTuple):
    """The rival `over` should need `at_least` times as much of `measure` as monofast does."""

    over: str
    at_least: float
    measure: str = "seconds"  # or the bytes at the "peak", or "kept" for the backward pass


@dataclass(frozen=True)
class Case:
    kind: str
    """A key of `workloads.WORKLOADS`, which gives `variant` its meaning."""
    variant: str
    widths: tuple[int, ...]
    rows: int
    targets: tuple[Target, ...] = ()
    mode: str = "eager"
    """How monofast is called: "eager", "ops" (on raw weights), "compiled", or "graph", which
    replays every contender from a CUDA graph."""
    dtype: str = "float32"
    one_thread: bool = False
    device: str = "cpu"
    compiled_baseline: bool = True
    headline: str = ""
    """The case's label in the README's chart, if it appears there."""

    @property
    def name(self) -> str:
        """Words that `-k` can select."""
        words = [self.device, self.kind, self.variant, "x".join(map(str, self.widths))]
        words += [f"{self.rows}rows", self.dtype, self.mode, "1thread" * self.one_thread]
        return "-".join(filter(None, words))


def fastest(at_least: float) -> tuple[Target, ...]:
    return (Target("fastest", at_least),)


COMPAS, AUTO, LOAN, BLOG = (13, 32, 16, 1), (7, 32, 8, 1), (28, 24, 8, 4, 1), (276, 4, 3, 1)
NARROW, MEDIUM, WIDE = (28, 64, 64, 64, 1), (64, 256, 256, 256, 1), (64, 1024, 1024, 1)
ODD = (11, 50, 24, 1)
LEAN = Target("published", 2, "kept")
NEAR_PLAIN = Target("plain", 1 / 1.25)


def hinge_cases() -> list[Case]:
    shapes = [  # widths, rows, target speed-ups if all rows and if 5% violate, whether charted
        (COMPAS, 128, 2.5, 2.5, True),
        (BLOG, 256, 2.5, 2.5, False),
        (LOAN, 512, 2.5, 2.5, False),
        (NARROW, 4096, 3, 6, True),
        (ODD, 5003, 3, 6, False),
        ((16, 32, 32, 1), 65536, 3, 6, False),
        ((37, 200, 200, 1), 3001, 1.4, 2.8, False),
        (MEDIUM, 4096, 1.4, 2.8, True),
        (WIDE, 2048, 1, 1.8, True),
        ((50, 1500, 1100, 1), 2048, 1, 1.8, False),
    ]
    more = {COMPAS: [Target("autograd", 4)], NARROW: [Target("autograd", 5)]}
    cases = [
        Case(
            "hinge",
            variant,
            widths,
            rows,
            (*fastest(goal), *more.get(widths, [])),
            headline=label * charted,
        )
        for widths, rows, dense, sparse, charted in shapes
        for variant, goal, label in (
            ("dense", dense, "Penalty, every row violates"),
            ("sparse", sparse, "Penalty, 5% of rows violate"),
        )
    ]
    lean = (Target("autograd", 20, "peak"),)
    return [*cases, Case("hinge", "dense", (16, 64, 64, 1), 10**6, lean, compiled_baseline=False)]


def step_cases() -> list[Case]:
    goals = {
        "fused": (Target("plain", 1), Target("cooper", 3)),
        "sequential": (Target("plain", 1 / 1.5),),
    }
    cases = [
        Case("step", variant, widths, rows, targets)
        for widths, rows in ((COMPAS, 256), (AUTO, 128), (LOAN, 512), (BLOG, 256))
        for variant, targets in goals.items()
    ]
    return [replace(cases[0], headline="Whole training step"), *cases[1:]]


def mlp_cases() -> list[Case]:
    shapes = [(COMPAS, 256), (ODD, 3001), (NARROW, 4096), ((37, 200, 200, 3), 3001)]
    shapes += [(MEDIUM, 4096), (WIDE, 2048)]
    return [
        Case("mlp", "", widths, rows, (Target("sequential", 2 if max(widths) <= 64 else 1),))
        for widths, rows in shapes
    ]


def switch_cases() -> list[Case]:
    shapes = [  # widths, rows, target speed-up, whether charted
        ((32, 32), 256, 2, False),
        ((50, 24), 3001, 2, False),
        ((128, 128), 4096, 2, True),
        ((256, 256), 4096, 1.5, True),
        ((1024, 1024), 2048, 1, True),
    ]
    return [
        Case(
            "switch",
            f"{switch}_{activation}",
            widths,
            rows,
            (*fastest(goal), NEAR_PLAIN, *[LEAN] * (switch == "input")),
            headline="Sign-switch layer" * (charted and (switch, activation) == ("input", "relu")),
        )
        for widths, rows, goal, charted in shapes
        for switch, activation in product(("input", "output"), ("relu", "elu"))
    ]


def other_cases() -> list[Case]:
    general = (Target("autograd", 1 / 1.1),)
    linear = (Target("rows in 4 calls", 0.9), Target("depth in 2 calls", 0.9))
    scaling = (Target("1 thread", 1.7), *linear)
    return [
        Case("general", "tanh", COMPAS, 128, general),
        Case("general", "gelu", NARROW, 4096, general),
        Case("scaling", "", (28, *[64] * 7, 1), 131072, scaling),
        Case("scaling", "", (64, *[256] * 5, 1), 16384, scaling),
        Case("audit", "", COMPAS, 10**6),
    ]


def entry_point_cases() -> list[Case]:
    """Returns a case for each way of calling each entry point. These cases have no targets."""
    entries = [
        Case("hinge", "dense", NARROW, 4096),
        Case("partials", "", ODD, 3001),
        Case("mlp", "", NARROW, 4096),
        Case("switch", "input_relu", (128, 128), 4096),
        Case("constraint", "", COMPAS, 256),
        Case("step", "fused", COMPAS, 256),
        Case("switchmlp", "", (13, 32, 32, 32, 1), 256),
    ]
    ways = [{"mode": "compiled"}, {"dtype": "bfloat16"}]
    ways += [{"one_thread": True, "compiled_baseline": False}]
    return [
        *(case for case in entries if case.kind in ("partials", "constraint", "switchmlp")),
        *(replace(case, **way) for case in entries for way in ways),
        *(replace(case, mode="ops", compiled_baseline=False) for case in entries[:4]),
    ]


def cuda_cases() -> list[Case]:
    """The targets are for an H100. Key cases come first, since `--minutes` may skip the rest."""
    both = ("bfloat16", "float32")
    widest = (64, 128, 128, 128, 1)
    narrow = [(COMPAS, 128), (ODD, 3001), (NARROW, 4096), (NARROW, 10**6), (widest, 10**6)]
    wide = [((64, width, width, 1), 8192) for width in (1024, 2048, 4096)]
    eager = [
        Case("hinge", "dense", widths, rows, (Target("autograd", goal),), dtype=dtype)
        for shapes, goal in ((narrow, 10), (wide, 1.4))
        for (widths, rows), dtype in product(shapes, both)
    ]
    eager += [
        Case("hinge", "sparse", NARROW, 10**6, (Target("autograd", 10),)),
        Case("hinge", "sparse", WIDE, 8192, (Target("autograd", 1.4),)),
        Case("partials", "", NARROW, 65536),
        Case("constraint", "", COMPAS, 256),
        *(Case("step", "fused", COMPAS, 256, mode=mode) for mode in ("eager", "graph")),
        *(Case("mlp", "", NARROW, 65536, dtype=dtype) for dtype in both),
        Case("switchmlp", "", (13, 64, 64, 64, 1), 65536),
    ]
    twice = (Target("compiled", 2),)
    graphs = [
        Case("hinge", "dense", COMPAS, 128, twice),
        Case("hinge", "dense", widest, 10**6, twice),
        Case("switch", "input_relu", (64, 64), 65536, fastest(2)),
        Case("switch", "input_relu", (1024, 1024), 8192, fastest(1.2)),
        Case("hinge", "dense", NARROW, 4096, twice),
        Case("switch", "output_elu", (256, 256), 16384, fastest(2)),
    ]
    cases = [replace(case, compiled_baseline=False) for case in eager]
    # Run every graph case in one dtype before repeating any in the other.
    for dtypes in (both, both[::-1]):
        cases += [replace(c, mode="graph", dtype=d) for c, d in zip(graphs, cycle(dtypes))]
    cases += [Case("hinge", "dense", COMPAS, 128, mode="compiled")]
    return [replace(case, device="cuda") for case in cases]


CASES = [
    *hinge_cases(),
    *step_cases(),
    *mlp_cases(),
    *switch_cases(),
    *other_cases(),
    *entry_point_cases(),
    *cuda_cases(),
]


def smoke_cases() -> list[Case]:
    """Returns the first case of each sort, reduced to a few rows."""
    first: dict[tuple, Case] = {}
    for case in CASES:
        sort = (case.device, case.kind, case.variant, case.mode, case.dtype, case.one_thread)
        first.setdefault(sort, replace(case, rows=min(case.rows, 512)))
    return list(first.values())
