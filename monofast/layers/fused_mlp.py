"""An `nn.Sequential` whose forward and backward passes are fused."""

from torch import Tensor, nn

from monofast import structure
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
        run = structure.Run()
        for layer in structure.leaves(self):
            if run.append(layer, deployed=False) is not None:
                input = layer(_apply(run, input))
                run = structure.Run()
        return _apply(run, input)


def _apply(run: structure.Run, x: Tensor) -> Tensor:
    x = activate(x, run.slopes[0])
    return activate(chain_mlp(run.chain(), x), run.slopes[-1]) if run.weights else x


structure.CONTAINERS.add(FusedMLP)
