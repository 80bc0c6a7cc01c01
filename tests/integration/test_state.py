"""Averaging, casting and sharing a model's state, and opening that of an earlier release."""

import copy
import io
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import monofast as mf
from tests.integration.holder import BOUNDS, LAYERS, assert_same_state, holder, loss_of, train

VERSION_1 = Path(__file__).with_name("modules_v1.pt")
"""A trained `holder()` and its state dict from before layers had records. Never write it again."""

AVERAGES = {
    "swa": {},
    "swa function": {"avg_fn": swa_utils.get_swa_avg_fn()},
    # In float32, these weights add up to less than 1.
    "low sum": {"avg_fn": lambda old, new, _: (0.5 - 2**-24) * old + 0.5 * new},
    **{f"ema {d}": {"avg_fn": swa_utils.get_ema_avg_fn(d)} for d in (0.9, 0.999)},
    **{f"multi {d}": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(d)} for d in (0.3, 0.999)},
}


def assert_usable(constraint, seed=63):
    assert constraint.constrained.tolist() == [[0, 0, 1], [0, 2, -1]]
    assert constraint.source_kinds.tolist() == [0, 1, 2]
    assert constraint.format_version == holder().constraint.format_version
    assert constraint.pinned.tolist() == [0, 0, 1] and constraint.counter[0].item() == seed
    assert torch.equal(constraint.box[:, 2], torch.tensor(BOUNDS))
    assert not constraint.box.isnan().any()


def averaged(kind, seed=63):
    model = holder(seed=seed)
    average = swa_utils.AveragedModel(model, use_buffers=True, **AVERAGES[kind])
    for _ in range(4):  # the first update sees an empty box
        average.update_parameters(model)
        train(model, 1)
    return average.module


def reloaded(model):
    twin = holder(seed=0)
    twin.load_state_dict(model.state_dict())
    return twin


@pytest.mark.parametrize("kind", AVERAGES)
@pytest.mark.parametrize("seed", [63, 123456789, 2**63 - 1])
@pytest.mark.parametrize("use", [lambda model: model, reloaded, copy.deepcopy])
def test_an_average_over_buffers_saves_loads_and_trains(kind, seed, use):
    model = use(averaged(kind, seed))
    assert_usable(model.constraint, seed)
    assert train(model).constraint.box.isfinite().all()


@pytest.mark.parametrize("kind", AVERAGES)
def test_an_average_can_be_called_or_copied_at_once(kind):
    assert loss_of(averaged(kind), torch.randn(5, 3)).isfinite()
    model = holder()
    for own, average in zip(model.buffers(), averaged(kind).buffers(), strict=True):
        own.data.copy_(average.data)
    assert_usable(model.constraint)


def test_an_average_through_data_saves():
    model = holder()
    for buffer in model.buffers():
        buffer.data.copy_(
            buffer.data.lerp(buffer, 0.1) if buffer.is_floating_point() else buffer * 0.9999
        )
    assert_usable(reloaded(model).constraint)


@pytest.mark.parametrize("kind", ["swa", "low sum"])
def test_lightning_averages_and_resumes(kind, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = holder()

        def training_step(self, x):
            # Empty batches at first, so that the average starts with an empty box.
            rows = x if self.global_step > 1 else x[:0]
            return self.model.net(x).square().mean() + self.model.constraint(rows)

        def validation_step(self, x):
            assert loss_of(self.model, x).isfinite()

        def configure_optimizers(self):
            return mf.PrimalDual(torch.optim.SGD(self.parameters(), 0.01), self.model.constraint)

    path, rows = None, torch.utils.data.DataLoader(torch.randn(32, 3), 8)
    for epochs in (1, 2):
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            callbacks=lightning.pytorch.callbacks.WeightAveraging(**AVERAGES[kind]),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the steps without rows, and Lightning's advice
            trainer.fit(module := Module(), rows, rows, ckpt_path=path)
        assert_usable(module.model.constraint)
        trainer.save_checkpoint(path := tmp_path / "last.ckpt")


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: (a + b) / 2,
        lambda a, b: 0.999 * a + 0.0009 * b,
        lambda a, b: a.float().lerp(b.float(), 0.1),
        lambda a, b: b.half(),
        lambda a, b: b.bfloat16(),
    ],
)
@pytest.mark.parametrize("assign", [False, True])
def test_an_averaged_or_cast_state_dict_loads(combine, assign):
    first, second = holder().state_dict(), train(holder()).state_dict()
    model = holder()
    model.load_state_dict({key: combine(first[key], second[key]) for key in first}, assign=assign)
    constraint = train(model.float()).constraint
    assert constraint.counter.dtype == torch.int64 and constraint.counter[0] == 63
    assert constraint.pinned.tolist() == [0, 0, 1] and constraint.box.isfinite().all()


def test_bounds_and_seed_come_from_the_checkpoint():
    net = nn.Linear(2, 1)
    saved = mf.MonotoneConstraint(net, [1, 0], bounds={1: (0, 1)}, seed=0)
    saved.box[:, 0] = torch.tensor([0, 1])
    constraint = mf.MonotoneConstraint(net, [1, 0], bounds=(0, 1), seed=1)
    constraint.load_state_dict(saved.state_dict())
    assert_same_state(constraint, saved)
    assert_same_state(copy.deepcopy(constraint), saved)


def test_a_checkpoint_read_in_place_is_checked_too():
    constraint, other = holder().constraint, holder(signs=[-1, 0, 1]).constraint
    state = constraint.state_dict()
    for key, value in other.state_dict().items():
        state[key].copy_(value)
    with pytest.raises(ValueError, match="other constraints"):
        constraint.load_state_dict(state)


def test_share_memory_shares_every_buffer_for_good():
    model = holder().share_memory()
    train(model).load_state_dict(holder().state_dict())
    assert all(buffer.is_shared() for buffer in model.float().buffers())


def test_casts_reach_a_constraints_children_and_spare_its_integers():
    constraint = holder().constraint
    constraint.child = nn.Linear(2, 2)
    constraint.type(torch.float16)
    assert constraint.child.weight.dtype == torch.float16 and constraint.mu.dtype == torch.float32
    assert_usable(constraint)


def test_a_copy_made_in_inference_mode_trains():
    model = holder()
    with torch.inference_mode():
        constraint = copy.deepcopy(model.constraint)
    constraint.load_state_dict(model.constraint.state_dict())
    assert_usable(constraint)


@pytest.mark.parametrize("form", ["state", "model"])
def test_what_version_1_saved_opens_saves_again_and_trains(form):
    saved = torch.load(VERSION_1, weights_only=False)
    model, mu = saved["model"], saved["state"]["constraint.mu"].clone()
    if form == "state":
        (model := holder(seed=0)).load_state_dict(saved["state"])
    torch.save(model, file := io.BytesIO())
    for each in (
        model,
        reloaded(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        for name in LAYERS:
            torch.testing.assert_close(each[name](saved["x"]), saved["outputs"][name])
        assert torch.equal(each.constraint.mu, mu)
        assert_usable(each.constraint)
        assert train(each).constraint.counter[1] == 6
