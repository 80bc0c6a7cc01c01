import math
import re
import subprocess
import sys

import pytest
import torch

import monofast as mf
from monofast import demo


def test_the_surface_by_hand():
    heights = demo.surface(torch.tensor([[0.0, 0], [1, 1]]), a=0.3, b=0.6, c=1).flatten()
    top = 0.3 * math.sin(math.pi / 25) + 0.6 / 8 + math.e + 1
    assert heights.tolist() == pytest.approx([1 - 0.6 / 8, top])
    assert mf.audit(demo.surface, demo.MONOTONE, demo.grid(11))


def test_the_autograd_baseline_enforces_the_constraint_too():
    x = torch.rand(64, 2)
    model = torch.nn.Sequential(*demo.network(8))
    step = demo.autograd_step(model, x, -x.sum(1, keepdim=True))
    for _ in range(300):
        step()
    assert mf.input_partials(model, x).mean() > -0.1  # the targets' slope is -1


def test_the_command_reports_fit_violations_backend_and_time():
    done = subprocess.run(
        [sys.executable, "-m", "monofast.demo"], capture_output=True, check=True, errors="replace"
    )
    rows = re.findall(r"^(?:unconstrained|monofast) +(\S+) +(\S+)%$", done.stdout, re.MULTILINE)
    (free_error, free_rate), (error, rate) = (map(float, row) for row in rows)
    assert rate <= 1 and rate < free_rate
    assert error < min(1.2 * free_error, demo.NOISE**2 / 5)
    assert f"backend: {mf.which_path(demo.network()).backend}," in done.stdout
    assert re.search(r"step: \d+ us, against \d+ us with autograd", done.stdout)
    assert f"{demo.STEPS}/{demo.STEPS}" in done.stderr
