"""Measures each case. What the report needs goes into pytest-benchmark's `extra_info`."""

from dataclasses import asdict

import torch

from bench import harness
from bench.workloads import WORKLOADS, Setup
from monofast._native import native

GEMM_SIZE = {"cpu": 1024, "cuda": 4096}


def test_case(benchmark, case, pytestconfig):
    torch.manual_seed(0)
    torch.compiler.reset()
    benchmark.group, threads = case.kind, torch.get_num_threads()
    with harness.thread_count(1 if case.one_thread else threads):
        benchmark.extra_info.update(measure(benchmark, case, pytestconfig.option.smoke))
    cpu = f"{native.instruction_set()}, {threads} thread{'s' * (threads > 1)}"
    benchmark.extra_info.update(
        asdict(case),
        name=case.name,
        smoke=pytestconfig.option.smoke,
        hardware=torch.cuda.get_device_name() if case.device == "cuda" else cpu,
        torch=str(torch.__version__),
    )


def measure(benchmark, case, smoke):
    setup = Setup(case, backend="aot_eager" if smoke else "inductor")
    workload = WORKLOADS[case.kind](setup)
    direct = {harness.OURS: workload.ours, **workload.baselines, **workload.references}
    timed = {n: harness.captured(c) if case.mode == "graph" else c for n, c in direct.items()}
    baselines = {name: timed[name] for name in workload.baselines}
    harness.check_agreement(timed[harness.OURS], baselines, harness.TOLERANCE[case.dtype])
    if benchmark.disabled:  # --benchmark-disable
        benchmark(workload.ours)
        return {}

    peak = {}
    for name, contender in direct.items():
        contender()  # a first call compiles and fills caches
        peak[name] = harness.peak_bytes(contender, case.device)
    weighed = [harness.OURS, *(target.over for target in case.targets if target.measure == "kept")]
    kept = {name: direct[name].kept_bytes() for name in weighed if len(weighed) > 1}

    size = 64 if smoke else GEMM_SIZE[case.device]
    gemms = harness.gemms(size, setup.like) if workload.flops else {}
    seconds = harness.interleave(benchmark, timed | gemms, case.device, once=smoke)
    rates = [2 * size**3 / min(seconds.pop(name)) for name in gemms]
    return {
        "gemm_rate": max(rates, default=None),
        "flops": workload.flops,
        "baselines": list(baselines),
        "seconds": seconds,
        "peak": peak,
        "kept": kept,
    }
