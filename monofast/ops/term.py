"""A constraint's term: its probes, their hinges and the sum, by separate ops or as one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from monofast.ops import backend
from monofast.ops.chain import Chain
from monofast.ops.hinge import hinges
from monofast.ops.lagrangian import Lagrangian, draw_probes, note_written
from monofast.ops.table import Table


class Term(NamedTuple):
    """A constraint's state and settings; csrc/binding/term.h reads all but the last in order."""

    mu: Tensor
    first_mu: Tensor
    t: Tensor
    box: Tensor
    pinned: Tensor
    scale: Tensor
    counter: Tensor
    ledger: Tensor
    features: Tensor
    slots: Tensor
    columns: Tensor
    signs: Tensor
    sources: Sequence[int]
    n_probes: int
    alpha: float
    table: Table


Hinges = Callable[[Tensor, Tensor], Sequence[Tensor]]
"""From the probes and the gains to the mean hinges, the rates and the model's output."""


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        raise RuntimeError(
            "a MonotoneConstraint records its backward passes, which torch.func and torch.jit "
            "cannot carry; monotone_hinge has no state, and works under torch.func"
        )


def draw(
    term: Term, x: Tensor, n_probes: int, allow_missing: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """`draw_probes` around the rows `x`."""
    return draw_probes(
        x,
        term.box,
        term.pinned,
        term.counter,
        term.features,
        term.columns,
        term.signs,
        term.sources,
        n_probes,
        allow_missing,
    )


def read_probes(probes: Tensor, term: Term, x: Tensor, step_shape: tuple[int, ...] = ()) -> Tensor:
    """The user's `probes`, source after source, in the dtype of the rows `x`."""
    sources, point = len(term.sources), (*step_shape, x.shape[1])
    if probes.ndim == len(point) + 1:
        probes = probes.expand(sources, *probes.shape)
    if (*probes.shape[:1], *probes.shape[2:]) != (sources, *point):
        sizes = ", ".join(map(str, point))
        raise ValueError(
            f"probes must be [points, {sizes}] or [{sources}, points, {sizes}], "
            f"got {[*probes.shape]}"
        )
    if probes.device != x.device:
        raise ValueError(f"x is on device {x.device}, but probes is on {probes.device}")
    return probes.detach().flatten(0, 1).to(x.dtype).contiguous()


def finish_term(
    term: Term, hinge: Tensor, rates: Tensor, y: Tensor, extent: Tensor, box_decay: float
) -> Tensor:
    """The term for these mean hinges. Its backward pass records the other arguments."""
    return Lagrangian.call(hinge, term, (rates, y, extent, box_decay))


def staged_term(
    term: Term, evaluate: Hinges, x: Tensor, probes: Tensor | None, box_decay: float
) -> Tensor:
    """The term of a row-wise model on the rows `x`, with `probes` in place of the drawn ones."""
    refuse_transforms()
    drawn, extent, gain = draw(term, x, term.n_probes if probes is None else 0)
    hinge, rates, y = evaluate(drawn if probes is None else read_probes(probes, term, x), gain)
    return finish_term(term, hinge, rates, y, extent, box_decay)


def chain_term(
    term: Term,
    chain: Chain,
    widths: tuple[int, ...],
    x: Tensor,
    probes: Tensor | None,
    box_decay: float,
    whole: bool = True,
) -> Tensor:
    """The term of a plain MLP. Eager calls get it `whole`, which halves the cost of a small one."""
    if whole and probes is None and not is_compiling():
        n_features, load = term.table.n_features, (len(term.sources) * term.n_probes, chain.slopes)
        engine = backend.pick("term_forward", x, chain.parameters, widths, n_features, load)
        if engine is not None:
            options = (engine, term, chain.slopes, widths, box_decay)
            return WholeTerm.call(options, x, *chain.parameters)

    def evaluate(rows: Tensor, gain: Tensor) -> Sequence[Tensor]:
        return hinges(chain, widths, rows, term.table, gain, term.t, True)

    return staged_term(term, evaluate, x, probes, box_decay)


class WholeTerm(backend.Function):
    """`staged_term` on the kernels, as one node of the graph and one native call each way."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], x: Tensor, *parameters: Any) -> Tensor:
        ctx.options = engine, term, slopes, _, _ = options
        value = term.mu.new_empty(())
        tape = engine.module.term_forward(engine.launch(x), parameters, slopes, x, term, value)
        ctx.save_for_backward(tape, x, *parameters)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tape, x, *parameters = ctx.saved_tensors
        engine, term, slopes, widths, box_decay = ctx.options
        wanted = ctx.needs_input_grad[2:]
        if backend.backward_needs_reference(upstream):

            def staged(*parameters: Tensor) -> Tensor:  # which draws the same probes again
                chain = Chain(parameters, slopes)
                return chain_term(term, chain, widths, x, None, box_decay, whole=False)

            return None, None, *backend.reference_gradients(staged, parameters, wanted, upstream)
        grads = backend.empty_gradients(parameters, wanted)
        note_written(term.ledger)  # first, since Ctrl-C may come after the ledger is written
        engine.module.term_backward(
            engine.launch(x), parameters, slopes, tape, term, box_decay, upstream, grads
        )
        return None, None, *grads
