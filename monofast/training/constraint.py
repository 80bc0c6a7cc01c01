"""The chance constraint on a model's input partials."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from monofast.distributed import ddp, fsdp
from monofast.fallback import traits
from monofast.fallback.hinges import check_outputs
from monofast.fallback.lagrangian import fallback_lagrangian
from monofast.fallback.partials import jacobian
from monofast.fallback.scope import check_placement
from monofast.fallback.sweeps import Model, Wanted
from monofast.network.capture import capture_relu_mlp, unwrap
from monofast.network.graph import Network
from monofast.ops import backend
from monofast.ops.dual.arguments import (
    SOURCES,
    LagrangianArgs,
    Multipliers,
    ProbeSpace,
    StepSettings,
    StepState,
)
from monofast.ops.dual.fused import network_lagrangian
from monofast.ops.dual.update import dual_step
from monofast.ops.mlp.reference import zero_of
from monofast.spec import checks
from monofast.spec.box import Bounds, read_bounds
from monofast.spec.monotone import Monotone, parse_monotone, read_feature_names
from monofast.spec.tensors import acc_dtype, check_floating
from monofast.training import arguments, compiled
from monofast.training.loss_scale import gradient_size
from monofast.training.replacement import follow_replacements
from monofast.training.state import ConstraintState

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_FIRST_T = 1e-4  # a learned t until the first step has measured the output's spread
_EMBEDDING_DECAY = 0.01
_MOST_UNSTEPPED = 256  # more backward passes before the first step are hardly an accumulation
# The first step sets mu from the size of the gradient. GradScaler may skip several steps before it,
# and the host does not ask the device whether it did, so the size is measured this many times.
_MEASURED_STEPS = 32
# These attributes are built again on loading, so that a pickle names no class that may change.
_DERIVED = ("accumulator", "_index", "_exact", "_free", "_outputs", "_source_names", "_key")


class MonotoneConstraint(ConstraintState):
    """A loss term that makes a model monotone on all but a fraction `alpha` of points.

    Each call draws probe points and returns `Σ mu·(mean[t − slope]₊ − alpha·t)`, where a slope is a
    signed partial times the width of the box in that feature. A probe violates if its slope is
    negative. `PrimalDual.step` raises the multipliers `mu` and the margins `t` while probes
    violate, and otherwise lets them fall.

    The constraint holds none of the model's parameters. Its state follows the model to its device,
    and is float32, or float64 for a float64 model. With no sign other than 0, training is plain
    training.

    Args:
        model: A module, or a deterministic callable that treats each sample alone.
        monotone: The sign of each feature.
        alpha: The largest fraction of probes that may violate, for each constraint and source. It
            lies in [0, 1).
        bounds: The box in which the signs should hold: `(low, high)`, each a number or one per
            feature, or a dict from feature to `(low, high)`. Any other column gets the range that
            has been seen so far.
        feature_names: The name of each column, for the keys of `monotone` and `bounds`, and for the
            labels of a pandas `Series` in either.
        in_features: The number of features. It is needed if the model is not fused and no other
            argument gives it.
        out_features: The number of outputs. It is needed if such a model has several and `monotone`
            is not a matrix.
        sources: Where to probe. "rows" are those of the batch, "moved" are such rows with
            constrained features moved across their range, and "box" is uniform in the box.
        n_probes: The number of points per source and call.
        t: A fixed, positive margin. By default the margin is learned.
        t_lr: Together with `t`, learns the margin by the paper's rule,
            `t ← max(t − t_lr·mu·(active fraction − alpha), first t)`.
        dual_lr: Steps `mu` by the paper's rule, `mu ← [mu + dual_lr·(hinge − alpha·t)]₊`. The
            default rule needs no rate.
        box_decay: The fraction by which the range of each free column shrinks toward the batch's,
            per step. The default is 0.01 for a batch that requires grad, as an embedding does, and
            otherwise 0.
        seed: Seeds the probes, which also depend on the step and on the batch. The global generator
            is not used.
        process_group: The ranks that keep this constraint identical, or False for none. By default
            they are those over which DDP or FSDP2 trains the model, if either does.

    Attributes:
        mu: The multipliers, `[sources, constraints]`.
        t: The margins, `[sources, constraints]`.
        violation_rate: The fraction of probes that violated over about the last ten steps,
            `[sources, constraints]`. Log it, and choose checkpoints by it.
        box: The low and the high end of each column, `[2, features]`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range or does not fit the model, or if the number of
            features cannot be inferred.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
        >>> constraint = mf.MonotoneConstraint(model, {0: +1, 3: -1})
        >>> x, y = torch.rand(128, 4), torch.rand(128, 1)
        >>> loss = nn.functional.mse_loss(model(x), y) + constraint(x)
        >>> constraint.violation_rate.shape
        torch.Size([3, 2])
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
        sources: str | Sequence[str] = SOURCES,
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
        inputs, outputs = arguments.model_sizes(
            model, monotone, feature_names, in_features, out_features
        )
        self._t_given = checks.optional_positive(t, "t")
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        like = next((p for p in parameters if p.is_floating_point()), torch.empty(0))
        names = read_feature_names(feature_names, inputs)
        super().__init__(
            parse_monotone(monotone, inputs, outputs, feature_names),
            outputs,
            arguments.source_codes(sources),
            self._t_given or _FIRST_T,
            read_bounds(bounds, inputs, names, acc_dtype(like.dtype)),
            checks.integer(seed, "seed", -(2**63), 2**63 - 1),
            like,
        )
        self.__dict__["model"] = model
        self.alpha = checks.fraction(alpha, "alpha")
        self.n_probes = checks.integer(n_probes, "n_probes", 1, 2**28)
        self.box_decay = None if box_decay is None else checks.fraction(box_decay, "box_decay")
        self._dual_lr = checks.optional_positive(dual_lr, "dual_lr")
        self._t_lr = checks.optional_positive(t_lr, "t_lr")
        self.process_group = arguments.process_group(process_group)
        traits.forget(unwrap(model))
        self._register()

    def _register(self) -> None:
        """Enters this constraint, new or copied, in the tables that are kept per process.

        It must not look inside the model. While a model that holds its own constraint is being
        unpickled, that model is still empty.
        """
        self._key = compiled.register(self)
        follow_replacements(self)
        if self.process_group is None:
            ddp.OLDER_WRAPPERS.watch()

    def forward(self, x: Tensor, probes: Tensor | None = None) -> Tensor:
        """Returns the scalar to add to the loss. Only its backward pass is recorded.

        Args:
            x: The batch, in the shape in which the model takes it. It is detached.
            probes: Points to use in place of the drawn ones: `[points, features]` for every source
                alike, or `[sources, points, features]`. For a model of series, each point is a
                whole series.

        Raises:
            ValueError: If `x` does not fit the model, or the model mixes the samples of a batch.
        """
        if not is_dynamo_compiling() and self._awaits_first_step:
            self._warn_if_never_stepped()
        network = capture_relu_mlp(self.model).network
        widths: tuple[int, ...]
        if network is None:
            check_floating(x, "x")
            widths = (x.shape[-1], self.out_features)
        else:
            x, widths = network.penalty_rows(x)
        if widths[0] != self.in_features:
            raise ValueError(
                f"x has {widths[0]} features, but in_features is {self.in_features}. The features "
                "must lie along the last dimension of x."
            )
        check_outputs(widths[-1], self.out_features)
        box_decay = self.box_decay
        if box_decay is None:
            box_decay = _EMBEDDING_DECAY if x.requires_grad else 0.0
        if x.requires_grad:
            x = x.detach()
        if probes is not None:
            check_floating(probes, "probes")
        if (x.device, acc_dtype(x.dtype)) != self._placement:
            self._follow(x)
            if x.is_meta:
                return self._zero_loss(network, x)
        if not self.requirements or x.numel() == 0 or (probes is not None and probes.numel() == 0):
            return self._zero_loss(network, x)

        args = self._lagrangian_args(box_decay)
        if network is None:
            value = fallback_lagrangian(
                unwrap(self.model),
                args,
                self.requirements,
                Wanted(args.constraints.features, self._index.kept),
                self.out_features,
                x,
                probes,
                lambda batch: compiled.traced_traits(self._key, batch),
            )
        else:
            _, network, widths = self._index.narrowed(network, widths)
            value = network_lagrangian(args, network, widths, x, probes)
        return value if self.process_group is False else ddp.averaged(self.model, value)

    def _lagrangian_args(self, box_decay: float) -> LagrangianArgs:
        own: dict[str, Any] = self._buffers  # ten times as quick as attributes
        index = self._index.narrow or self._index
        return LagrangianArgs(
            ProbeSpace(
                own["box"],
                own["pinned"],
                own["counter"],
                index.features,
                index.columns,
                index.signs,
            ),
            Multipliers(mu=own["mu"], first_mu=own["first_mu"], t=own["t"]),
            self._kept_scale(),
            self.accumulator.values,
            self.accumulator.layout,
            index,
            self._source_names,
            *backend.specialized((self.n_probes, self.alpha, box_decay)),
        )

    def _kept_scale(self) -> Tensor:
        """Returns `output_scale` for the constrained outputs, which are all that the ops see."""
        state: dict[str, Any] = self._buffers
        scale, kept = state["output_scale"], self._index.outputs
        return scale if kept is None else scale.index_select(1, kept)

    def _warn_if_never_stepped(self) -> None:
        if self.accumulator.passes() >= _MOST_UNSTEPPED:
            self._awaits_first_step = False
            warnings.warn(
                f"This MonotoneConstraint has had {_MOST_UNSTEPPED} backward passes and no step, "
                "so it is not enforced. Step PrimalDual(optimizer, constraint) in place of the "
                "optimizer.",
                stacklevel=5,  # past nn.Module's call
            )

    def _zero_loss(self, network: Network | None, x: Tensor) -> Tensor:
        """Returns a zero loss for a call that has nothing to probe.

        In distributed training it depends on every parameter, so that a rank with an empty batch
        still joins the gradient reduction.
        """
        self.accumulator.called_on_empty_batch = True
        trained: Sequence[Tensor | None] = ()
        if network is not None:
            trained = network.parameters
        elif self.requirements and fsdp.is_sharded(self.model):
            wanted = Wanted(self._index.features, self._index.kept)
            trained = [jacobian(self.model, x[:0], wanted).partials]
        elif self.requirements and (x.is_meta or fsdp.in_process_group()):
            model = self.model
            trained = (
                [p.flatten() for p in model.parameters()] if isinstance(model, nn.Module) else ()
            )
        # Otherwise no parameter gets a gradient: a zero would start weight decay on an unused one.
        if not trained and not is_compiling():
            x = x.detach().requires_grad_()
        return ddp.averaged(self.model, zero_of([x, *trained]).to(self.mu.dtype))

    def step(self, found_inf: Tensor | None = None) -> bool:
        """Takes the dual step on this rank alone, and returns whether there was a pass to use."""
        recorded = self.accumulator.finalize()
        self.measure_loss_scale([])
        self.commit(found_inf)
        return recorded or not self.requirements

    def measure_loss_scale(self, param_groups: list[dict[str, Any]]) -> None:
        """During the first steps, adds the size of the task's gradient to the accumulator."""
        if self._steps_to_measure and self.requirements and not self._dual_lr:
            self._steps_to_measure -= 1
            own = self.model.parameters() if isinstance(self.model, nn.Module) else ()
            size = gradient_size(own, self.mu)
            if size is None:
                size = gradient_size((p for g in param_groups for p in g["params"]), self.mu)
            if size is not None:
                self.accumulator.note_loss_scale(size)

    def reset_parameters(self) -> None:
        """Returns to the state before the first step, with the same bounds and seed."""
        super().reset_parameters()
        self._steps_to_measure = _MEASURED_STEPS

    def _load_from_state_dict(self, *rest: Any) -> None:
        super()._load_from_state_dict(*rest)
        self._steps_to_measure = _MEASURED_STEPS

    def commit(self, found_inf: Tensor | None) -> None:
        """Takes the dual step on the finalized accumulator, and empties it."""
        if self._awaits_first_step:
            self._awaits_first_step = False
        if self.requirements:
            own: dict[str, Any] = self._buffers
            state = StepState(
                mu=own["mu"],
                first_mu=own["first_mu"],
                t=own["t"],
                violation_rate=own["violation_rate"],
                output_scale=self._kept_scale(),
                box=own["box"],
                counter=own["counter"],
                pinned=own["pinned"],
                free=self._free,
                outputs=self._outputs,
            )
            settings = StepSettings(self.alpha, self._dual_lr, self._t_given, self._t_lr)
            dual_step(self.accumulator, state, settings, found_inf)
            if self._index.outputs is not None:
                self.output_scale.index_copy_(1, self._index.outputs, state.output_scale)
        self.accumulator.mark_empty()

    @torch.compiler.disable
    def _follow(self, x: Tensor) -> None:
        """Moves the state after the model, which may have been moved or cast since."""
        check_placement(self.model, x)
        self._place(x.device, acc_dtype(x.dtype))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in _DERIVED:
            del state[name]
        if self.process_group is not False:  # a group belongs to its process
            state["process_group"] = None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._steps_to_measure = _MEASURED_STEPS
        self._register()

    def extra_repr(self) -> str:
        sources = self._source_names
        return f"constraints={len(self.requirements)}, alpha={self.alpha}, sources={sources}"
