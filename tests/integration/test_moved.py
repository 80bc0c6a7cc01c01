"""Pickles and state dicts of earlier releases still open."""

import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import monofast as mf
from monofast._moved import MOVED
from monofast.network.activations import make_activation

MODELS = ("switch", "switch_output", "layer", "fused")


def pickle_of(path, *arguments):
    """A pickle that names the class at `path`, or builds one as pickles build a named tuple."""
    module, _, name = path.rpartition(".")
    named = f"c{module}\n{name}\n".encode()
    if not arguments:
        return named + pickle.STOP
    return named + pickle.dumps(arguments, 2)[2:-1] + pickle.NEWOBJ + pickle.STOP


def test_the_table_holds_every_name_that_a_release_has_pickled():
    assert MOVED.keys() >= {
        *(f"monofast.audit.report.{name}" for name in ("AuditReport", "Counterexample", "Curves")),
        "monofast.functional.Path",
        "monofast.ops.switch_activation.Activation",
        "monofast.ops.switch_reference.Columns",
        "monofast.ops.table.Table",
        "monofast.spec.Constraint",
        "monofast.training.ledger.Ledger",
    }


@pytest.mark.parametrize("path", MOVED)
def test_an_old_name_leads_to_its_successor(path):
    assert pickle.loads(pickle_of(path)) is MOVED[path]
    assert callable(mf.audit)  # which was a package too
    assert importlib.util.find_spec(path.rpartition(".")[0]) is not None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_an_old_name_is_found_when_it_is_the_first_use_of_monofast():
    script = (
        "import os, pickle, sys, torch\n"
        f"for data in {[pickle_of(path) for path in MOVED]!r}:\n"
        "    if os.fork() == 0:\n"
        "        pickle.loads(data)\n"
        "        os._exit(not callable(sys.modules['monofast'].audit))\n"
        "    assert os.wait()[1] == 0, data\n"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        *((name, (name,)) for name in ("identity", "relu", "selu", "tanh", "sigmoid")),
        ("leaky_relu(0.2)", ("leaky_relu", 0.2)),
        ("elu(1.5)", ("elu", 1.5)),
        ("celu(0.25)", ("celu", 0.25)),
        ("softplus(3.0)", ("softplus", 3.0)),
    ],
)
def test_an_old_activation_keeps_its_setting(label, expected):
    data = pickle_of("monofast.ops.switch_activation.Activation", label, 0, (1.0, 0.0, 1.0))
    assert pickle.loads(data) == make_activation(*expected)


def test_old_named_tuples_keep_the_order_of_their_fields():
    requirement = pickle.loads(pickle_of("monofast.spec.Constraint", 2, 5, -1))
    assert (requirement.output, requirement.feature, requirement.sign) == (2, 5, -1)
    fields = {"signs": (1, 0), "rate": 5, "offset": -7, "constrained_scale": 9, "free_scale": 4}
    columns = pickle.loads(pickle_of("monofast.ops.switch_reference.Columns", *fields.values()))
    assert columns._asdict() == fields
    curves = pickle.loads(pickle_of("monofast.audit.report.Curves", "p", "v", "w"))
    assert (curves.positions, curves.values, curves.wrong) == ("p", "v", "w")


@pytest.fixture
def folder():
    """The files that commit 78d726f saved."""
    data = os.environ.get("MONOFAST_DATA")
    if not data or not (found := Path(data).resolve().parent / "saved").is_dir():
        pytest.skip("needs the folder `saved` beside $MONOFAST_DATA")
    return found


def built_from(saved):
    signs = saved["signs"]
    fused = mf.FusedMLP(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    constraint = mf.MonotoneConstraint(fused, signs)
    objects = {
        "switch": mf.SwitchMLP(signs, (8, 8)),
        "switch_output": mf.SwitchMLP(signs, (8,), activation="relu", switch="output"),
        "layer": mf.SwitchLinear(4, 1, activation="elu"),
        "fused": fused,
        "constraint": constraint,
        "optimizer": mf.PrimalDual(torch.optim.Adam(fused.parameters()), constraint),
    }
    assert objects.keys() == saved["states"].keys()
    for name, state in saved["states"].items():
        objects[name].load_state_dict(state)
    return objects


def train(model, optimizer, x, y, constraint=None):
    """Returns the loss before each of 20 steps."""
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        (loss if constraint is None else loss + constraint(x)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("file", ["states.pt", "objects.pt"])
def test_a_saved_file_opens_whole_and_trains_on(folder, file):
    saved = torch.load(folder / "states.pt", weights_only=True)
    is_whole = file == "objects.pt"
    objects = torch.load(folder / file, weights_only=False) if is_whole else built_from(saved)
    x, y, constraint, optimizer = (
        saved["x"],
        saved["y"],
        objects["constraint"],
        objects["optimizer"],
    )
    for name in MODELS:
        torch.testing.assert_close(objects[name](x), saved["outputs"][name])
    for name in ("mu", "t", "box"):
        assert torch.equal(getattr(constraint, name), saved[name]), name
    assert constraint.model is objects["fused"] and optimizer.constraints == (constraint,)

    for name in MODELS[:-1]:
        losses = train(objects[name], torch.optim.Adam(objects[name].parameters()), x, y)
        assert losses[-1] < losses[0], name
    losses = train(objects["fused"], optimizer, x, y, constraint)
    assert losses[-1] < losses[0]
    assert constraint.counter[1] == 50 and not torch.equal(constraint.mu, saved["mu"])
    assert {int(state["step"]) for state in optimizer.state.values()} == {50}

    again = pickle.dumps(objects, 2)  # this protocol writes each name out in full
    assert not [path for path in MOVED if pickle_of(path)[:-1] in again]
    torch.testing.assert_close(pickle.loads(again)["switch"](x), objects["switch"](x))
