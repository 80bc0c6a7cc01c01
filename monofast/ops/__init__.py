"""The ops on raw tensors, for callers who hold weights and no module."""

from monofast.ops.mlp.forward import fused_mlp
from monofast.ops.mlp.hinge import monotone_hinge
from monofast.ops.mlp.partials import input_partials
from monofast.ops.switch.linear import switch_linear

__all__ = ["fused_mlp", "input_partials", "monotone_hinge", "switch_linear"]
