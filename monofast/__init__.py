"""Fused kernels for monotonic neural networks."""

import pkgutil

# Run from a checkout after `pip install .`, this folder hides the installed one, which alone
# holds the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from monofast import _moved, ops
from monofast.auditing import AuditReport, Counterexample, audit
from monofast.functional import ExecutionPath, input_partials, monotone_hinge, which_path
from monofast.layers.fused_mlp import FusedMLP
from monofast.layers.switch_linear import SwitchLinear
from monofast.layers.switch_mlp import SwitchMLP
from monofast.ops.switch.linear import switch_linear
from monofast.training.constraint import MonotoneConstraint
from monofast.training.optimizer import PrimalDual

__version__ = "0.2.0"

_moved.install()

__all__ = [
    "AuditReport",
    "Counterexample",
    "ExecutionPath",
    "FusedMLP",
    "MonotoneConstraint",
    "PrimalDual",
    "SwitchLinear",
    "SwitchMLP",
    "audit",
    "input_partials",
    "monotone_hinge",
    "ops",
    "switch_linear",
    "which_path",
]
