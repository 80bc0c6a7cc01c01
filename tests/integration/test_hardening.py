"""Threads, worker processes, long runs and a lack of memory."""

import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import monofast as mf
from tests import oracle
from tests.integration.subjects import (
    CONSTRAINTS,
    LAYERS,
    PENALTIES,
    ROOT,
    SIGNS,
    Subject,
    Training,
    assert_all_match,
    assert_identical,
    batches,
    both_routes,
    every_subject,
)


@pytest.fixture
def switch_interval():
    """Call it to set how long a thread may keep the GIL, for the rest of the test."""
    before = sys.getswitchinterval()
    yield sys.setswitchinterval
    sys.setswitchinterval(before)


def value_and_gradients(subject, x):
    loss = subject(x)
    return [loss.detach(), *torch.autograd.grad(loss, list(subject.parameters()))]


@every_subject
def test_threads_may_share_a_model(name, switch_interval):
    subject = Subject(name)
    if name.endswith("autograd"):  # which shows a probe whose mode another thread has restored
        subject.model.insert(2, nn.Dropout())
        subject.model[0].register_forward_hook(lambda _, x, y: time.sleep(len(y) % 3 * 1e-3))
    work = [torch.randn(rows, 5) for rows in range(1, 400, 10)]
    expected = [value_and_gradients(subject, x) for x in work]
    switch_interval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        assert_identical(pool.map(value_and_gradients, [subject] * len(work), work), expected)
    assert all(module.training for module in subject.modules())
    assert torch.backends.cuda.flash_sdp_enabled()


@both_routes
def test_threads_may_each_train_their_own_model(route):
    def train(training):
        for x in batches(20):
            training.step(x)
        return training.state()

    expected = train(Training(route))
    with ThreadPoolExecutor(3) as pool:
        assert_identical(pool.map(train, [Training(route) for _ in range(3)]), [expected] * 3)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("partials-fused", "partials_forward"),
        ("hinge-fused", "hinge_forward"),
        ("constraint-fused", "lagrangian_forward"),
        ("FusedMLP", "mlp_forward"),
        ("SwitchLinear", "switch_forward"),
    ],
)
@pytest.mark.kernels
def test_another_thread_runs_while_a_kernel_does(name, kernel, switch_interval, monkeypatch):
    subject, x = Subject(name), torch.randn(50000, 5)
    native, go, ran, overlapped = getattr(mf._native.native, kernel), threading.Lock(), [], []

    def watched(*arguments):
        go.release()
        for _ in range(1000):
            result = native(*arguments)
            if ran:
                break
        overlapped.append(bool(ran))
        return result

    monkeypatch.setattr(mf._native.native, kernel, watched)
    go.acquire()
    other = threading.Thread(target=lambda: ran.append(go.acquire()), daemon=True)
    other.start()
    switch_interval(1000)  # so that only a release of the GIL lets the other thread in
    subject(x)
    assert overlapped == [True]


class Computed(torch.utils.data.Dataset):
    def __init__(self):
        self.subjects = [Subject(name) for name in (*PENALTIES, *CONSTRAINTS, *LAYERS)]
        self.x = torch.randn(20000, 5)

    def __len__(self):
        return len(self.subjects)

    def __getitem__(self, index):
        return value_and_gradients(self.subjects[index], self.x)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_loader_workers_compute_what_their_parent_does(threads):
    threads(2)  # a child that used the parent's OpenMP team would hang
    data = Computed()
    expected = [data[index] for index in range(len(data))]
    loader = DataLoader(data, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert_all_match(loader, expected)


@pytest.mark.kernels
def test_100000_steps_leak_nothing_and_leave_the_multipliers_finite():
    process = pytest.importorskip("psutil").Process()
    model = oracle.mlp(5, 8, 1, kind=mf.FusedMLP)
    constraint = mf.MonotoneConstraint(model, SIGNS, n_probes=4)
    # A rate of 0 keeps the constraint violated throughout, which is the worst case for mu.
    optimizer = mf.PrimalDual(torch.optim.SGD(model[2:].parameters(), lr=0), constraint)
    switch, data, used = mf.SwitchLinear(1, 1), batches(100, 4).unbind(), []
    for steps in (2000, 98000):
        for step in range(steps):
            x = data[step % 100]
            loss = constraint(x)
            if step % 4 == 0:
                loss = loss + switch(model(x)).sum() + mf.monotone_hinge(model, x, SIGNS).sum()
            loss.backward()
            optimizer.step()
        gc.collect()
        used.append(process.memory_info().rss)
    assert used[1] - used[0] < 98000 * 8  # less than the smallest allocation, once in four steps
    assert constraint.counter[1] == 100000 and constraint.mu.max() > 1
    assert constraint.mu.isfinite().all() and constraint.t.isfinite().all()


def run_short_of_memory():
    """Raises the process's limit in small steps, so that one allocation after another fails."""
    import resource

    torch.set_num_threads(2)
    model = oracle.mlp(5, 1024, 1024, 1, kind=mf.FusedMLP)
    constraint, switch = mf.MonotoneConstraint(model, SIGNS), mf.SwitchLinear(1024, 512)
    x, hidden = torch.randn(96, 5), torch.randn(96, 1024)
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    raised = set()
    for call in (
        lambda: mf.monotone_hinge(model, x, SIGNS),
        lambda: mf.input_partials(model, x),
        lambda: constraint(x),
        lambda: model(x),
        lambda: switch(hidden),
    ):
        expected = call()
        expected.sum().backward()
        for spare in range(1 << 19, 1 << 28, 1 << 20):
            size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + spare, hard))
            try:
                (result := call()).sum().backward()
                break
            except (MemoryError, RuntimeError) as error:
                assert "alloc" in str(error)
                raised.add(type(error))
            finally:
                resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
        assert spare > 1 << 19 and torch.equal(result, expected)
    assert MemoryError in raised  # which is the kernels' own


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
@pytest.mark.kernels
def test_a_failed_allocation_is_an_exception():
    script = f"from {__name__} import run_short_of_memory; run_short_of_memory()"
    # Large blocks then always come from the system, and never from memory that malloc has kept.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)
