"""A constraint follows the module that is trained, or says that it cannot."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import monofast as mf

UNTRAINED = "does not train the model that a MonotoneConstraint holds"


class Network(nn.Module):
    def __init__(self, sign=1):
        super().__init__()
        self.body, self.head = nn.Linear(1, 1), nn.Sequential(nn.Linear(2, 1))
        nn.init.constant_(self.head[0].weight, sign / 2)

    def forward(self, x):
        return self.head(torch.cat([x[:, :1], self.body(x[:, 1:])], 1))


def train(model, constraint, steps=150, other=None, parameters=None):
    """Trains against the sign, and returns the slope that the model ends with."""
    inner = torch.optim.Adam(parameters or model.parameters(), 0.03)
    optimizers = [mf.PrimalDual(inner, constraint), *([other] if other else [])]
    for x in torch.rand(steps, 32, 2):
        for optimizer in optimizers:
            optimizer.zero_grad()
        (F.mse_loss(model(x), -x[:, :1]) + constraint(x)).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model(torch.tensor([[0.0, 0], [1, 0]])).diff(dim=0).item()


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def saving_the_head(peft):
    return peft.LoraConfig(target_modules=["body"], modules_to_save=["head"])


@pytest.mark.parametrize("then", ["nothing", "another adapter", "merge"])
@pytest.mark.parametrize("part", ["head", "head.0"])
def test_a_head_that_peft_copies_is_followed(peft, part, then):
    model = Network()
    constraint = mf.MonotoneConstraint(model.get_submodule(part), [1, 0])
    model = peft.get_peft_model(model, saving_the_head(peft))
    if then == "another adapter":
        model.add_adapter("other", saving_the_head(peft))
        model.set_adapter("other")
    elif then == "merge":
        model = model.merge_and_unload()
    assert train(model, constraint) > -0.1  # Without the constraint, the slope ends at -1.


def test_a_layer_that_lora_wraps_is_followed(peft):
    model = Network()
    layer = model.head[0]
    constraint = mf.MonotoneConstraint(layer, [1, 0])
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["head.0"]))
    assert constraint.model is model.head[0] is not layer
    assert train(adapted, constraint) > -0.1
    adapted.merge_and_unload()
    assert constraint.model is layer


def test_an_unrelated_replacement_raises_at_the_next_step():
    model = Network()
    constraint = mf.MonotoneConstraint(model.head, [1, 0])
    model.head = nn.Linear(2, 1)
    with pytest.raises(RuntimeError, match=UNTRAINED):
        train(model, constraint, 1)


def test_a_copy_of_the_parent_has_a_working_constraint_of_its_own():
    model = Network()
    model.constraint = mf.MonotoneConstraint(model.head, [1, 0])
    twin = copy.deepcopy(model)
    assert twin.constraint.model is twin.head
    assert train(twin, twin.constraint) > -0.1


@pytest.mark.parametrize("original", ["violating", "monotone", "frozen", "behind a function"])
def test_a_constraint_on_the_original_of_a_copy_raises(original):
    model = Network(1 if original == "monotone" else -1)
    twin = copy.deepcopy(model)
    model.requires_grad_(original != "frozen")
    held = (lambda x: model(x)) if original == "behind a function" else model
    with pytest.raises(RuntimeError, match=UNTRAINED):
        train(twin, mf.MonotoneConstraint(held, [1, 0]), 70)


@pytest.mark.parametrize("lr", [0, 0.03])
def test_another_optimizer_may_train_the_model(lr):
    model = Network()
    constraint = mf.MonotoneConstraint(model.head, [1, 0])
    other = torch.optim.Adam(model.head.parameters(), lr)
    assert train(model, constraint, other=other, parameters=model.body.parameters()) > -0.1


def test_a_frozen_model_that_meets_the_constraint_is_accepted():
    model = Network()
    constraint = mf.MonotoneConstraint(model.head.requires_grad_(False), [1, 0])
    assert train(model, constraint, 70, parameters=model.body.parameters()) == pytest.approx(0.5)
