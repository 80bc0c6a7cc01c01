"""Checkpoints, copies and exported models."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import monofast as mf
from tests import oracle
from tests.integration.subjects import (
    ROOT,
    ROUTES,
    SIGNS,
    Subject,
    Training,
    assert_all_match,
    assert_identical,
    batches,
    dual_state,
    every_subject,
    outcome,
)

VERSION_1 = Path(__file__).with_name("checkpoint_v1.pt")
"""`save(Training())` after three steps, by format version 1. It is never to be written again."""


def save(training, path):
    torch.save([training.model.state_dict(), training.optimizer.state_dict()], path)


def load(route, path):
    training = Training(route)
    model, optimizer = torch.load(path, weights_only=True)
    training.model.load_state_dict(model), training.optimizer.load_state_dict(optimizer)
    return training


def continue_from(folder):
    torch.set_num_threads(1)
    for route in ROUTES:
        training = load(route, Path(folder, route))
        for x in batches(200)[100:]:
            training.step(x)
        save(training, Path(folder, route))


def test_a_new_process_resumes_bit_for_bit(tmp_path):
    uninterrupted = {route: Training(route) for route in ROUTES}
    for route, training in uninterrupted.items():
        for step, x in enumerate(batches(200)):
            if step == 100:
                save(training, tmp_path / route)
            training.step(x)
    script = f"from {__name__} import continue_from; continue_from({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    for route, training in uninterrupted.items():
        assert_identical(load(route, tmp_path / route).state(), training.state())


def test_a_version_1_checkpoint_loads_and_trains():
    training = load("fused", VERSION_1)
    (saved,) = torch.load(VERSION_1, weights_only=True)[1]["param_groups"][0][
        "monofast_constraints"
    ]
    assert saved["format_version"] == 1 and saved["counter"].tolist() == [0, 10]
    del saved["format_version"]
    assert (training.constraint.violation_rate == 1).all()  # unknown, so the worst
    for name, tensor in saved.items():
        assert torch.equal(training.constraint.get_buffer(name), tensor)
    training.step(batches(1)[0])
    assert training.constraint.counter[1] == 11
    assert training.constraint.mu.flatten().tolist() == pytest.approx(
        saved["mu"].flatten().tolist(), rel=0.5
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved[0]["format_version"].fill_(99), "format version 99"),
        (lambda saved: saved[0]["constrained"][0, 2].neg_(), "other constraints: its constrained"),
        (lambda saved: saved[0]["source_kinds"].fill_(0), "other constraints: its source_kinds"),
        (lambda saved: saved[0].update(box=torch.zeros(2, 6)), "other constraints: its box"),
        (lambda saved: saved[0].pop("t"), "missing or unknown constraint keys"),
        (lambda saved: saved.append(saved[0]), "holds 2 constraints"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_whole(spoil, message):
    training, (_, state) = Training(), torch.load(VERSION_1, weights_only=True)
    before = training.state()
    spoil(state["param_groups"][0]["monofast_constraints"])
    with pytest.raises(ValueError, match=message):
        training.optimizer.load_state_dict(state)
    assert_identical(training.state(), before)
    assert not training.optimizer.state


def through_safetensors(subject, name):
    safetensors = pytest.importorskip("safetensors.torch")
    twin = Subject(name)
    twin.load_state_dict(safetensors.load(safetensors.save(subject.state_dict())))
    return twin


def by_assignment(subject, name):
    with torch.device("meta"):
        twin = Subject(name)
    twin.load_state_dict(copy.deepcopy(subject.state_dict()), assign=True)
    return twin


COPIES = {
    "deepcopy": lambda subject, _: copy.deepcopy(subject),
    "pickle": lambda subject, _: pickle.loads(pickle.dumps(subject)),
    "safetensors": through_safetensors,
    "assignment": by_assignment,
}


@every_subject
@pytest.mark.parametrize("way", COPIES)
def test_a_copy_goes_on_as_the_original_does(name, way):
    subject = Subject(name)
    x = subject.rows(9)
    outcome(subject, subject(x))
    twin = COPIES[way](subject, name)
    assert_identical(outcome(twin, twin(x)), outcome(subject, subject(x)))


class SelfConstrained(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = oracle.mlp(len(SIGNS), 8, 1)
        self.constraint = mf.MonotoneConstraint(self, SIGNS)

    def forward(self, x):
        return self.net(x)


@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
def test_a_model_that_holds_a_constraint_on_itself_is_copied_with_it(way):
    model, (x,) = SelfConstrained(), batches(1)
    model.constraint.mu.fill_(1)
    twin = COPIES[way](model, None)
    assert twin.constraint.model is twin
    assert torch.equal(twin.constraint(x), model.constraint(x)) and twin.constraint(x) > 0


def test_an_assigned_state_keeps_the_precision_of_the_constraint():
    training = Training()
    halved = {
        name: tensor.bfloat16() if tensor.is_floating_point() else tensor
        for name, tensor in training.constraint.state_dict().items()
    }
    training.constraint.load_state_dict(halved, assign=True)
    training.step(batches(1)[0])
    assert all(tensor.dtype == torch.float32 for tensor in dual_state(training.constraint)[:4])


@pytest.fixture(params=["FusedMLP", "SwitchMLP"])
def deployed(request):
    if request.param == "SwitchMLP":
        return mf.SwitchMLP(SIGNS, (8, 8), 2).eval()
    layers = oracle.mlp(5, 8, 8, 2, slopes=(0.1, 0))
    return mf.FusedMLP(*layers[:2], nn.Dropout(), *layers[2:], nn.Sigmoid()).eval()


ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_standard_ops(deployed, strict):
    program = torch.export.export(
        deployed, (batches(1)[0],), dynamic_shapes=ANY_BATCH, strict=strict
    )
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(call, "namespace", call) for call in calls} == {"aten"}
    x = torch.randn(33, 5)
    assert_all_match([program.module()(x)], [deployed(x)])


def test_onnxruntime_serves_an_exported_model(deployed):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(deployed, (batches(1)[0],), dynamic_shapes=ANY_BATCH, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = runtime.InferenceSession(
        program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    x = torch.randn(33, 5)
    (served,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_all_match([torch.from_numpy(served)], [deployed(x)])
