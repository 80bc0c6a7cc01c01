"""Builds monofast's call for each kind of case, and the rivals that it is timed against."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import monofast as mf
from bench import baselines, step_baselines, switch_baselines
from bench.cases import Case
from bench.harness import Backward, Workload, thread_count

SIGNS = (1, -1, 1, 1)
"""Every network is constrained in its first four features."""
MONOTONE = dict(enumerate(SIGNS))
ACTIVATIONS = {"relu": nn.ReLU, "elu": nn.ELU, "tanh": nn.Tanh, "gelu": nn.GELU}


class Setup:
    """Makes the tensors, networks and compiled functions of one case."""

    def __init__(self, case: Case, backend: str = "inductor") -> None:
        self.case = case
        self.compile = functools.partial(
            torch.compile, backend=backend, fullgraph=True, dynamic=False
        )
        self.like: dict[str, Any] = {"device": case.device, "dtype": getattr(torch, case.dtype)}
        self.x = self.randn(case.rows, case.widths[0])
        self.features = torch.arange(len(SIGNS), device=case.device)
        self.signs = torch.tensor(SIGNS, **self.like)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, **self.like)

    def network(self, activation: str = "relu", widths: Sequence[int] = ()) -> nn.Sequential:
        layers: list[nn.Module] = []
        for sizes in pairwise(widths or self.case.widths):
            layers += [nn.Linear(*sizes, **self.like), ACTIVATIONS[activation]()]
        return nn.Sequential(*layers[:-1])

    def ours(self, eager: Callable[[], Tensor], ops: Any = None) -> Callable[[], Tensor]:
        """Returns monofast's forward pass, called in the way that the case asks for."""
        if self.case.mode == "compiled":
            return self.compile(eager)
        return ops if self.case.mode == "ops" else eager

    def with_compiled(self, name: str, forward: Callable[[], Tensor]) -> dict[str, Any]:
        compiled = {"compiled": self.compile(forward)} if self.case.compiled_baseline else {}
        return {name: forward, **compiled}


def with_backward(
    ours: Callable[[], Tensor],
    rivals: dict[str, Callable[[], Tensor]],
    leaves: Iterable[Tensor],
    upstream: Tensor | None = None,
    flops: float | None = None,
) -> Workload:
    backward = functools.partial(Backward, leaves=list(leaves), upstream=upstream)
    same = {name: backward(forward) for name, forward in rivals.items()}
    return Workload(backward(ours), same, flops=flops)


def raw(model: nn.Sequential) -> tuple[list[Tensor], list[Tensor]]:
    return [layer.weight for layer in model[::2]], [layer.bias for layer in model[::2]]


def pass_flops(rows: int, widths: Sequence[int]) -> int:
    return 2 * rows * sum(a * b for a, b in pairwise(widths))


def penalty_flops(case: Case, active: float) -> float:
    """Counts a forward pass, a reverse sweep, and two more sweeps for the `active` fraction."""
    sweep = pass_flops(case.rows, (len(SIGNS), *case.widths[1:]))
    return pass_flops(case.rows, case.widths) + sweep * (1 + 2 * active)


def margin(setup: Setup, model: nn.Module, variant: str) -> tuple[float, float]:
    """Returns a `t` that all rows ("dense") or under 5% ("sparse") violate, and that fraction."""
    with torch.no_grad():
        slopes = (mf.input_partials(model, setup.x, list(MONOTONE))[:, 0] * setup.signs).float()
    scale, least = slopes.abs().max().item(), slopes.amin(1)
    t = 2 * scale
    if variant == "sparse":  # a little below a row's slope, so that rounding decides nothing
        t = least.kthvalue(len(least) // 20 + 1).values.item() - 1e-4 * scale
    return t, (least < t).float().mean().item()


def hinge(setup: Setup) -> Workload:
    model, x = setup.network(), setup.x
    t, active = margin(setup, model, setup.case.variant)
    parameters = raw(model)
    ours = setup.ours(
        lambda: mf.monotone_hinge(model, x, MONOTONE, t).sum(),
        lambda: mf.ops.monotone_hinge(x, *parameters, MONOTONE, t).sum(),
    )
    # As a tensor, t lets one compilation serve both variants.
    arguments = (model, x, setup.features, setup.signs, torch.tensor(t, **setup.like))
    rivals = {
        "autograd": lambda: baselines.autograd_hinge(*arguments).sum(),
        **setup.with_compiled("closed form", lambda: baselines.closed_form_hinge(*arguments).sum()),
    }
    return with_backward(ours, rivals, model.parameters(), flops=penalty_flops(setup.case, active))


def general(setup: Setup) -> Workload:
    model, x = setup.network(setup.case.variant), setup.x
    arguments = (model, x, setup.features, setup.signs, 1e-4)
    rivals = {"autograd": lambda: baselines.autograd_hinge(*arguments).sum()}
    ours = setup.ours(lambda: mf.monotone_hinge(model, x, MONOTONE).sum())
    return with_backward(ours, rivals, model.parameters())


def partials(setup: Setup) -> Workload:
    model, x, columns = setup.network(), setup.x, list(MONOTONE)
    parameters = raw(model)
    ours = setup.ours(
        lambda: mf.input_partials(model, x, columns),
        lambda: mf.ops.input_partials(x, *parameters, columns),
    )
    arguments = (model, x, setup.features)
    rivals = {
        "autograd": lambda: baselines.autograd_partials(*arguments).unsqueeze(1),
        **setup.with_compiled(
            "closed form", lambda: baselines.closed_form_partials(*arguments).unsqueeze(1)
        ),
    }
    upstream = setup.randn(len(x), 1, len(columns))
    return with_backward(ours, rivals, model.parameters(), upstream, penalty_flops(setup.case, 1))


def scaling(setup: Setup) -> Workload:
    """Compares monofast with itself: if time is linear, one call costs as much as its parts."""

    def penalty(model: nn.Sequential, x: Tensor) -> Backward:
        t, _ = margin(setup, model, "dense")
        return Backward(
            lambda: mf.monotone_hinge(model, x, MONOTONE, t).sum(), [*model.parameters()]
        )

    model, widths = setup.network(), setup.case.widths
    whole = penalty(model, setup.x)
    quarters = [penalty(model, rows) for rows in setup.x.chunk(4)]
    half = penalty(setup.network(widths=(*widths[: len(widths) // 2 + 1], 1)), setup.x)

    def on_one_thread() -> Any:
        with thread_count(1):
            return whole()

    references = {
        "1 thread": on_one_thread,
        "rows in 4 calls": lambda: [quarter() for quarter in quarters],
        "depth in 2 calls": lambda: [half(), half()],
    }
    return Workload(whole, {}, references, penalty_flops(setup.case, 1))


def constraint(setup: Setup) -> Workload:
    """Compares the default constraint with a penalty on the same number of uniform probes."""
    model, x = setup.network(), setup.x
    term = mf.MonotoneConstraint(model, MONOTONE)
    term.mu.fill_(1)
    mu, count = torch.ones_like(setup.signs), len(term.mu) * term.n_probes

    def penalty(function: baselines.Penalty) -> Backward:
        hinges = uniform_hinge(setup, function, count)
        return Backward(lambda: mu @ hinges(model), [*model.parameters()])

    references = {
        "autograd": penalty(baselines.autograd_hinge),
        "closed form": penalty(baselines.closed_form_hinge),
    }
    return Workload(Backward(setup.ours(lambda: term(x)), [*model.parameters()]), {}, references)


def uniform_hinge(setup: Setup, function: baselines.Penalty, count: int) -> step_baselines.Hinge:
    probes = setup.randn(count, setup.case.widths[0])
    arguments = (setup.features, setup.signs, step_baselines.T)
    return lambda model: function(model, probes.uniform_(), *arguments)


def step(setup: Setup) -> Workload:
    """Compares monofast's default step with the paper's cheaper one, each on its own model."""
    case, first = setup.case, setup.network()
    x = torch.rand_like(setup.x)
    y = (6 * x[:, : len(SIGNS)]).sin().mean(1, keepdim=True)  # not monotone: the constraint binds

    def learner(container: type[nn.Sequential] = nn.Sequential) -> tuple[Any, Any]:
        model = container(*copy.deepcopy(first))
        graph = case.mode == "graph"
        return model, torch.optim.Adam(model.parameters(), 5e-4, fused=True, capturable=graph)

    model, adam = learner(mf.FusedMLP if case.variant == "fused" else nn.Sequential)
    term = mf.MonotoneConstraint(model, MONOTONE)
    loss = setup.ours(lambda: F.mse_loss(model(x), y) + term(x))
    ours = step_baselines.descent_step(mf.PrimalDual(adam, term), loss)

    autograd = uniform_hinge(setup, baselines.autograd_hinge, step_baselines.PROBES)
    closed_form = uniform_hinge(setup, baselines.closed_form_hinge, step_baselines.PROBES)
    rivals = {
        "autograd": step_baselines.handwritten_step(*learner(), x, y, autograd),
        "closed form": step_baselines.handwritten_step(*learner(), x, y, closed_form),
    }
    if find_spec("cooper") and case.mode != "graph":
        rivals["cooper"] = step_baselines.cooper_step(*learner(), x, y, autograd)
    plain, plain_adam = learner()
    unconstrained = step_baselines.descent_step(plain_adam, lambda: F.mse_loss(plain(x), y))
    return Workload(ours, rivals, {"plain": unconstrained})


def mlp(setup: Setup) -> Workload:
    case, model, x = setup.case, setup.network(), setup.x.requires_grad_()
    fused, parameters = mf.FusedMLP(*model), raw(model)
    return with_backward(
        setup.ours(lambda: fused(x), lambda: mf.ops.fused_mlp(x, *parameters)),
        setup.with_compiled("sequential", lambda: model(x)),
        [x, *model.parameters()],
        setup.randn(case.rows, case.widths[-1]),
        3 * pass_flops(case.rows, case.widths),
    )


def switch(setup: Setup) -> Workload:
    case, x = setup.case, setup.x.requires_grad_()
    formula, name = case.variant.split("_")
    layer = mf.SwitchLinear(*case.widths, activation=name, switch=formula, **setup.like)
    # Signs with no pattern, as in a trained layer.
    weight = nn.init.normal_(layer.weight, std=case.widths[0] ** -0.5)
    bias = nn.init.normal_(layer.bias, std=0.1)
    # Only this variant compiles to boolean masks.
    activation = baselines.relu if case.variant == "output_relu" else getattr(F, name)
    arguments = (x, weight, bias, activation)
    upstream, leaves = setup.randn(case.rows, case.widths[1]), [x, bias, weight]
    published = switch_baselines.PUBLISHED[formula]
    workload = with_backward(
        setup.ours(lambda: layer(x), lambda: mf.switch_linear(x, weight, bias, name, formula)),
        setup.with_compiled("published", lambda: published(*arguments)),
        leaves,
        upstream,
        3 * pass_flops(case.rows, case.widths),
    )
    if formula == "output" and find_spec("mononet"):  # it has no "input" formula
        from mononet.torch import MonoLinear

        theirs = MonoLinear(*case.widths, mode="switch", activation=name)
        theirs.weight, theirs.bias = nn.Parameter(weight.detach().T.contiguous()), bias
        transposed = Backward(lambda: theirs(x), [x, bias, theirs.weight], upstream)

        def mononet() -> list[Any]:
            *results, grad_weight = transposed()
            return [*results, grad_weight.T]

        workload.baselines["mononet"] = mononet
    plain = functools.partial(switch_baselines.plain_layer, *arguments)
    workload.references["plain"] = Backward(plain, leaves, upstream)
    return workload


def switchmlp(setup: Setup) -> Workload:
    x, plain, (inputs, *hidden, _) = setup.x, setup.network(), setup.case.widths
    model = mf.SwitchMLP(MONOTONE, hidden, in_features=inputs, **setup.like)
    upstream = setup.randn(len(x), 1)
    ours = Backward(setup.ours(lambda: model(x)), [*model.parameters()], upstream)
    unconstrained = Backward(lambda: plain(x), [*plain.parameters()], upstream)
    return Workload(ours, {}, {"plain": unconstrained})


def audit(setup: Setup) -> Workload:
    model, x = setup.network(), setup.x

    @torch.no_grad()
    def evaluate() -> None:
        """Evaluates each row once, and once more per feature, as finite differences must."""
        for rows in x.split(8192) * (1 + len(SIGNS)):
            model(rows)

    return Workload(lambda: mf.audit(model, MONOTONE, x), {}, {"plain": evaluate})


WORKLOADS = {
    build.__name__: build
    for build in (
        hinge,
        general,
        partials,
        scaling,
        constraint,
        step,
        mlp,
        switch,
        switchmlp,
        audit,
    )
}
