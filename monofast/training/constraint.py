"""The chance constraint on a model's input partials."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from monofast.bounds import Bounds, read_bounds
from monofast.distributed import ddp, fsdp
from monofast.fallback import traits
from monofast.fallback.hinges import check_outputs
from monofast.fallback.partials import jacobian
from monofast.fallback.scope import check_placement
from monofast.fallback.sweeps import Model, Wanted
from monofast.fallback.term import fallback_term
from monofast.ops import backend, reference
from monofast.ops.chain import Chain, check_floating
from monofast.ops.engine import real_dtype
from monofast.ops.term import Term, chain_term
from monofast.spec import Monotone, parse_monotone, read_feature_names
from monofast.structure import read_mlp, unwrap
from monofast.training import compiled, settings
from monofast.training.loss_scale import gradient_size
from monofast.training.replacement import follow_replacements
from monofast.training.state import ConstraintState

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FIRST_T = 1e-4  # a learned t until the first step has measured the output's spread
_EMBEDDING_DECAY = 0.01
_MOST_UNSTEPPED = 256  # backward passes before the first step; more is hardly an accumulation
# The first step that counts sets mu from the gradient. Overflows may void several before it, and
# the host does not ask the device whether they did.
_MEASURED_STEPS = 32


class MonotoneConstraint(ConstraintState):
    """The Lagrangian term `Σ mu·(mean[t − slope]₊ − alpha·t)`, to be added to the loss.

    A slope is a signed partial times the width of the box in that feature. A probe point
    violates if its slope is negative, and `mu` and `t` grow until well under `alpha` of the points
    do. Calling the constraint changes nothing; its backward pass records what `PrimalDual.step`
    then commits.

    Args:
        model: Any module, or a deterministic callable that treats each sample alone.
            It is not a submodule.
        monotone: A sign per feature, a dict from feature to sign, or `[outputs, features]` signs.
        alpha: The bound on the share of violating points, per constraint and source.
        bounds: The box, as `(low, high)` or a dict from feature to `(low, high)`. Any other column
            gets the range seen so far.
        feature_names: Names for the keys of `monotone` and `bounds`.
        in_features: Needed if neither the model nor the other arguments tell.
        out_features: Needed if a model that is no plain MLP has several outputs.
        sources: Where to probe: the batch's `"rows"`, those rows with constrained features
            `"moved"` across their range, and uniformly in the `"box"`.
        n_probes: Points per source and call.
        t: A fixed margin. By default it is learned, by a rule that is free of units.
        t_lr: With `t`, learns the margin by `t ← max(t − t_lr·mu·(active share − alpha), first t)`.
        dual_lr: Selects `mu ← [mu + dual_lr·(hinge − alpha·t)]₊`. By default it is free of units.
        box_decay: The fraction by which the range of each free column shrinks toward the batch's,
            per step. By default 0.01 for a batch that requires grad, as an embedding does, else 0.
        seed: For the probes, which also depend on the step and on the batch.
        process_group: The ranks that keep this constraint identical, or False for none. By default
            they are those over which DDP or FSDP2 trains the model, if either does.

    Attributes:
        mu: The multipliers, `[sources, constraints]`.
        t: The margins, `[sources, constraints]`.
        violation_rate: The share of probes that violated over about the last ten steps,
            `[sources, constraints]`.
        box: The low and the high end of each column, `[2, features]`.
    """

    model: Model
    model_was_replaced = False  # its parent holds another module in its place now
    _awaits_first_step = True
    _steps_to_measure = _MEASURED_STEPS

    def __init__(
        self,
        model: Model,
        monotone: Monotone,
        alpha: float = 0.01,
        *,
        bounds: Bounds | None = None,
        feature_names: Sequence[Any] | None = None,
        in_features: int | None = None,
        out_features: int | None = None,
        sources: str | Sequence[str] = settings.SOURCES,
        n_probes: int = 128,
        t: float | None = None,
        t_lr: float | None = None,
        dual_lr: float | None = None,
        box_decay: float | None = None,
        seed: int = 0,
        process_group: "ProcessGroup | Literal[False] | None" = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a module or a callable, got {type(model).__name__}")
        if t_lr is not None and t is None:
            raise ValueError("t_lr needs t, the margin's first and least value")
        inputs, outputs = settings.model_sizes(
            model, monotone, feature_names, in_features, out_features
        )
        self._t_given = settings.positive_or_zero(t, "t")
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        like = next((p for p in parameters if p.is_floating_point()), torch.empty(0))
        names = read_feature_names(feature_names, inputs)
        super().__init__(
            parse_monotone(monotone, inputs, outputs, feature_names),
            outputs,
            settings.source_codes(sources),
            self._t_given or _FIRST_T,
            read_bounds(bounds, inputs, names, real_dtype(like.dtype)),
            settings.integer(seed, "seed", -(2**63), 2**63 - 1),
            like,
        )
        self.__dict__["model"] = model
        self.alpha = settings.fraction(alpha, "alpha")
        self.n_probes = settings.integer(n_probes, "n_probes", 1, 2**28)
        self.box_decay = None if box_decay is None else settings.fraction(box_decay, "box_decay")
        self._dual_lr = settings.positive_or_zero(dual_lr, "dual_lr")
        self._t_lr = settings.positive_or_zero(t_lr, "t_lr")
        self.process_group = settings.process_group(process_group)
        self._register()

    def _register(self) -> None:
        """Enters this constraint, new or copied, in the tables that are kept per process."""
        self._key = compiled.register(self)
        follow_replacements(self)
        traits.forget(unwrap(self.model))
        if self.process_group is None:
            ddp.OLDER_WRAPPERS.watch()

    def forward(self, x: Tensor, probes: Tensor | None = None) -> Tensor:
        """The term for the batch `x`, which is detached.

        `probes` replaces the drawn points: `[points, features]` for every source alike, or
        `[sources, points, features]`. For a model of series, each point is a whole series.
        """
        if not is_compiling() and self._awaits_first_step:
            self._warn_if_never_stepped()
        chain = read_mlp(self.model)
        widths: tuple[int, ...]
        if isinstance(chain, str):
            check_floating(x, "x")
            widths = (x.shape[-1], self.out_features)
        else:
            x, widths = chain.penalty_rows(x)
        if widths[0] != self.in_features:
            raise ValueError(f"x has {widths[0]} features, but in_features is {self.in_features}")
        check_outputs(widths[-1], self.out_features)
        box_decay = self.box_decay
        if box_decay is None:
            box_decay = _EMBEDDING_DECAY if x.requires_grad else 0.0
        if x.requires_grad:
            x = x.detach()
        if probes is not None:
            check_floating(probes, "probes")
        if (x.device, real_dtype(x.dtype)) != self._placement:
            self._follow(x)
            if x.is_meta:
                return self._nothing(chain, x)
        if not self.constraints or x.numel() == 0 or (probes is not None and probes.numel() == 0):
            return self._nothing(chain, x)

        state: dict[str, Any] = self._buffers
        table, scale = self._table.narrow or self._table, self._kept_scale()
        term = Term(
            state["mu"],
            state["first_mu"],
            state["t"],
            state["box"],
            state["pinned"],
            scale,
            state["counter"],
            self.ledger.values,
            table.features,
            table.slots,
            table.columns,
            table.signs,
            self._sources,
            self.n_probes,
            self.alpha,
            table,
        )
        if isinstance(chain, str):
            value = fallback_term(
                unwrap(self.model),
                term,
                self.constraints,
                Wanted(table.features, self._table.kept),
                self.out_features,
                x,
                probes,
                box_decay,
                lambda batch: compiled.traced_traits(self._key, batch),
            )
        else:
            _, chain, widths = self._table.narrowed(chain, widths)
            value = chain_term(term, chain, widths, x, probes, box_decay)
        return value if self.process_group is False else ddp.averaged(self.model, value)

    def _kept_scale(self) -> Tensor:
        """`output_scale` of the outputs that have a constraint, which are all that kernels see."""
        state: dict[str, Any] = self._buffers
        scale, kept = state["output_scale"], self._table.outputs
        return scale if kept is None else scale.index_select(1, kept)

    def _warn_if_never_stepped(self) -> None:
        if self.ledger.passes() >= _MOST_UNSTEPPED:
            self._awaits_first_step = False
            warnings.warn(
                f"This MonotoneConstraint has had {_MOST_UNSTEPPED} backward passes and no step, "
                "so it is not enforced. Step PrimalDual(optimizer, constraint) in place of the "
                "optimizer.",
                stacklevel=5,  # past nn.Module's call
            )

    def _nothing(self, chain: Chain | str, x: Tensor) -> Tensor:
        """A zero loss. On an empty batch it still makes this rank join the gradient reduction."""
        self.ledger.excused = True
        trained: Sequence[Tensor | None] = ()
        if not isinstance(chain, str):
            trained = chain.parameters
        elif self.constraints and fsdp.is_sharded(self.model):
            wanted = Wanted(self._table.features, self._table.kept)
            trained = [jacobian(self.model, x[:0], wanted).partials]
        elif self.constraints and (x.is_meta or fsdp.in_process_group()):
            model = self.model
            trained = (
                [p.flatten() for p in model.parameters()] if isinstance(model, nn.Module) else ()
            )
        # Otherwise no parameter gets a gradient: a zero would start weight decay on an unused one.
        if not trained and not is_compiling():
            x = x.detach().requires_grad_()
        return ddp.averaged(self.model, reference.zero_of([x, *trained]).to(self.mu.dtype))

    def step(self, found_inf: Tensor | None = None) -> bool:
        """Commits this rank's backward passes since the last step; says whether there were any."""
        recorded = self.ledger.close()
        self.measure_loss_scale([])
        self.commit(found_inf)
        return recorded or not self.constraints

    def measure_loss_scale(self, param_groups: list[dict[str, Any]]) -> None:
        """During the first steps, puts the size of the gradient in the closed ledger."""
        if self._steps_to_measure and self.constraints and not self._dual_lr:
            self._steps_to_measure -= 1
            own = self.model.parameters() if isinstance(self.model, nn.Module) else ()
            size = gradient_size(own, self.mu)
            if size is None:
                size = gradient_size((p for g in param_groups for p in g["params"]), self.mu)
            if size is not None:
                self.ledger.note_loss_scale(size)

    def reset_parameters(self) -> None:
        """Returns to the state before the first step, with the same bounds and seed."""
        super().reset_parameters()
        self._steps_to_measure = _MEASURED_STEPS

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._steps_to_measure = _MEASURED_STEPS

    def commit(self, found_inf: Tensor | None) -> None:
        """Takes the dual step on the closed ledger, and empties it."""
        if self._awaits_first_step:
            self._awaits_first_step = False
        ledger = self.ledger
        if self.constraints:
            state: dict[str, Any] = self._buffers
            scale = self._kept_scale()
            written = (
                ledger.values,
                state["mu"],
                state["t"],
                state["first_mu"],
                state["violation_rate"],
                scale,
                state["box"],
                state["counter"],
            )
            if found_inf is not None:
                found_inf = found_inf.to(ledger.values.device, torch.float32)
            backend.launch_anywhere(
                "dual_step",
                *written,
                self._outputs,
                state["pinned"],
                self._free,
                found_inf,
                self.alpha,
                self._dual_lr,
                self._t_given,
                self._t_lr,
                writes=written,
            )
            if self._table.outputs is not None:
                self.output_scale.index_copy_(1, self._table.outputs, scale)
        ledger.mark_empty()

    @torch.compiler.disable
    def _follow(self, x: Tensor) -> None:
        """Moves the state after the model, which may have been moved or cast since."""
        check_placement(self.model, x)
        self._place(x.device, real_dtype(x.dtype))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for derived in ("ledger", "_table", "_exact", "_free", "_outputs", "_key"):
            del state[derived]  # so that a pickle names no class that may change
        if self.process_group is not False:  # a group belongs to its process
            state["process_group"] = None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._steps_to_measure = _MEASURED_STEPS
        self._register()

    def extra_repr(self) -> str:
        sources = tuple(settings.SOURCES[code] for code in self._sources)
        return f"constraints={len(self.constraints)}, alpha={self.alpha}, sources={sources}"
