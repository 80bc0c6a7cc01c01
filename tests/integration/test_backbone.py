"""examples/backbone.py: a monotone head under autocast, compile and DDP at once."""

from unittest import mock

import torch

from examples import backbone
from tests import oracle
from tests.integration.ranks import assert_same_on_all_ranks
from tests.integration.subjects import dual_state


def held_out(model):
    """The head's inputs, the mean error in the chance of a sale, and the worst violation rate."""
    tokens, features, chance = backbone.listings(2000, "cpu")
    with torch.no_grad():
        logits, joined = model(tokens, features)
    signs = [[backbone.MONOTONE.get(column, 0) for column in range(joined.shape[1])]]
    slopes = oracle.signed_partials(torch.nn.Sequential(*model.head), joined, signs)
    return joined, (logits.sigmoid() - chance).abs().mean(), (slopes <= 0).float().mean(0).max()


def train_and_check():
    cpu = torch.device("cpu")
    with mock.patch.object(backbone, "MONOTONE", {}):
        free, _ = backbone.train(cpu, 400, "eager")
    model, constraint = backbone.train(cpu, 400, "aot_eager")
    assert_same_on_all_ranks([*model.parameters(), *dual_state(constraint)])

    joined, error, rate = held_out(model)
    assert error < 0.05 and rate < 0.02 and held_out(free)[2] > 0.1
    # The box has followed the embedding: it holds today's rows, and little else.
    low, high = constraint.box
    assert ((low <= joined) & (joined <= high)).float().mean() > 0.99
    assert (high - low < 1.5 * (joined.amax(0) - joined.amin(0))).all()


def test_a_monotone_head_on_a_transformer(ranks):
    ranks.run(train_and_check)
