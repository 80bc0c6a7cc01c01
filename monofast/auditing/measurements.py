"""Measures the noise and the rates, and runs the search, within a budget of model calls."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from monofast.auditing.data import Rows
from monofast.auditing.input_formats import float64_feed
from monofast.auditing.input_space import Space
from monofast.auditing.layout import check_rows_alone
from monofast.auditing.model_adapter import ModelAdapter
from monofast.auditing.noise import Noise, Pairs
from monofast.auditing.precision import (
    SINGLE,
    agree,
    drops_like_rounding,
    known_eps,
    product_eps,
    suspected_eps,
)
from monofast.auditing.rates import Tally, scan
from monofast.auditing.search import ROUNDS, Found, Search, find_kinks
from monofast.auditing.steps import Steps, default_steps, given_steps, step_over_jumps
from monofast.auditing.targets import Target

PILOT_POINTS = 512
SAMPLES, FEWEST_SAMPLES = 16384, 256
FEWEST_ROUNDS = 4
FULL_BUDGET_FEATURES = 16
"""Up to this many constrained features get the default budget each. Any more divide that total
among them, since the time of each evaluation also grows with the number of features."""
SECOND_LOOKS = 6
"""Of the constraints that a brief search leaves clean, this many also get the full search."""


class Measurements:
    """Measures a model on the `rows` and on points of the `space`.

    `native` is the model in its own dtype. `noise.adapter` may be a float64 copy of it.
    """

    def __init__(
        self,
        model: Any,
        native: ModelAdapter,
        rows: Rows,
        space: Space,
        targets: list[Target],
        samples: int | None,
        generator: torch.Generator,
    ) -> None:
        self.native, self.rows, self.space, self.targets = native, rows, space, targets
        self.generator = generator
        self._by_feature = {target.constraint.feature: target for target in targets}
        self.brief = samples is None and len(self._by_feature) > FULL_BUDGET_FEATURES
        self._full = SAMPLES if samples is None else samples
        # A series costs one evaluation for each of its time steps, so it gets fewer points.
        self.samples = samples or _per_feature(SAMPLES // rows.steps, len(self._by_feature))
        self.pilot = self._draw(PILOT_POINTS)
        self.pilot_rows = self.pilot[: PILOT_POINTS // 2]
        self.noise = self._least_noise(model)

    def _draw(self, count: int) -> Tensor:
        """Draws `count` points: the first half from the given rows, and the rest from the box."""
        given = self.space.encode(self.rows.sample(count // 2, self.generator))
        return torch.cat([self.space.round(given), self.space.sample(count // 2, self.generator)])

    def _least_noise(self, model: Any) -> Noise:
        """Measures the noise of a float64 copy if that agrees with the model, or else its own."""
        native, pilot, features = self.native, self.pilot, list(self._by_feature)
        outputs = native(pilot)
        eps, inside = known_eps(native, outputs, features), suspected_eps(native, pilot, outputs)
        coarsest = max(eps, inside, product_eps(native.feed.dtype))
        check_rows_alone(native, pilot, coarsest)
        feed = float64_feed(model, self.rows, native.feed, self.space.decode(pilot[:8]))
        if feed is not None:
            twin = ModelAdapter(feed, native.batch_size, native.series, self.space)
            twin.constrained = native.constrained
            if agree(outputs, exact := twin(pilot), coarsest):
                native, eps = twin, known_eps(twin, exact, features)
                inside = suspected_eps(twin, pilot, exact)
        if inside > eps:
            eps = max(eps, SINGLE)
            if not drops_like_rounding(
                native, self.space, self.targets[:FULL_BUDGET_FEATURES], pilot, eps
            ):
                inside = 0
        return Noise(native, self.space, max(eps, inside), pilot, self.generator)

    def steps(self, fraction: float | None) -> dict[int, Steps]:
        if fraction is not None:
            return {f: given_steps(self.noise, f, fraction) for f in self._by_feature}
        pilot = self.pilot[:: 4 if self.brief else 1]
        return {
            feature: default_steps(
                self.noise, target, pilot, self.pilot_rows[:, target.columns].flatten()
            )
            for feature, target in self._by_feature.items()
        }

    def rates(self, targets: list[Target], steps: dict[int, Steps]) -> list[tuple[Tally, Tally]]:
        """Counts each target's violations, on the rows and on the box."""
        size, native, noise = self.native.batch_size, self.native, self.noise

        def box_points() -> Iterator[Tensor]:
            for done in range(0, self.samples, size):
                yield self.space.sample(min(size, self.samples - done), self.generator)

        rows = (self.space.round(self.space.encode(chunk)) for chunk in self.rows.chunks(size))
        on_box = scan(box_points(), targets, {f: s.on_box for f, s in steps.items()}, native, noise)
        on_rows = scan(rows, targets, {f: s.on_rows for f, s in steps.items()}, native, noise)
        return list(zip(on_rows, on_box, strict=True))

    def search(self, tallies: list[tuple[Tally, Tally]]) -> list[Pairs]:
        """Returns, for each target, the pairs whose drop exceeds the noise, worst first."""
        suspects = [
            Pairs.join([tally.suspects for tally in both if tally.suspects is not None])
            for both in tallies
        ]

        def starts(samples: int) -> Tensor:
            return self._draw(max(16, samples // 32)).clamp(self.space.low, self.space.high)

        def in_full(index: int) -> Found:
            search = Search(self.targets[index], self.noise, self.generator)
            return search.run(starts(self._full), suspects[index])

        if not self.brief:
            return [in_full(index).pairs for index in range(len(self.targets))]
        shared = starts(_per_feature(SAMPLES, len(self._by_feature)))
        rounds = max(FEWEST_ROUNDS, ROUNDS * FULL_BUDGET_FEATURES // len(self._by_feature))
        kinks = find_kinks(self.noise, self.targets, shared[-1], SAMPLES)
        found = [
            Search(target, self.noise, self.generator).run(shared, own.best(8), kinks, rounds)
            for target, own in zip(self.targets, suspects, strict=True)
        ]
        clean = [index for index, result in enumerate(found) if not len(result.pairs.drop)]
        for index in sorted(clean, key=lambda index: -found[index].promise)[:SECOND_LOOKS]:
            found[index] = in_full(index)
        return [result.pairs for result in found]

    def steps_over_jumps(self, found: list[Pairs], steps: dict[int, Steps]) -> dict[int, Steps]:
        """Returns new steps for the features that have wrong-way jumps which `steps` miss."""
        better: dict[int, Steps] = {}
        for target, pairs in zip(self.targets, found, strict=True):
            feature = target.constraint.feature
            old = better.get(feature, steps[feature])
            if len(pairs.drop) and not old.over_jumps:
                step = step_over_jumps(self.noise, target, self.pilot, pairs, old.on_box[0])
                if step is not None:
                    better[feature] = Steps([step, *old.on_box], [step, *old.on_rows], True)
        return better


def _per_feature(samples: int, among: int) -> int:
    return max(FEWEST_SAMPLES, samples * FULL_BUDGET_FEATURES // max(FULL_BUDGET_FEATURES, among))
