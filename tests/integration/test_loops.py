"""The habits of training loops, and the frameworks that run them."""

import pytest
import torch
from torch import nn

import monofast as mf
from tests.integration.subjects import (
    Training,
    active_constraint,
    assert_all_match,
    assert_identical,
    batches,
    both_routes,
    dual_state,
    network,
)

F64 = torch.float64


@both_routes
def test_accumulated_micro_batches_are_one_batch(route):
    accumulated, whole = Training(route, dtype=F64), Training(route, dtype=F64)
    for x in batches(3, dtype=F64):
        accumulated.optimizer.zero_grad()
        for rows in x.split([2, 7, 3]):
            (accumulated.loss(rows, probes=rows) * len(rows) / len(x)).backward()
        accumulated.optimizer.step()
        whole.step(x, probes=x)
    assert_all_match(accumulated.state(), whole.state(), F64)


def test_clipping_acts_on_the_weights_and_not_on_the_multipliers():
    clipped, free = (Training(optimizer=torch.optim.SGD, lr=1, dtype=F64) for _ in range(2))
    x, before = batches(1, dtype=F64)[0], nn.utils.parameters_to_vector(free.model.parameters())
    clipped.loss(x).backward()
    nn.utils.clip_grad_norm_(clipped.model.parameters(), 1e-3)
    clipped.optimizer.step(), free.step(x)
    moved = nn.utils.parameters_to_vector(clipped.model.parameters()) - before
    assert moved.norm().item() == pytest.approx(1e-3, rel=1e-5)
    assert_identical(dual_state(clipped.constraint), dual_state(free.constraint))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduled", ["wrapper", "inner"])
def test_a_scheduler_and_parameter_groups_act_as_without_the_wrapper(scheduled):
    results = []
    for wraps in (True, False):
        training = Training()
        inner = torch.optim.AdamW(training.model[0].parameters())
        optimizer = mf.PrimalDual(inner, training.constraint) if wraps else inner
        optimizer.add_param_group({"params": training.model[2:].parameters(), "weight_decay": 0.5})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer if scheduled == "wrapper" else inner, [0.1, 0.01], total_steps=8
        )
        for x in batches(6):
            optimizer.zero_grad(set_to_none=False)
            training.loss(x).backward()
            optimizer.step(), scheduler.step()
            if not wraps:
                training.constraint.step()
        results.append(training.state())
    assert_identical(*results)


def test_a_closure_may_zero_between_the_passes_and_complete_an_accumulation():
    closed, plain = Training(), Training()
    for first, second in batches(6).split(2):
        loss = closed.loss(first)
        closed.optimizer.zero_grad()
        loss.backward()
        assert closed.optimizer.step(lambda x=second: closed.loss(x).backward() or 5) == 5
        plain.optimizer.zero_grad()
        plain.loss(first).backward(), plain.loss(second).backward()
        plain.optimizer.step()
    assert_identical(closed.state(), plain.state())


@both_routes
@pytest.mark.parametrize("zeroed", ["optimizer", "model"])
def test_of_several_evaluations_the_last_moves_the_multipliers(route, zeroed):
    training = Training(route, torch.optim.LBFGS, lr=1, max_iter=4, line_search_fn="strong_wolfe")
    x, points = batches(1)[0], []

    def closure():
        getattr(training, zeroed).zero_grad()
        points.append(nn.utils.parameters_to_vector(training.model.parameters()).detach())
        loss = training.loss(x)
        loss.backward()
        return loss

    training.optimizer.step(closure)
    last = Training(route)
    nn.utils.vector_to_parameters(points[-1], last.model.parameters())
    last.step(x)
    assert len(points) > 3
    assert_identical(dual_state(training.constraint), dual_state(last.constraint))


def two_models_and_one_optimizer():
    torch.manual_seed(0)
    models = nn.ModuleList([network("fused"), network("autograd")])
    constraints = [active_constraint(model, alpha=0.2 * i) for i, model in enumerate(models)]
    return constraints, mf.PrimalDual(torch.optim.Adam(models.parameters()), *constraints)


def test_several_constraints_on_one_optimizer_train_as_each_does_alone():
    (together, optimizer), (apart, _) = (two_models_and_one_optimizer() for _ in range(2))
    own = [mf.PrimalDual(torch.optim.Adam(c.model.parameters()), c) for c in apart]
    for x in batches(4):
        for each in (optimizer, *own):
            each.zero_grad()
            sum(constraint(x) for constraint in each.constraints).backward()
            each.step()
    for first, second in zip(together, apart, strict=True):
        assert_identical(*([*dual_state(c), *c.model.parameters()] for c in (first, second)))


@pytest.mark.parametrize("forgotten", ["to call", "to add"])
def test_one_forgotten_constraint_among_several_draws_a_warning(forgotten):
    (used, unused), optimizer = two_models_and_one_optimizer()
    x, before = batches(1)[0], dual_state(unused)
    used(x).backward()
    if forgotten == "to add":
        unused(x)
    with pytest.warns(UserWarning, match="no backward pass through a constraint") as caught:
        optimizer.step()
    assert caught[0].filename == __file__
    assert_identical(dual_state(unused), before)


def trained_by_hand(data):
    """Pairs of micro-batches, clipped, under bfloat16 autocast and a scheduler."""
    training = Training()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.5)
    for pair in data.split(2):
        training.optimizer.zero_grad()
        for x in pair:
            with torch.autocast("cpu", torch.bfloat16):
                loss = training.loss(x)
            (loss / 2).backward()
        nn.utils.clip_grad_norm_(training.model.parameters(), 0.5)
        training.optimizer.step(), scheduler.step()
    return training.state()


def test_lightning_trains_and_resumes_as_a_plain_loop_does(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.run = Training()
            self.model, self.constraint = self.run.model, self.run.constraint

        def training_step(self, x):
            return self.run.loss(x)

        def validation_step(self, x):
            self.run.loss(3 * x)

        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ExponentialLR(self.run.optimizer, 0.5)
            return [self.run.optimizer], [{"scheduler": scheduler, "interval": "step"}]

    data, saved = batches(4), None
    loader = torch.utils.data.DataLoader(data, batch_size=None)
    for epochs in (1, 2):
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision="bf16-mixed",
            accumulate_grad_batches=2,
            gradient_clip_val=0.5,
            max_epochs=epochs,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module := Module(), loader, loader, ckpt_path=saved)
        saved = trainer.checkpoint_callback.best_model_path
    assert_identical(module.run.state(), trained_by_hand(data.repeat(2, 1, 1)))


def test_accelerate_trains_and_resumes_as_a_plain_loop_does(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    data = batches(8)
    for resumes, half in enumerate(data.chunk(2)):
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2
        )
        training = Training()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.5)
        _, optimizer, scheduler = accelerator.prepare(
            nn.Sequential(training.model), training.optimizer, scheduler
        )
        if resumes:
            accelerator.load_state(tmp_path)
        for x in half:
            with accelerator.accumulate():
                with accelerator.autocast():
                    loss = training.loss(x)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(training.model.parameters(), 0.5)
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
        accelerator.save_state(tmp_path)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert_identical(training.state(), trained_by_hand(data))
