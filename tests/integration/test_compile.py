"""`torch.compile`, the registered ops, and tensors that have no values."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import monofast as mf
from monofast._native import native
from monofast.ops.dual import fused, lagrangian, probes
from monofast.ops.mlp import forward, hinge, partials
from monofast.ops.switch import stack
from tests.integration.subjects import (
    CONSTRAINTS,
    SIGNS,
    Subject,
    Training,
    active_constraint,
    assert_all_match,
    batches,
    both_routes,
    every_subject,
    network,
    outcome,
    twins,
)


@every_subject
def test_one_whole_graph_serves_every_step_and_batch_size(name):
    subject, eager = twins(name)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(subject, backend=counter, fullgraph=True)
    for rows in (11, 11, 13, 40, 200, 13):
        x = subject.rows(rows)
        assert_all_match(outcome(subject, compiled(x)), outcome(eager, eager(x)))
    assert counter.frame_count == 2  # the first size, and then any size
    source = counter.graphs[-1].print_readable(print_output=False)
    needs_no_op = native is None or name in ("partials-autograd", "hinge-autograd")
    assert "torch.ops.monofast" in source or needs_no_op


@both_routes
def test_inductor_trains_as_eager_code_does(route):
    training, eager = Training(route, torch.optim.SGD), Training(route, torch.optim.SGD)
    for each in (training, eager):
        each.model = mf.FusedMLP(*each.model)
    training.loss = torch.compile(training.loss, fullgraph=True)
    for pair in batches(6).split(2):
        for each in (training, eager):
            each.optimizer.zero_grad()
            (each.loss(pair[0]) + 3 * each.loss(pair[1])).backward()
            each.optimizer.step()
    assert_all_match(training.state(), eager.state())


@pytest.mark.parametrize("name", [*CONSTRAINTS, "FusedMLP", "SwitchMLP"])
def test_compiled_under_autocast_and_for_evaluation(name):
    subject, eager = twins(name)
    compiled, x = torch.compile(subject, backend="aot_eager", fullgraph=True), subject.rows(20)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        evaluated = compiled(x)
    with torch.autocast("cpu", torch.bfloat16):
        losses = compiled(x), eager(x)
    assert torch.equal(evaluated, losses[0])
    assert_all_match(*map(outcome, (subject, eager), losses), torch.bfloat16)


def test_a_checkpoint_and_a_second_call_in_one_graph_are_each_counted_once():
    subject, eager = twins("constraint-fused")
    first, second = batches(2)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def loss():
        return checkpoint(subject, first, use_reentrant=False) + subject(second)

    assert_all_match(outcome(subject, loss()), outcome(eager, eager(first) + eager(second)))


def test_a_compiled_probe_sees_the_deployed_model():
    model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Tanh())
    x = torch.randn(9, 5)

    def loss(x):
        return mf.monotone_hinge(model, x, SIGNS, 1.0).sum(), model[1](model[0](x))

    expected = torch.autograd.grad(mf.monotone_hinge(model, x, SIGNS, 1.0).sum(), model[0].weight)
    value, _ = torch.compile(loss, backend="aot_eager", fullgraph=True)(x)
    assert_all_match(torch.autograd.grad(value, model[0].weight), expected)
    assert all(module.training for module in model) and model[1].num_batches_tracked == 1


@both_routes
@pytest.mark.parametrize("part", ["model", "layer", "in place"])
def test_a_compiled_model_is_probed_uncompiled(route, part):
    subject, eager = twins(f"constraint-{route}")
    model = subject.model
    if part == "model":
        model = torch.compile(model, backend="aot_eager")
    elif part == "layer":
        model = nn.Sequential(torch.compile(model, backend="aot_eager"))
    else:
        model.compile(backend="aot_eager")
    subject.constraint, x = active_constraint(model), subject.rows(9)
    if part != "layer":
        assert mf.which_path(model).fused == (route == "fused")
    assert_all_match(outcome(subject, subject(x)), outcome(eager, eager(x)))


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_whole_step_may_be_compiled_with_graph_breaks():
    training, eager = Training(optimizer=torch.optim.SGD), Training(optimizer=torch.optim.SGD)
    counter = CompileCounterWithBackend("aot_eager")
    step, frames = torch.compile(training.step, backend=counter), []
    for x in batches(5):
        step(x), eager.step(x)
        frames.append(counter.frame_count)
    assert_all_match(training.state(), eager.state())
    assert frames[1] == frames[-1]


@pytest.mark.parametrize("op", [mf.ops.input_partials, mf.ops.fused_mlp, mf.ops.monotone_hinge])
def test_one_frozen_layer_compiles(op):
    arguments = [torch.randn(4, 5), [torch.randn(2, 5)], None]
    arguments += [SIGNS] if op is mf.ops.monotone_hinge else []
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*arguments), op(*arguments))


@pytest.mark.parametrize(
    ("module", "op", "name"),
    [
        (partials, "partials_forward", "partials-fused"),
        (partials, "partials_backward", "partials-fused"),
        (hinge, "hinge_forward", "hinge-fused"),
        (fused, "lagrangian_forward", "constraint-fused"),
        (fused, "lagrangian_backward", "constraint-fused"),
        (probes, "draw_probes", "constraint-autograd"),
        (lagrangian, "lagrangian_term", "constraint-autograd"),
        (lagrangian, "record_pass", "constraint-autograd"),
        (forward, "mlp_forward", "FusedMLP"),
        (forward, "mlp_backward", "FusedMLP"),
        (stack, "switch_forward", "SwitchLinear"),
        (stack, "switch_backward", "SwitchLinear"),
        (stack, "switch_forward", "SwitchMLP"),
        (stack, "switch_backward", "SwitchMLP"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.kernels
def test_opcheck_on_the_arguments_of_a_real_call(module, op, name):
    subject = Subject(name, draws_probes=op == "draw_probes")
    with mock.patch.object(module, op, wraps=getattr(module, op)) as spy:
        subject(subject.rows(11)).backward()
    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, spy.call_args.args)
    torch.use_deterministic_algorithms(True)  # which fills the padding of a tape
    try:
        torch.library.opcheck(getattr(torch.ops.monofast, op).default, arguments)
    finally:
        torch.use_deterministic_algorithms(False)


@every_subject
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values(name, kind):
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        subject = Subject(name)
        loss = subject(torch.empty(6, len(SIGNS)))
        loss.backward()
        if subject.constraint is not None:
            assert subject.constraint.step()
    assert loss.shape == () and loss.is_meta == (kind == "meta")
    assert all(p.grad.shape == p.shape for p in subject.parameters())
    real = Subject(name)  # no stand-in has been cached
    assert real(real.rows(6)).isfinite()


@both_routes
def test_a_constraint_built_on_the_meta_device_follows_its_model(route):
    expected = Subject(f"constraint-{route}")
    with torch.device("meta"):
        subject = Subject(f"constraint-{route}")
    subject.to_empty(device="cpu").model.load_state_dict(expected.model.state_dict())
    x = expected.rows(9)
    assert_all_match(outcome(subject, subject(x)), outcome(expected, expected(x)))


def test_a_trace_of_the_term_is_right():
    constraint, (first, second) = active_constraint(network("fused")), batches(2)
    assert_all_match([make_fx(constraint)(first, None)(second, None)], [constraint(second)])


@pytest.mark.kernels  # without them, torch refuses the trace in its own words
@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
def test_torchscript_is_refused_a_trace_of_the_term():
    with pytest.raises(RuntimeError, match=r"torch\.jit"):
        torch.jit.trace(active_constraint(network("fused")), batches(1)[0])
