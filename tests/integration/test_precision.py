"""Autocast, half-precision models and loss scaling."""

import pytest
import torch

from tests import backends
from tests.integration.subjects import (
    Training,
    assert_all_match,
    assert_identical,
    batches,
    both_routes,
    every_subject,
    outcome,
    twins,
)

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@every_subject
@halves
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast_with_float32_weights(name, dtype, bias, half_input):
    subject, exact = twins(name, bias=bias, draws_probes=False)
    x = subject.rows(40, dtype).to(dtype)
    with backends.assert_runs("cpu", subject.kernels):
        with torch.autocast("cpu", dtype):
            loss = subject(x if half_input else x.float())
        results = outcome(subject, loss)
    assert all(p.grad.dtype == torch.float32 for p in subject.parameters())
    keeps_precision = name.endswith("-fused")
    expected = outcome(exact.double(), exact(x.double()))
    assert_all_match(results, expected, torch.float32 if keeps_precision else dtype)


@every_subject
@halves
def test_a_half_precision_model(name, dtype):
    subject, exact = twins(name, draws_probes=False)
    subject.to(dtype), exact.to(dtype).double()
    x = subject.rows(40, dtype).to(dtype)
    with backends.assert_runs("cpu", subject.kernels):
        results = outcome(subject, subject(x))
    assert_all_match(results, outcome(exact, exact(x.double())), dtype)
    if (constraint := subject.constraint) is not None:
        assert constraint.mu.dtype == constraint.t.dtype == constraint.box.dtype == torch.float32


def scaled_step(training, scaler, x, unscale=False, overflow=False):
    training.model.zero_grad()  # and not the optimizer's, which would empty the accumulator too
    scaler.scale(training.loss(x)).backward()
    if overflow:
        training.model[0].weight.grad[0, 0] = torch.inf
    if unscale:
        scaler.unscale_(training.optimizer)
    scaler.step(training.optimizer)
    scaler.update()


@both_routes
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_loss_scaling_and_skipped_steps_leave_no_trace(route, fused, unscale):
    scaled, plain = Training(route, fused=fused), Training(route, fused=fused)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    for x in batches(4):
        before = scaled.state()
        for _ in range(2):
            scaled_step(scaled, scaler, 10 * x, unscale, overflow=True)
            assert_identical(scaled.state(), before)
        scaled_step(scaled, scaler, x, unscale)
        plain.step(x)
        assert_identical(scaled.state(), plain.state())  # the scales are powers of two


@both_routes
@pytest.mark.parametrize("fused", [False, True])
def test_float16_training_backs_off_from_a_real_overflow(route, fused):
    training, scaler = Training(route, fused=fused), torch.amp.GradScaler("cpu", 2.0**22)
    taken = 0
    for x in batches(16):
        scale = scaler.get_scale()
        with torch.autocast("cpu", torch.float16):
            loss = training.loss(x)
        training.optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(training.optimizer)
        scaler.update()
        taken += scaler.get_scale() == scale
    assert 0 < taken < 16 and training.constraint.counter[1] == 7 + taken
    assert all(tensor.isfinite().all() for tensor in training.state())
