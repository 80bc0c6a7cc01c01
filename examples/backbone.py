"""Trains a monotone head on a transformer, under autocast, torch.compile and DDP together.

    torchrun --standalone --nproc-per-node 2 examples/backbone.py

A listing's chance of a sale depends on its text, falls with its price and rises with its rating.
The synthetic data contradicts the price constraint: the most expensive listings sell a little
better than mid-priced ones.
"""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

import monofast as mf

VOCABULARY, LENGTH, WIDTH, BATCH = 20, 6, 16, 64
MONOTONE = {WIDTH: -1, WIDTH + 1: +1}  # price and rating, which follow the embedding's columns


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.head = mf.FusedMLP(
            nn.Linear(WIDTH + 2, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1)
        )

    def forward(self, tokens: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits, and the head's input, which the constraint needs."""
        joined = torch.cat([self.encoder(self.embed(tokens)).mean(1), features], 1)
        return self.head(joined)[:, 0], joined


def listings(count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Draws each listing's tokens, its price and rating, and its chance of a sale."""
    tokens = torch.randint(VOCABULARY, (count, LENGTH), device=device)
    features = torch.rand(count, 2, device=device)
    price, rating = features.T
    appeal = (tokens < VOCABULARY // 2).float().mean(1) - 0.5
    return tokens, features, (6 * appeal + 10 * (price - 0.65) ** 2 + 2 * rating - 2).sigmoid()


def train(
    device: torch.device, steps: int, compiler: str = "inductor"
) -> tuple[Model, mf.MonotoneConstraint]:
    """Trains the model. Call it on each rank of an initialised process group."""
    torch.manual_seed(dist.get_rank())
    model = Model().to(device)
    replica = DistributedDataParallel(model)
    # Only the head is probed, so the constraint costs the same on any backbone.
    constraint = mf.MonotoneConstraint(model.head, MONOTONE)
    optimizer = mf.PrimalDual(torch.optim.AdamW(model.parameters(), 1e-2, fused=True), constraint)

    @torch.compile(backend=compiler)
    def loss(tokens: Tensor, features: Tensor, chance: Tensor) -> Tensor:
        logits, joined = replica(tokens, features)
        return F.binary_cross_entropy_with_logits(logits, chance) + constraint(joined)

    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            value = loss(*listings(BATCH, device))
        value.backward()
        optimizer.step()
    return model, constraint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model, _ = train(device, steps)
    if dist.get_rank() == 0:
        with torch.no_grad():
            _, joined = model.eval()(*listings(2000, device)[:2])
        print(mf.audit(model.head, MONOTONE, joined))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
