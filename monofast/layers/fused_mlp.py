"""An `nn.Sequential` whose forward and backward passes are fused."""

from torch import Tensor, nn

from monofast import structure
from monofast.ops.chain import Chain
from monofast.ops.mlp import chain_mlp
from monofast.ops.reference import activate


class FusedMLP(nn.Sequential):
    """`nn.Sequential`, with the same constructor, results and `state_dict`.

    Each run of `Linear`, `ReLU` and `LeakyReLU` layers is one kernel call. Any other layer, a
    hooked one and active dropout run as usual between the runs.
    """

    def forward(self, input: Tensor) -> Tensor:
        if structure.has_global_hooks():
            return super().forward(input)
        layers = iter(structure.leaves(self))
        while True:
            parameters, slopes, other, problem = structure.read_run(layers, False)
            input = activate(input, slopes[0])
            if parameters:
                input = activate(chain_mlp(Chain(parameters, slopes[1:-1]), input), slopes[-1])
            if not problem:
                return input
            input = other(input)


structure.CONTAINERS.add(FusedMLP)
