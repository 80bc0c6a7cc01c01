"""DDP and FSDP2 on two ranks, against one process that sees both ranks' rows and probes."""

import copy
import gc
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import monofast as mf
from monofast.distributed import ddp
from tests.integration.ranks import SIZE, assert_same_on_all_ranks
from tests.integration.subjects import (
    LAYERS,
    PENALTIES,
    Training,
    active_constraint,
    assert_all_match,
    assert_identical,
    batches,
    both_routes,
    dual_state,
    network,
    task_loss,
    twins,
)

F64 = torch.float64


def own(rows):
    return rows.chunk(SIZE)[dist.get_rank()]


def whole(tensors):
    return [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]


def shard(model, layout, **options):
    """`layout` says which modules are FSDP units, and when they free their weights."""
    if layout == "hybrid":
        options["mesh"] = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("copies", "shards"))
    else:
        options["mesh"] = init_device_mesh("cpu", (SIZE,))
    if layout == "kept":
        options["reshard_after_forward"] = False
    if layout != "root":
        for module in list(model.modules())[:0:-1]:
            if isinstance(module, (nn.Linear, mf.SwitchLinear)):
                fully_shard(module, **options)
    return fully_shard(model, **options)


class Replica(Training):
    """One rank's training. `target` picks, from the wrapped model, what the constraint is given."""

    def __init__(self, model, wrapper, target=lambda model: model, probes_first=False, **settings):
        self.model = DDP(model) if wrapper == "ddp" else shard(model, wrapper) if wrapper else model
        self.constraint = active_constraint(target(self.model), **settings)
        inner = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.5)
        self.optimizer, self.probes_first = mf.PrimalDual(inner, self.constraint), probes_first

    def loss(self, x, **arguments):
        if self.probes_first:
            return self.constraint(x, **arguments) + task_loss(self.model, x)
        return super().loss(x, **arguments)

    def state(self):
        return whole(super().state())


def assert_trains_as_one_process(replica, single):
    for x in batches(3, dtype=F64):
        replica.step(own(x), probes=own(x) / 2)
        single.step(x, probes=x / 2)
        with torch.no_grad():  # which leaves FSDP's root gathered
            replica.model(x)
    for module in replica.model.modules():
        getattr(module, "reshard", lambda: None)()
    assert_all_match(replica.state(), single.state(), F64)
    replica.step(own(x))  # each rank draws probes of its own
    assert_same_on_all_ranks(replica.state())


TARGETS = {
    "wrapper": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="aot_eager"),
    "inner": lambda model: model.module,
    "callable": lambda model: lambda x: getattr(model, "module", model)(x),
}


def wrapped_model(route, wrapper, target, probes_first):
    model = network(route).double()
    single = Replica(copy.deepcopy(model), None)
    replica = Replica(model, wrapper, TARGETS[target], probes_first)
    if dist.get_rank() == 0:  # so asking must not communicate
        path = mf.which_path(replica.constraint.model)
        assert path.fused == (route == "fused" and target != "callable")
    assert_trains_as_one_process(replica, single)


@both_routes
@pytest.mark.parametrize("probes_first", [False, True])
@pytest.mark.parametrize(
    ("wrapper", "target"),
    [
        *(("ddp", target) for target in TARGETS),
        *((layout, "wrapper") for layout in ("root", "layers", "kept", "hybrid")),
        ("root", "callable"),
        ("layers", "callable"),
    ],
)
def test_ranks_train_as_one_process(ranks, route, wrapper, target, probes_first):
    ranks.run(wrapped_model, route, wrapper, target, probes_first)


def compiled_loss(route, wrapper):
    model = network(route).double()
    single, replica = Replica(copy.deepcopy(model), None), Replica(model, wrapper)
    options = {"backend": "aot_eager", "fullgraph": wrapper == "ddp"}
    replica.constraint.forward = torch.compile(replica.constraint.forward, **options)
    assert_trains_as_one_process(replica, single)
    torch.compiler.reset()


@both_routes
@pytest.mark.parametrize("wrapper", ["ddp", "layers"])
def test_a_compiled_term_on_a_wrapped_model(ranks, route, wrapper):
    ranks.run(compiled_loss, route, wrapper)


class Headed(nn.Module):
    """A head on a backbone, whose constraint is called inside or after the forward pass."""

    def __init__(self, route):
        super().__init__()
        self.backbone, self.head = nn.Linear(5, 5), network(route)

    def forward(self, x, term=None):
        features = self.backbone(x)
        loss = task_loss(self.head, features)
        return (loss, features) if term is None else loss + term(features)


def head_on_a_backbone(route, wrapper, inside):
    class Run(Replica):
        def loss(self, x, **arguments):
            if inside:
                return self.model(x, lambda rows: self.constraint(rows, **arguments))
            loss, features = self.model(x)
            return loss + self.constraint(features, **arguments)

    model = Headed(route).double()
    twin = copy.deepcopy(model)
    replica, single = Run(model, wrapper, lambda _: model.head), Run(twin, None, lambda m: m.head)
    assert_trains_as_one_process(replica, single)


@both_routes
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("wrapper", ["ddp", "root", "layers"])
def test_a_head_inside_the_wrapped_model(ranks, route, wrapper, inside):
    ranks.run(head_on_a_backbone, route, wrapper, inside)


def constraint_as_a_submodule(route, option):
    subject, single = (each.double() for each in twins(f"constraint-{route}", draws_probes=False))
    for model in (DDP(subject, **{option: True}), single):
        constraint = getattr(model, "module", model).constraint
        optimizer = mf.PrimalDual(torch.optim.SGD(model.parameters(), lr=0.05), constraint)
        for x in batches(3, dtype=F64):
            optimizer.zero_grad()
            model(x if model is single else own(x)).backward()
            optimizer.step()
    states = ([*each.parameters(), *dual_state(each.constraint)] for each in (subject, single))
    assert_all_match(*states, F64)


@both_routes
@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddp_may_hold_the_constraint_as_lightning_does(ranks, route, option):
    ranks.run(constraint_as_a_submodule, route, option)


class Recomputed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def sharded_and_checkpointed():
    model = network("autograd").double()
    single = Replica(copy.deepcopy(model), None)
    assert_trains_as_one_process(Replica(Recomputed(*model), "layers"), single)


def test_fsdp_with_checkpoints_inside_the_model(ranks):
    ranks.run(sharded_and_checkpointed)


def ops_and_layers(name, wrapper):
    subject, single = (each.double() for each in twins(name))
    x = subject.rows(12).double()
    if wrapper == "ddp":
        wrapped = DDP(subject)
        wrapped(own(x)).backward()
    else:
        shard(subject.model, wrapper)
        subject(own(x)).backward()
    (sum(map(single, x.chunk(SIZE))) / SIZE).backward()
    found, expected = ([p.grad for p in each.parameters()] for each in (subject, single))
    assert_all_match([whole(found)], [expected], F64)


@pytest.mark.parametrize("name", [*PENALTIES, *LAYERS])
@pytest.mark.parametrize("wrapper", ["ddp", "root", "layers"])
def test_the_ops_and_the_layers_get_averaged_gradients(ranks, name, wrapper):
    ranks.run(ops_and_layers, name, wrapper)


def copy_of_a_shard():
    model, mesh = network("fused"), init_device_mesh("cpu", (1, SIZE))
    model[0].weight = nn.Parameter(distribute_tensor(model[0].weight.detach(), mesh))
    with pytest.raises(RuntimeError, match="integer reshard_after_forward"):
        mf.input_partials(model, batches(1)[0])


def test_the_copy_that_a_partial_reshard_shows_is_refused(ranks):
    """FSDP puts it on a mesh without names, and makes it only on four ranks or more."""
    ranks.run(copy_of_a_shard)


def mixed_precision_policy(route):
    model = network(route)
    single = active_constraint(copy.deepcopy(model))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    constraint = active_constraint(shard(model, "layers", mp_policy=policy))
    x = batches(1)[0].bfloat16()
    (0 * model(x).sum() + constraint(x, probes=own(x))).backward()
    single(x.float(), probes=x.float()).backward()
    found, expected = ([p.grad for p in c.model.parameters()] for c in (constraint, single))
    assert_all_match([whole(found)], [expected])


@both_routes
def test_fsdp_mixed_precision_is_probed_on_the_float32_shards(ranks, route):
    ranks.run(mixed_precision_policy, route)


def accumulation(wrapper):
    model = network("fused").double()
    single, replica = Replica(copy.deepcopy(model), None), Replica(model, wrapper)
    second = active_constraint(replica.model)
    replica.optimizer = mf.PrimalDual(replica.optimizer.optimizer, replica.constraint, second)
    for x in batches(2, 24, F64):
        replica.optimizer.zero_grad()
        first, last = own(x).chunk(2)
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as collective:
            for rows in (first, last):
                if wrapper == "ddp":
                    scope = replica.model.no_sync() if rows is first else torch.enable_grad()
                else:
                    scope = torch.enable_grad()
                    replica.model.set_requires_gradient_sync(rows is last)
                with scope:
                    (replica.loss(rows, probes=rows) / 2 + 1e-30 * second(rows)).backward()
            replica.optimizer.step()
        assert collective.call_count == 1
        single.step(x, probes=x)
    assert_all_match(replica.state(), single.state(), F64)
    assert_same_on_all_ranks(dual_state(second))


@pytest.mark.parametrize("wrapper", ["ddp", "layers"])
def test_accumulation_and_two_constraints_cost_one_collective(ranks, wrapper):
    ranks.run(accumulation, wrapper)


def one_rank_has_no_rows(route, wrapper):
    model = network(route).double()
    single, replica = Replica(copy.deepcopy(model), None), Replica(model, wrapper)
    for step, x in enumerate(batches(2, dtype=F64)):
        replica.step(x if dist.get_rank() == step else x[:0])
        single.optimizer.zero_grad()
        (single.loss(x) / SIZE).backward()
        single.optimizer.step()
    replica.step(x[:0])
    assert_all_match(dual_state(replica.constraint), dual_state(single.constraint), F64)
    single.step(x[:0])
    assert_all_match(replica.state(), single.state(), F64)


@both_routes
@pytest.mark.parametrize("wrapper", ["ddp", "root", "layers"])
def test_an_empty_batch_on_one_rank_or_on_all(ranks, route, wrapper):
    ranks.run(one_rank_has_no_rows, route, wrapper)


def one_rank_overflows(cause):
    replica, x = Replica(network("fused"), "ddp"), own(batches(1)[0])
    inner = torch.optim.Adam(replica.model.parameters(), fused=True)  # which takes found_inf
    replica.optimizer = mf.PrimalDual(inner, replica.constraint)
    replica.step(x)
    before, spoiled = dual_state(replica.constraint), dist.get_rank() == 1
    replica.constraint(x * torch.inf if spoiled and cause == "rows" else x).backward()
    replica.model.zero_grad()
    if cause == "found_inf":
        replica.optimizer.found_inf = torch.tensor(float(spoiled))
    replica.optimizer.step()
    assert_identical(dual_state(replica.constraint), before)
    vars(replica.optimizer).pop("found_inf", None)
    replica.step(x)
    assert replica.constraint.counter[1] == before[-1][1] + 1
    assert_same_on_all_ranks(replica.state())


@pytest.mark.parametrize("cause", ["rows", "found_inf"])
def test_a_bad_pass_on_one_rank_moves_no_ranks_multipliers(ranks, cause):
    ranks.run(one_rank_overflows, cause)


def choice_of_group():
    x, rank = own(batches(1)[0]), dist.get_rank()
    bystander = DDP(network("fused"))
    alone = [dist.new_group([i]) for i in range(SIZE)][rank]
    if rank == 0:  # any collective over both ranks would hang
        Replica(network("fused"), None).step(x)
        Replica(DDP(network("fused"), process_group=alone), None).step(x)
        declined = Replica(bystander.module, None, process_group=False)
        declined.step(x)
        assert copy.deepcopy(declined.constraint).process_group is False
    by_hand = Replica(network("fused"), None, process_group=dist.group.WORLD)
    by_hand.step(x)
    assert_same_on_all_ranks(dual_state(by_hand.constraint))
    assert pickle.loads(pickle.dumps(by_hand.optimizer)).constraints[0].process_group is None


def test_only_the_ranks_that_share_the_model_communicate(ranks):
    ranks.run(choice_of_group)


def two_backward_passes(route, term_first):
    model = network(route).double()
    single, replica = Replica(copy.deepcopy(model), None), Replica(model, "ddp")
    for x in batches(3, dtype=F64):
        replica.optimizer.zero_grad()
        parts = [partial(task_loss, replica.model), partial(replica.constraint, probes=own(x))]
        for part in parts[::-1] if term_first else parts:
            part(own(x)).backward()
        replica.optimizer.step()
        single.step(x, probes=x)
    assert_all_match(replica.state(), single.state(), F64)


@both_routes
@pytest.mark.parametrize("term_first", [False, True])
def test_a_term_with_a_backward_pass_of_its_own_is_averaged(ranks, route, term_first):
    ranks.run(two_backward_passes, route, term_first)


def two_backward_passes_on_the_inner_model():
    replica, x = Replica(network("fused"), "ddp", TARGETS["inner"]), own(batches(1)[0])
    task_loss(replica.model, x).backward()
    replica.constraint(x).backward()
    with pytest.raises(RuntimeError, match="differ between DDP's ranks"):
        replica.optimizer.step()


def test_ranks_that_drift_apart_are_stopped(ranks):
    ranks.run(two_backward_passes_on_the_inner_model)


def penalty_alone(name, compiled):
    subject, single = (each.double() for each in twins(name))
    subject.model, x = DDP(subject.model), subject.rows(12).double()
    call = torch.compile(subject, backend="aot_eager", fullgraph=True) if compiled else subject
    first, second = x.chunk(2)
    with subject.model.no_sync(), mock.patch.object(dist, "all_reduce") as collective:
        call(own(first)).backward()
    with mock.patch.object(dist, "all_reduce", collective):
        torch.autograd.grad(call(own(x)), list(subject.parameters()))
    assert not collective.called
    call(own(second)).backward()
    (sum(map(single, x.chunk(2 * SIZE))) / SIZE).backward()
    assert_all_match(*([[p.grad for p in each.parameters()]] for each in (subject, single)), F64)
    torch.compiler.reset()


@pytest.mark.parametrize("name", PENALTIES)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_penalty_on_the_wrapper_is_averaged_without_its_forward_pass(ranks, name, compiled):
    ranks.run(penalty_alone, name, compiled)


def wrapper_out_of_sight(older):
    with mock.patch.object(ddp.OLDER_WRAPPERS, "_may_exist", older):
        replica = Replica(network("fused"), "ddp", TARGETS["inner"])
    if older:  # as if it had been built before monofast was imported
        ddp._WRAPPERS.clear()
    gc.freeze()
    assert mf.which_path(replica.model).fused
    for x in batches(2):
        replica.step(own(x))
    assert_same_on_all_ranks(replica.state())
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("older", [False, True], ids=["frozen", "older than the import"])
def test_ddp_is_found_without_the_garbage_collector(ranks, older):
    ranks.run(wrapper_out_of_sight, older)


def distributed_checkpoint(wrapper, full, folder):
    first, resumed = (Replica(network("fused"), wrapper) for _ in range(2))
    rows = [own(x) for x in batches(6)]
    for x in rows[:3]:
        first.step(x)

    def state_of(replica, **options):
        states = get_state_dict(
            replica.model, replica.optimizer, options=StateDictOptions(**options)
        )
        return dict(zip(("model", "optimizer"), states, strict=True))

    if full:
        state = copy.deepcopy(state_of(first, full_state_dict=True, cpu_offload=True))
    else:
        dcp.save(state_of(first), checkpoint_id=folder)
        dcp.load(state := state_of(resumed), checkpoint_id=folder)
    options = StateDictOptions(full_state_dict=full, broadcast_from_rank0=full)
    set_model_state_dict(resumed.model, state["model"], options=options)
    set_optimizer_state_dict(resumed.model, resumed.optimizer, state["optimizer"], options=options)
    for x in rows[3:]:
        first.step(x), resumed.step(x)
    assert_identical(resumed.state(), first.state())


@pytest.mark.parametrize("wrapper", ["ddp", "layers"])
@pytest.mark.parametrize("full", [False, True], ids=["sharded", "from rank 0"])
def test_a_distributed_checkpoint_resumes_exactly(ranks, wrapper, full, tmp_path):
    ranks.run(distributed_checkpoint, wrapper, full, tmp_path)
