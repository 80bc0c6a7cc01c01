"""Streams, graphs, devices and sizes that only a real GPU has."""

import pytest
import torch

import monofast as mf
from tests import oracle
from tests.cuda.training import Trainer

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]


def adam_trainer(**options):
    return Trainer("cuda", optimizer=torch.optim.Adam, fused=True, capturable=True, **options)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_side_stream_orders_every_kernel():
    expected = adam_trainer().state_after(3)
    trainer, stream = adam_trainer(), torch.cuda.Stream()
    x = trainer.x.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        trainer.step()  # the first step may wait for the device
        for _ in range(2):
            # A kernel on any other stream would run during the sleep, and read NaN.
            trainer.x.fill_(torch.nan)
            torch.cuda._sleep(100_000_000)
            trainer.x.copy_(x)
            trainer.step()
        assert_identical(trainer.state(), expected)


def test_a_step_does_not_synchronise():
    trainer = adam_trainer()
    trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.state()["counter"][1] == 2


@pytest.mark.parametrize("rows", [100, 50_000])
def test_a_captured_step_replays_as_the_eager_one_runs(rows):
    expected = adam_trainer(rows=rows).state_after(5)
    trainer, stream, graph = adam_trainer(rows=rows), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        trainer.step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        trainer.step()
    for _ in range(4):
        graph.replay()
    assert_identical(trainer.state(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    assert_identical(Trainer("cuda:1").state_after(2), Trainer("cuda:0").state_after(2))
    assert torch.cuda.current_device() == 0


def test_more_elements_than_an_int_can_count():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    model = oracle.mlp(64, 16, 1, kind=mf.FusedMLP).to("cuda", torch.bfloat16)
    layer = mf.SwitchLinear(64, 64, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(2**25 + 100, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    tail = x[-100:].detach().requires_grad_()
    assert torch.equal(mf.input_partials(model, x)[-100:], mf.input_partials(model, tail))
    for function in (model, layer):
        results = []
        for rows in (x, tail):
            y = function(rows)
            results.append([t[-100:].clone() for t in (y, *torch.autograd.grad(y, rows, y))])
        assert_identical(*results)
