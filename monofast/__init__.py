"""Fused kernels for monotonic neural networks.

Monotone means non-decreasing or non-increasing, so a flat region is no violation. The examples
assume `import torch`, `from torch import nn` and `import monofast as mf`.

Every function takes the argument `monotone` in any of these forms, in which arrays and tensors work
like lists:

- `[1, 0, 0, -1]`: one sign per feature, for every output. A feature of sign 0 is free.
- `{0: +1, 3: -1}`: a dict from index to sign, for every output.
- `{"income": +1}`: a dict from name to sign, together with `feature_names=`.
- `[[1, 0], [0, -1]]`: a matrix `[outputs, features]`, with a row of signs for each output.

Each sign that is not 0 is one constraint. Constraints are ordered by output and then by feature.

These conventions hold throughout:

- The last dimension of `x` holds the features, and an output of shape `[rows]` is one output.
- A module is differentiated as it will be deployed, with dropout off and batch norm on its running
  statistics, which are never altered. Any other callable is evaluated as it is.
- The derivatives of ReLU and of the hinge at 0 are 0, as in PyTorch.
- float32, float64, bfloat16 and float16 all work. Half precision is summed in float32.
- The same input gives the same bits on the same machine and number of threads.
"""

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
