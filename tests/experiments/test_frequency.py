import json

import pytest
import torch

from bench.experiments import frequency
from bench.experiments.controllers import LinearDroop, StackedReLU
from bench.experiments.power_grid import PowerGrid, Trajectory


@pytest.fixture
def system(data):
    path = data / "ieee39_kron.json"
    if not path.exists():
        pytest.skip(f"{data} has no {path.name}")
    return path


def test_the_simulator_reproduces_the_published_droop_result(system):
    grid = PowerGrid.read(system, torch.float64)
    omega = grid.simulate(LinearDroop(grid), grid.test_disturbance()).omega
    assert omega.square().sum().item() == pytest.approx(0.0443297, abs=5e-8)


def test_the_cost_by_hand():
    omega = torch.tensor([[[1.0, -4]], [[-2, 3]]])
    assert Trajectory(omega, 10 * omega, omega).cost(0.5).item() == 2 + 4 + 0.5 * 100


def test_the_stacked_relu_controller_has_the_squared_slopes(system):
    controllers = StackedReLU(PowerGrid.read(system), units=2)
    controllers.root_slope.data[:] = torch.tensor([[1.0, 2], [3, 1]])[:, None]
    controllers.root_length.data.fill_(0.5)
    response = controllers.response(torch.tensor([[1.0], [0.125], [-1]]).expand(-1, 10))
    assert response[:, 0].tolist() == [0.25 + 4 * 0.75, 0.125, -(9 * 0.25 + 0.75)]


@pytest.mark.parametrize("method", frequency.TRAINED)
def test_actions_are_bounded_have_omegas_sign_and_match_their_table(system, method):
    grid = PowerGrid.read(system)
    controllers = frequency.train(grid, method, 0, frequency.Settings(4e-4, 3, 4))
    omega = torch.linspace(-0.3, 0.3, 1001)[:, None].expand(-1, grid.buses)
    actions = controllers(omega)
    assert (actions.abs() <= grid.max_action).all() and (actions * omega >= 0).all()
    assert not controllers(torch.zeros_like(omega)).any()
    error = controllers.tabulated()(omega) - actions
    assert error.abs().max() < 0.02 * actions.abs().max()


def test_the_quick_run(system, tmp_path, capsys):
    frequency.main([str(system.parent), "--quick", "--out", str(tmp_path)])
    _, *trained = json.loads((tmp_path / "frequency.json").read_text())
    assert [run["method"] for run in trained] == list(frequency.TRAINED)
    grid = PowerGrid.read(system)
    disturbance = grid.random_disturbance(8, torch.Generator().manual_seed(frequency.HELD_OUT_SEED))
    uncontrolled = grid.simulate(torch.zeros_like, disturbance).cost(0).item()
    assert all(run["held_out_cost"] < uncontrolled for run in trained)
    assert "| linear droop |" in capsys.readouterr().out
    assert len(list(tmp_path.glob("frequency_*.png"))) == 2
