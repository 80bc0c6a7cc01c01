"""The chance constraint on a model's input partials."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from monofast import general, sharded
from monofast.bounds import Bounds, read_bounds
from monofast.general import Model
from monofast.ops import backend, reference
from monofast.ops.chain import Chain, as_rows, check_floating
from monofast.ops.engine import real_dtype
from monofast.ops.term import Term, chain_term, staged_term
from monofast.spec import Monotone, constrained_outputs, parse_monotone, read_feature_names
from monofast.structure import read_mlp
from monofast.training import settings
from monofast.training.state import ConstraintState

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FIRST_T = 1e-4  # a learned t until the first step has measured the output's spread
_EMBEDDING_DECAY = 0.01
_MOST_UNSTEPPED = 256  # backward passes before the first step; more is hardly an accumulation


class MonotoneConstraint(ConstraintState):
    """The Lagrangian term `Σ mu·(mean[t − slope]₊ − alpha·t)`, to be added to the loss.

    A slope is a signed partial times the width of the box in that feature. Where the bracket is not
    positive, at most `alpha` of the probe points have a slope that is not positive. Calling the
    constraint changes nothing; its backward pass records what `PrimalDual.step` then commits.

    Args:
        model: Any module, or a callable that treats each row alone. It is not a submodule.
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
        box: The low and the high end of each column, `[2, features]`.
    """

    model: Model
    _awaits_first_step = True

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
        self._swept = constrained_outputs(self.constraints)
        self.alpha = settings.fraction(alpha, "alpha")
        self.n_probes = settings.integer(n_probes, "n_probes", 1, 2**28)
        self.box_decay = None if box_decay is None else settings.fraction(box_decay, "box_decay")
        self._dual_lr = settings.positive_or_zero(dual_lr, "dual_lr")
        self._t_lr = settings.positive_or_zero(t_lr, "t_lr")
        self.process_group = settings.process_group(process_group)

    def forward(self, x: Tensor, probes: Tensor | None = None) -> Tensor:
        """The term for the batch `x`, which is detached.

        `probes` replaces the drawn points: `[points, features]` for every source alike, or
        `[sources, points, features]`.
        """
        if not is_compiling() and self._awaits_first_step:
            self._warn_if_never_stepped()
        chain = read_mlp(self.model)
        widths: tuple[int, ...]
        if isinstance(chain, str):
            check_floating(x, "x")
            x, widths = as_rows(x), (x.shape[-1], self.out_features)
        else:
            x, widths = chain.penalty_rows(x)
        if widths[0] != self.in_features:
            raise ValueError(f"x has {widths[0]} features, but in_features is {self.in_features}")
        self._check_outputs(widths[-1])
        box_decay = self.box_decay
        if box_decay is None:
            box_decay = _EMBEDDING_DECAY if x.requires_grad else 0.0
        if x.requires_grad:
            x = x.detach()
        if probes is not None:
            probes = self._read_probes(probes, x)
        if (x.device, real_dtype(x.dtype)) != self._placement:
            self._follow(x)
            if x.is_meta:
                return self._nothing(chain, x)
        if not self.constraints or x.numel() == 0 or (probes is not None and len(probes) == 0):
            return self._nothing(chain, x)

        state: dict[str, Any] = self._buffers
        table = self._table
        term = Term(
            state["mu"],
            state["t"],
            state["box"],
            state["pinned"],
            state["output_scale"],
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
            return staged_term(term, self._general_hinges, x, probes, box_decay)
        return chain_term(term, chain, widths, x, probes, box_decay)

    def _warn_if_never_stepped(self) -> None:
        if self.ledger.passes() >= _MOST_UNSTEPPED:
            self._awaits_first_step = False
            warnings.warn(
                f"This MonotoneConstraint has had {_MOST_UNSTEPPED} backward passes and no step, "
                "so it is not enforced. Step PrimalDual(optimizer, constraint) in place of the "
                "optimizer.",
                stacklevel=5,  # past nn.Module's call
            )

    def _general_hinges(self, probes: Tensor, gain: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        partials, y = general.jacobian(self.model, probes, self._table.features, self._swept)
        self._check_outputs(y.shape[1])
        return *reference.hinge(partials, self._table, gain, self.t), y.to(gain.dtype)

    def _check_outputs(self, outputs: int) -> None:
        if outputs != self.out_features:
            raise ValueError(
                f"the model has {outputs} outputs, but out_features is {self.out_features}"
            )

    def _read_probes(self, probes: Tensor, x: Tensor) -> Tensor:
        check_floating(probes, "probes")
        sources = len(self._sources)
        if probes.ndim == 2:
            probes = probes.expand(sources, -1, -1)
        if probes.ndim != 3 or probes.shape[::2] != (sources, self.in_features):
            raise ValueError(
                f"probes must be [points, {self.in_features}] or [{sources}, points, "
                f"{self.in_features}], got {[*probes.shape]}"
            )
        if probes.device != x.device:
            raise ValueError(f"x is on device {x.device}, but probes is on {probes.device}")
        return probes.detach().flatten(0, 1).to(x.dtype)

    def _nothing(self, chain: Chain | str, x: Tensor) -> Tensor:
        """A zero whose backward pass meets the other ranks' in each of their collectives."""
        self.ledger.excused = True
        trained: Sequence[Tensor | None] = ()
        if not isinstance(chain, str):
            trained = chain.parameters
        elif self.constraints and sharded.is_sharded(self.model):
            trained = general.jacobian(self.model, x[:0], self._table.features, self._swept)[:1]
        elif isinstance(self.model, nn.Module):
            trained = [p.flatten() for p in self.model.parameters() if not sharded.is_shard(p)]
        return reference.zero_of([x, *trained]).to(self.mu.dtype)

    def step(self, found_inf: Tensor | None = None) -> bool:
        """Commits this rank's backward passes since the last step; says whether there were any."""
        if self._awaits_first_step:
            self._awaits_first_step = False
        ledger = self.ledger
        recorded = ledger.close()
        if self.constraints:
            state: dict[str, Any] = self._buffers
            written = (
                ledger.values,
                state["mu"],
                state["t"],
                state["output_scale"],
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
        ledger.mark_empty()
        return recorded or not self.constraints

    @torch.compiler.disable
    def _follow(self, x: Tensor) -> None:
        """Moves the state after the model, which may have been moved or cast since."""
        general.check_placement(self.model, x)
        self._place(x.device, real_dtype(x.dtype))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.process_group is not False:  # a group belongs to its process
            state["process_group"] = None
        return state

    def extra_repr(self) -> str:
        sources = tuple(settings.SOURCES[code] for code in self._sources)
        return f"constraints={len(self.constraints)}, alpha={self.alpha}, sources={sources}"
