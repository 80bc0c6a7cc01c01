"""The networks that the experiments compare with ours."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import monofast as mf


def relu_layers(*widths: int) -> list[nn.Module]:
    """Linear layers with a ReLU between each two."""
    return [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())][:-1]


def fused_mlp(*widths: int) -> nn.Module:
    return mf.FusedMLP(*relu_layers(*widths))


class TwoBranches(nn.Module):
    """Joins a branch on the constrained features, made increasing, and one on the free features."""

    def __init__(
        self, signs: Sequence[int], constrained: nn.Module, free: nn.Module, head: nn.Module
    ) -> None:
        super().__init__()
        self.constrained, self.free, self.head = constrained, free, head
        all_signs = torch.tensor(signs)
        self.constrained_columns = all_signs.nonzero().flatten()
        self.free_columns = (all_signs == 0).nonzero().flatten()
        self.directions = all_signs[self.constrained_columns].float()

    def forward(self, x: Tensor) -> Tensor:
        increasing = x.index_select(1, self.constrained_columns) * self.directions
        free = x.index_select(1, self.free_columns)
        return self.head(torch.cat([self.constrained(increasing), self.free(free)], dim=1))


def paper_network(signs: Sequence[int], first: tuple[int, int], hidden: Sequence[int]) -> nn.Module:
    """The primal-dual paper's `(a, b)-c-d-1`, whose first layer is block diagonal."""
    free = signs.count(0)
    return TwoBranches(
        signs,
        nn.Linear(len(signs) - free, first[0]),
        nn.Linear(free, first[1]),
        nn.Sequential(nn.ReLU(), *relu_layers(sum(first), *hidden, 1)),
    )


class PublishedSwitch(nn.Linear):
    """Algorithm 1 of Sartor, Sinigaglia and Susto, as printed; a first layer has no activation."""

    def __init__(self, in_features: int, out_features: int, first: bool) -> None:
        super().__init__(in_features, out_features)
        self.activation = nn.Identity() if first else nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        positive = F.linear(self.activation(x), self.weight.clamp(min=0))
        negative = F.linear(self.activation(-x), self.weight.clamp(max=0))
        return positive + negative + self.bias


def published_switch_network(signs: Sequence[int], hidden: Sequence[int]) -> nn.Module:
    """Those layers, fed the constrained features and a plain MLP's embedding of the others."""
    free, embedded = signs.count(0), hidden[0] // 2
    widths = [len(signs) - free + embedded, *hidden, 1]
    layers = [PublishedSwitch(*sizes, first=i == 0) for i, sizes in enumerate(pairwise(widths))]
    embedding = nn.Sequential(*relu_layers(free, hidden[0], embedded), nn.ReLU())
    return TwoBranches(signs, nn.Identity(), embedding, nn.Sequential(*layers))


def mononet_network(signs: Sequence[int]) -> nn.Module:
    """The layers and sizes that mononet's README gives for mixed features."""
    from mononet.torch import MonoLinear, MonoResidual

    free = signs.count(0)
    head = nn.Sequential(
        MonoLinear(len(signs) - free + 8, 64, activation="elu"),
        *(MonoResidual(64, 64, activation="elu") for _ in range(2)),
        MonoLinear(64, 1),
    )
    embedding = nn.Sequential(*relu_layers(free, 16, 8), nn.ReLU())
    return TwoBranches(signs, nn.Identity(), embedding, head)
