"""The Lagrangian term of a ReLU MLP, as one node of the graph and one native call each way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monofast.network.graph import Network
from monofast.ops import backend
from monofast.ops.dual.accumulator import AccumulatorLayout, note_pass
from monofast.ops.dual.arguments import LagrangianArgs, Multipliers, ProbeSpace
from monofast.ops.dual.lagrangian import unfused_lagrangian
from monofast.ops.dual.probes import read_probes
from monofast.ops.dual.rule import default_rule
from monofast.ops.mlp import reference


def network_lagrangian(
    args: LagrangianArgs,
    network: Network,
    widths: tuple[int, ...],
    x: Tensor,
    probes: Tensor | None,
) -> Tensor:
    """Returns the term on the checked rows `x`, with `probes` if they are given."""
    index, sources = args.constraints, len(args.sources)
    parameters, activations = network.parameters, network.activations
    points = None if probes is None else read_probes(probes, sources, x)
    rows = sources * args.n_probes if points is None else points.shape[0]
    if not backend.select_backend(
        "hinge_forward", x, [points, *parameters], widths, index.n_features, (rows, activations)
    ):
        return _by_reference(args, network, x, probes)
    size = backend.tape_bytes(
        "lagrangian", rows, widths, x.dtype, sources, index.n_constraints, points is None
    )
    return FusedLagrangian.call(args, backend.encode(activations), size, x, points, *parameters)


def _by_reference(
    args: LagrangianArgs, network: Network, x: Tensor, probes: Tensor | None
) -> Tensor:
    index, t = args.constraints, args.multipliers.t

    def evaluate(points: Tensor, signed_width: Tensor) -> Sequence[Tensor]:
        partials, y = reference.jacobian(network, points, index.features_unless_all(x.shape[1]))
        return *reference.hinge(partials, index, signed_width, t), y.to(t.dtype)

    return unfused_lagrangian(args, evaluate, x, probes)


@backend.registered()
def lagrangian_forward(
    x: Tensor,
    probes: Tensor | None,
    parameters: Sequence[Tensor | None],
    activations: Sequence[float],
    space: ProbeSpace,
    constraint_of_partial: Tensor,
    multipliers: Multipliers,
    sources: str,
    n_probes: int,
    alpha: float,
    tape_bytes: int,
) -> tuple[Tensor, Tensor]:
    """Returns the term and the tape."""
    term, tape = multipliers.mu.new_empty(()), x.new_empty(tape_bytes, dtype=torch.uint8)
    backend.launch(
        "lagrangian_forward",
        x,
        parameters,
        activations,
        x,
        probes,
        space,
        constraint_of_partial,
        multipliers,
        sources.split(),
        n_probes,
        alpha,
        default_rule(float(alpha)),
        term,
        tape,
    )
    return term, tape


@backend.registered("accumulator", "grads")
def lagrangian_backward(
    upstream: Tensor,
    tape: Tensor,
    parameters: Sequence[Tensor | None],
    activations: Sequence[float],
    features: Tensor,
    constraint_of_partial: Tensor,
    signs: Tensor,
    sources: int,
    n_probes: int,
    output_scale: Tensor,
    box_decay: float,
    accumulator: Tensor,
    layout: AccumulatorLayout,
    wanted: Sequence[bool],
    grads: list[Tensor],
) -> None:
    """Adds the pass to the accumulator, and fills in the wanted gradients of the parameters.

    They are an argument because torch cannot compile an op that both mutates and returns a list.
    """
    note_pass(accumulator)  # first, since Ctrl-C may come after the accumulator is written
    backend.launch(
        "lagrangian_backward",
        tape,
        parameters,
        activations,
        features,
        constraint_of_partial,
        signs,
        sources,
        n_probes,
        tape,
        output_scale,
        box_decay,
        accumulator,
        layout,
        upstream,
        backend.spread(grads, wanted),
    )


class FusedLagrangian(backend.Function):
    """What `unfused_lagrangian` computes, with all that passes between its ops in one tape."""

    @staticmethod
    def forward(
        ctx: Any,
        args: LagrangianArgs,
        encoded: backend.Encoded,
        tape_bytes: int,
        x: Tensor,
        probes: Tensor | None,
        *parameters: Any,
    ) -> Tensor:
        n_probes = args.n_probes if probes is None else probes.shape[0] // len(args.sources)
        ctx.args, ctx.encoded, ctx.n_probes = args, encoded, n_probes
        term, tape = lagrangian_forward(
            x,
            probes,
            parameters,
            encoded.numbers,
            args.space,
            args.constraints.constraint_of_partial,
            args.multipliers,
            " ".join(args.sources),
            n_probes,
            args.alpha,
            tape_bytes,
        )
        ctx.save_for_backward(tape, x, probes, *parameters)
        return term

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tape, x, probes, *parameters = ctx.saved_tensors
        args, wanted = ctx.args, ctx.needs_input_grad[5:]
        if backend.backward_needs_reference(upstream):
            given = None if probes is None else probes.unflatten(0, (len(args.sources), -1))

            def unfused(*parameters: Tensor) -> Tensor:  # the same probes, until the next step
                network = Network(parameters, ctx.encoded.activations)
                return _by_reference(args, network, x, given)

            found = backend.reference_gradients(unfused, parameters, wanted, upstream)
            return None, None, None, None, None, *found
        grads = backend.empty_gradients(parameters, wanted)
        lagrangian_backward(
            upstream,
            tape,
            parameters,
            ctx.encoded.numbers,
            args.constraints.features,
            args.constraints.constraint_of_partial,
            args.constraints.signs,
            len(args.sources),
            ctx.n_probes,
            args.output_scale,
            args.box_decay,
            args.accumulator,
            args.layout,
            wanted,
            backend.present(grads),
        )
        return None, None, None, None, None, *grads
