"""The chance constraint on a model's input partials."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from monofast import general
from monofast.bounds import Bounds, read_bounds
from monofast.general import Model
from monofast.ops import backend, reference
from monofast.ops.chain import as_rows, check_floating
from monofast.ops.engine import real_dtype
from monofast.ops.lagrangian import empty_ledger
from monofast.ops.table import Table
from monofast.ops.term import Term, chain_term, staged_term
from monofast.spec import Monotone, parse_monotone, read_feature_names
from monofast.structure import read_mlp
from monofast.training import settings

FORMAT_VERSION = 1
_FIRST_T = 1e-4  # a learned t until the first step has measured the output's spread
_EMBEDDING_DECAY = 0.01


class MonotoneConstraint(nn.Module):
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

    Attributes:
        mu: The multipliers, `[sources, constraints]`.
        t: The margins, `[sources, constraints]`.
        box: The low and the high end of each column, `[2, features]`.
    """

    mu: Tensor
    t: Tensor
    box: Tensor
    pinned: Tensor
    output_scale: Tensor
    counter: Tensor
    model: Model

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
    ) -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"model must be a module or a callable, got {type(model).__name__}")
        if t_lr is not None and t is None:
            raise ValueError("t_lr needs t, the margin's first and least value")
        self.__dict__["model"] = model
        self.alpha = settings.fraction(alpha, "alpha")
        self.n_probes = settings.integer(n_probes, "n_probes", 1, 2**28)
        self.box_decay = None if box_decay is None else settings.fraction(box_decay, "box_decay")
        self._sources = settings.source_codes(sources)
        self._dual_lr = settings.positive_or_zero(dual_lr, "dual_lr")
        self._t_given = settings.positive_or_zero(t, "t")
        self._t_lr = settings.positive_or_zero(t_lr, "t_lr")
        inputs, outputs = settings.model_sizes(
            model, monotone, feature_names, in_features, out_features
        )
        self.in_features, self.out_features = inputs, outputs
        self.constraints = parse_monotone(monotone, inputs, outputs, feature_names)
        box = read_bounds(bounds, inputs, read_feature_names(feature_names, inputs))

        shape = (len(self._sources), len(self.constraints))
        real: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
        state = {
            "format_version": torch.tensor(FORMAT_VERSION),
            "constrained": torch.tensor(self.constraints, dtype=torch.int64).view(-1, 3),
            "source_kinds": torch.tensor(self._sources),
            "mu": torch.zeros(shape, **real),
            "t": torch.full(shape, self._t_given or _FIRST_T, **real),
            "box": box,
            "pinned": box[0].isfinite().to(torch.uint8),
            "output_scale": torch.zeros(2, outputs, **real),
            "counter": torch.tensor([settings.integer(seed, "seed", -(2**63), 2**63 - 1), 0]),
        }
        for name, tensor in state.items():
            self.register_buffer(name, tensor)
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        like = next((p for p in parameters if p.is_floating_point()), torch.empty(0))
        self._place(like.device, real_dtype(like.dtype))

    def forward(self, x: Tensor, probes: Tensor | None = None) -> Tensor:
        """The term for the batch `x`, which is detached.

        `probes` replaces the drawn points: `[points, features]` for every source alike, or
        `[sources, points, features]`.
        """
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
        if not self.constraints or x.numel() == 0 or (probes is not None and len(probes) == 0):
            return self._nothing()

        state: dict[str, Any] = self._buffers
        table = self._table
        term = Term(
            state["mu"],
            state["t"],
            state["box"],
            state["pinned"],
            state["output_scale"],
            state["counter"],
            self._ledger,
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

    def _general_hinges(self, probes: Tensor, gain: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        partials, y = general.jacobian(self.model, probes, self._table.features)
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

    def _nothing(self) -> Tensor:
        """A zero on which `backward` works."""
        self._excused = True
        parameters = self.model.parameters() if isinstance(self.model, nn.Module) else ()
        trained = [p.flatten() for p in parameters if p.requires_grad]
        return reference.zero_of([self.output_scale, *trained]).to(self.mu.dtype)

    def step(self, found_inf: Tensor | None = None) -> bool:
        """Commits the backward passes since the last step; returns whether there were any."""
        recorded = self._excused or self._ledger._version != self._clean_version
        if self.constraints:
            state: dict[str, Any] = self._buffers
            written = (
                self._ledger,
                state["mu"],
                state["t"],
                state["output_scale"],
                state["box"],
                state["counter"],
            )
            if found_inf is not None:
                found_inf = found_inf.to(self._ledger.device, torch.float32)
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
        self._mark_clean()
        return recorded or not self.constraints

    def discard(self) -> None:
        """Forgets the backward passes since the last step, as `zero_grad` forgets gradients."""
        if self._ledger._version != self._clean_version:
            self._ledger[: self._ledger_sums] = 0
            self._ledger[self._ledger_sums :] = -torch.inf
            self._mark_clean()

    def _mark_clean(self) -> None:
        self.__dict__.update(_clean_version=self._ledger._version, _excused=False)

    @torch.compiler.disable
    def _follow(self, x: Tensor) -> None:
        """Moves the state after the model, which may have been moved or cast since."""
        general.check_placement(self.model, x)
        self._place(x.device, real_dtype(x.dtype))

    def _place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves the state, and builds beside it what is derived and not saved."""
        if device.type == "meta":  # the state has values even before the model does
            device = torch.device("cpu")
        with torch.inference_mode(False):
            for name, buffer in self.named_buffers():
                self._buffers[name] = buffer.to(
                    device, dtype if buffer.is_floating_point() else buffer.dtype
                )
            self._table = Table.of(self.constraints, self.out_features, dtype, device)
            constrained = {feature for _, feature, _ in self.constraints}
            free = [feature not in constrained for feature in range(self.in_features)]
            self._free = torch.tensor(free, dtype=torch.uint8, device=device)
            self._outputs = self.get_buffer("constrained")[:, 0].to(torch.int32).contiguous()
            ledger, self._ledger_sums = empty_ledger(
                self.mu.numel(), self.out_features, self.in_features
            )
            self._ledger = ledger.to(device, dtype)
        self._placement = self._ledger.device, dtype
        self._mark_clean()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MonotoneConstraint":
        # `.to()` and its kin: half precision would lose the small steps of t and mu.
        like = fn(self.mu)
        if (like.device, real_dtype(like.dtype)) != (self.mu.device, self.mu.dtype):
            self._place(like.device, real_dtype(like.dtype))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._place(self.mu.device, self.mu.dtype)

    def check_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Raises if `state` was saved by a constraint that means something else."""
        version = state.get(prefix + "format_version")
        if version is not None and int(version) != FORMAT_VERSION:
            raise ValueError(
                f"the saved constraint has format version {int(version)}, and this monofast reads "
                f"version {FORMAT_VERSION}"
            )
        for name, own in self.named_buffers():
            saved = state.get(prefix + name, own)
            identifies = name in ("constrained", "source_kinds")
            if saved.shape != own.shape or (identifies and saved.tolist() != own.tolist()):
                found, expected = (t.tolist() if identifies else [*t.shape] for t in (saved, own))
                raise ValueError(
                    f"the saved state is for other constraints: its {name} is {found}, "
                    f"not {expected}"
                )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        self.check_state_dict(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self.discard()

    def extra_repr(self) -> str:
        sources = tuple(settings.SOURCES[code] for code in self._sources)
        return f"constraints={len(self.constraints)}, alpha={self.alpha}, sources={sources}"
