"""Signals during a long call of a CPU kernel."""

import contextlib
import signal
import threading
from unittest import mock

import pytest
import torch

import monofast as mf
from monofast.ops.backend.cpu import CpuEngine

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def kernels():
    with mock.patch.object(CpuEngine, "is_faster", lambda *_: True):
        yield


@contextlib.contextmanager
def signalled(handler, seconds):
    """Calls `handler` from a signal after this much CPU time, and at that interval."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def deep(width, depth, rows):
    """One weight used many times, which makes much work of little memory."""
    return torch.ones(rows, width), [torch.eye(width)] * depth


def long_call(name):
    """A call that would take many seconds."""
    if name == "mlp":
        return lambda: mf.ops.fused_mlp(*deep(16, 20_000, 400_000))
    if name == "partials":
        return lambda: mf.ops.input_partials(*deep(8, 20_000, 200_000))
    return lambda: mf.ops.monotone_hinge(*deep(128, 200, 20_000), None, [1] * 128)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["mlp", "partials", "hinge"])
def test_a_handlers_exception_ends_the_kernel(threads, name, count):
    threads(count)
    seen = []

    def handler(_, frame):
        # A kernel that let no handler run would show this frame once, as it returned.
        seen.append(frame.f_code.co_name)
        if seen[-2:] == ["launch", "launch"]:
            raise KeyboardInterrupt

    with torch.no_grad(), signalled(handler, 0.01), pytest.raises(KeyboardInterrupt):
        long_call(name)()
    x, weights = deep(16, 3, 5000)
    assert torch.equal(mf.ops.fused_mlp(x, weights), x)


@pytest.mark.parametrize("count", [1, 3])
def test_a_handler_that_returns_changes_no_bit_and_may_call_a_kernel(threads, count):
    threads(count)
    x, weight = torch.randn(4096, 1024), torch.randn(1024, 1024, requires_grad=True)

    def call():
        y = mf.switch_linear(x, weight)
        return y, *torch.autograd.grad(y, weight, y)

    expected, inside = call(), []

    def handler(_, frame):
        if frame.f_code.co_name == "launch" and not inside:
            inside.append(None)
            inside[0] = mf.switch_linear(x[:300], weight.detach())

    with signalled(handler, 0.01):
        while not inside:
            assert all(map(torch.equal, call(), expected))
    assert torch.equal(inside[0], expected[0][:300])


def test_a_kernel_on_another_thread_runs_to_its_end():
    x, weights = deep(64, 200, 20_000)
    results = []
    worker = threading.Thread(target=lambda: results.append(mf.ops.fused_mlp(x, weights)))
    with signalled(lambda *_: None, 0.01):
        worker.start()
        worker.join()
    assert torch.equal(results[0], x)
