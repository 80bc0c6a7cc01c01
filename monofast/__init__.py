"""Fused kernels for monotonic neural networks."""

import pkgutil

# Run from a checkout after `pip install .`, this folder hides the installed one, which alone
# holds the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from monofast import ops
from monofast.functional import input_partials, monotone_hinge, which_path
from monofast.layers.fused_mlp import FusedMLP
from monofast.layers.switch_linear import SwitchLinear
from monofast.layers.switch_mlp import SwitchMLP
from monofast.ops.switch import switch_linear

__all__ = [
    "FusedMLP",
    "SwitchLinear",
    "SwitchMLP",
    "input_partials",
    "monotone_hinge",
    "ops",
    "switch_linear",
    "which_path",
]
