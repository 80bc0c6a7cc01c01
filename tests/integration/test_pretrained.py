"""Modules that are built without values: by `from_pretrained`, or on the meta device."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import monofast as mf
from tests.integration.holder import assert_same_state, holder, parts, train


@pytest.fixture(autouse=True)
def empty_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def scorer():
    transformers = pytest.importorskip("transformers")

    class Scorer(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config, head=parts, **options):
            super().__init__(config)
            self.backbone = nn.Linear(3, 3)
            for name, module in head(**options).items():
                self.add_module(name, module)
            self.post_init()

    return Scorer


def save(scorer, folder, keeps=lambda key: True):
    model = train(scorer(scorer.config_class()))
    state = {key: value for key, value in model.state_dict().items() if keeps(key)}
    model.save_pretrained(folder, state_dict=state)
    return model


def assert_new(model):
    assert_same_state(model.constraint, holder().constraint)
    assert all(p.isfinite().all() for p in model.parameters())
    assert model.layer.weight.abs().max() > 0.5  # the sparse weights, and not transformers' own
    assert not model.switch.towers[0][0].gain.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_new_head_is_initialised(scorer, tmp_path, dtype):
    save(scorer, tmp_path, lambda key: "backbone" in key)
    model = scorer.from_pretrained(tmp_path, dtype=dtype)
    assert_new(model)
    assert {p.dtype for p in model.parameters()} == {dtype}
    assert train(model).constraint.counter[1] == 3


def test_so_is_one_that_was_built_beforehand(scorer, tmp_path):
    save(scorer, tmp_path, lambda key: "backbone" in key)
    built = parts()
    assert_new(scorer.from_pretrained(tmp_path, lambda: built))


@pytest.mark.parametrize("seed", [63, 64])
def test_a_trained_model_comes_back_and_goes_on_exactly(scorer, tmp_path, seed):
    saved = save(scorer, tmp_path)
    model, report = scorer.from_pretrained(tmp_path, seed=seed, output_loading_info=True)
    assert not any(report.values())
    assert_same_state(model, saved)
    assert_same_state(train(model), train(saved))


def test_half_precision_leaves_the_constraint_exact(scorer, tmp_path):
    saved = save(scorer, tmp_path)
    model = scorer.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same_state(model.constraint, saved.constraint)
    assert_same_state(model.switch, saved.switch.bfloat16())


@pytest.mark.parametrize("absent", ["bias", "towers.0.1", "_extra_state", "constraint.mu"])
def test_only_what_the_checkpoint_lacks_is_initialised(scorer, tmp_path, absent):
    saved = save(scorer, tmp_path, lambda key: absent not in key).state_dict()
    for key, value in scorer.from_pretrained(tmp_path).state_dict().items():
        assert value.isfinite().all()
        assert absent in key or torch.equal(value, saved[key]), key


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signs": [-1, 0, -1]}, "other constraints"),
        ({"activation": "relu"}, "activation=elu"),
        ({"names": "cba"}, "feature_names"),
        ({"head": lambda: {"switch": mf.SwitchMLP([1, 1, 1], (4,))}}, "monotone="),
    ],
)
def test_a_checkpoint_for_another_model_is_refused(scorer, tmp_path, options, message):
    save(scorer, tmp_path)
    with pytest.raises((RuntimeError, ValueError), match=message):
        scorer.from_pretrained(tmp_path, **options)


def test_a_models_own_initialisation_wins_but_spares_loaded_weights(scorer, tmp_path):
    class Custom(scorer):
        def _init_weights(self, module):
            super()._init_weights(module)
            if isinstance(module, mf.SwitchLinear):
                nn.init.constant_(module.bias, 3)
            if module is self:
                self.switch.reset_parameters()

        @classmethod
        def is_custom_code(cls):  # or transformers would skip a module without weights of its own
            return False

    saved = save(scorer, tmp_path, lambda key: not key.startswith("layer"))
    model = Custom.from_pretrained(tmp_path)
    assert model.layer.bias == 3 and model.layer.weight.isfinite().all()
    assert_same_state(model.switch, saved.switch)
    model.switch.reset_parameters()
    assert not model.switch.towers[0][0].gain.any()


def test_building_a_model_around_trained_modules_changes_none(scorer):
    trained = train(holder())
    before = {key: value.clone() for key, value in trained.state_dict().items()}
    scorer(scorer.config_class(), lambda: {n: m for n, m in trained.items() if n != "net"})
    torch.testing.assert_close(trained.state_dict(), before, rtol=0, atol=0)


def test_initialize_weights_fills_a_model_after_to_empty(scorer):
    with torch.device("meta"):
        model = scorer(scorer.config_class())
    model.to_empty(device="cpu").initialize_weights()
    assert_new(model)


def test_peft_saves_and_loads_a_head(scorer, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["backbone"], modules_to_save=["switch", "layer"])
    saved = peft.get_peft_model(scorer(scorer.config_class()), config)
    saved.save_pretrained(tmp_path)
    model, x = (
        peft.PeftModel.from_pretrained(scorer(scorer.config_class()), tmp_path),
        torch.ones(3),
    )
    assert model.switch(x) == saved.switch(x) and model.layer(x) == saved.layer(x)
    with pytest.raises(RuntimeError, match="activation=elu"):
        peft.PeftModel.from_pretrained(scorer(scorer.config_class(), activation="relu"), tmp_path)


def test_modules_materialise_one_by_one():
    with torch.device("meta"):
        model = holder()
    for module in model.modules():
        if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            module.to_empty(device="cpu", recurse=False).reset_parameters()
    assert_new(model)
    train(model).constraint.reset_parameters()
    assert_same_state(model.constraint, holder().constraint)


def test_to_empty_leaves_a_constraint_intact():
    with torch.device("meta"):
        model = holder()
    assert_same_state(model.to_empty(device="cpu").constraint, holder().constraint)


def sharded_from_meta(folder):
    with torch.device("meta"):
        models = [
            mf.SwitchMLP([1, 0, -1], (6, 6), activation=name) for name in ("elu", "elu", "relu")
        ]
    for model in models:
        fully_shard(model).to_empty(device="cpu").reset_parameters()
    saved, same, other = models
    assert all(p.full_tensor().isfinite().all() for p in saved.parameters())
    assert saved.towers[0][1].weight.full_tensor().abs().amax(1).min() > 0.3
    dcp.save(get_model_state_dict(saved), checkpoint_id=folder)
    dcp.load(state := get_model_state_dict(same), checkpoint_id=folder)
    with pytest.raises(RuntimeError, match="activation=elu"):
        set_model_state_dict(other, state)
    set_model_state_dict(same, state)
    assert same(torch.ones(1, 3)) == saved(torch.ones(1, 3))


def test_sharded_layers_reset_save_and_load(ranks, tmp_path):
    ranks.run(sharded_from_meta, tmp_path)
