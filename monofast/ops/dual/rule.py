"""The constants of the default rule for `mu` and `t`, which docs/method.md derives.

Both grow by a factor while probes violate, and otherwise shrink very slowly. `mu` is measured in
its first value and `t` in the output's spread, so the rule depends on the units of neither the data
nor the loss. The kernels and the reference both take the constants from here.
"""

import functools
from typing import NamedTuple


class DefaultRule(NamedTuple):
    """At each step, a value is multiplied by `exp(rate * (min(violating, most) - goal))`."""

    rate: float
    goal: float
    """The long-run violating fraction to aim at. It is far below a small `alpha`, so that single
    checkpoints and the worst of many constraints stay below `alpha` too."""
    most_violating: float
    """Larger violating fractions count as this one, so that a burst cannot wind `mu` up."""
    most_violating_at_high_mu: float
    """Under SGD a high `mu` itself causes bursts, which would raise it until the weights diverge.
    So above `high_mu` a burst counts no more than a stray probe does."""
    first_mu: float = 0.1
    """The first `mu`, in units of the task's gradient per unit of output."""
    least_mu: float = 0.01
    high_mu: float = 200.0
    most_mu: float = 1e6
    least_t: float = 0.05
    most_t: float = 0.35
    full_force: float = 0.03
    """A `mu` that has grown to hold a few stubborn probes would wreck the weights if most probes
    dipped at once. So past this active fraction, they divide the force that so many would get. The
    limit never takes a weight below the first `mu`."""
    least_spread_rate: float = 0.05
    """The weight of one step in the moving average of each output's spread."""
    least_violation_rate: float = 0.1
    """The weight of one step in `violation_rate`."""
    least_spread: float = 1e-30


@functools.lru_cache(maxsize=256)
def default_rule(alpha: float) -> DefaultRule:
    unit = max(alpha, 0.01)
    return DefaultRule(
        rate=0.015 / unit,
        goal=alpha * min(0.005 + alpha, 0.25),
        most_violating=6 * unit,
        most_violating_at_high_mu=0.5 * unit,
    )
