"""Ranks that run different units. See Note [Requests] and Note [Catching up]."""

import random

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.platforms import everywhere, on, on_every_transport
from tests.support.ranks import device, launch, rank, world_size
from tests.support.training import (
    GLOBAL_BATCH,
    Block,
    Net,
    Task,
    assert_like_one_process,
    batches,
    fabric_fit,
    fit,
    loader,
    make_fabric,
    seeded,
    sgd,
    weights,
)

BLOCKS = 3
LATE = 5  # on torch's own collectives, this step follows a schedule
STEPS = 8
USUAL = tuple(range(BLOCKS))


def routed(path_of):
    """A task in which each sample goes through the blocks `path_of(step, row)`. With N ranks, row % N gets it.

    A rank runs a block only if one of its samples needs it.
    """

    class Routed(Task):
        def __init__(self):
            super().__init__(Net(BLOCKS))

        def run_block(self, number, x):
            return self.net.blocks[number](x)

        def loss(self, batch):
            x, y, indices = batch
            x = self.net.stem(x)
            paths = [path_of(*divmod(index, GLOBAL_BATCH)) for index in indices.tolist()]
            outputs = [None] * len(paths)
            for path in dict.fromkeys(paths):
                rows = [row for row, own in enumerate(paths) if own == path]
                hidden = x[rows]
                for number in path:
                    hidden = self.run_block(number, hidden)
                for row, output in zip(rows, hidden, strict=True):
                    outputs[row] = output
            return (self.net.head(torch.stack(outputs)) - y).square().mean()

    return Routed


def odd_rows_take(path, steps=(LATE,), usual=USUAL):
    return routed(lambda step, row: path if step in steps and row % 2 else usual)


def train(build, options=None, **arguments):
    return fit("fsdp", build, {"auto_wrap_policy": {Block}, **(options or {})}, GLOBAL_BATCH * STEPS, **arguments)


DETOURS = {
    "skips the first": (1, 2),
    "skips the last": (0, 1),
    "skips all": (),
    "loops longer": (0, 1, 2, 0, 1, 2),
    "goes backwards": (2, 1, 0),
}


@on_every_transport
@pytest.mark.sample(3)
@pytest.mark.parametrize("steps", [(LATE,), (0, 1), range(STEPS)], ids=["late", "first", "always"])
@pytest.mark.parametrize("detour", DETOURS)
def test_one_rank_takes_another_path(detour, steps):
    assert_like_one_process(2, train, odd_rows_take(DETOURS[detour], steps))


@everywhere
def test_a_unit_is_first_used_late_and_by_one_rank():
    """Until then it has no gradient, which momentum and weight decay would show."""
    assert_like_one_process(2, train, odd_rows_take(USUAL, usual=(0, 2)))


@on("native", "sim", "cuda")
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "options",
    [
        {"sharding_strategy": "SHARD_GRAD_OP"},
        {"sharding_strategy": "NO_SHARD"},
        {"forward_prefetch": True},
        {"cpu_offload": True},
        {"activation_checkpointing_policy": {Block}},
    ],
    ids=str,
)
@pytest.mark.parametrize("detour", ["skips the first", "loops longer"])
def test_with_each_option(detour, options):
    assert_like_one_process(2, train, odd_rows_take(DETOURS[detour], (LATE, LATE + 2)), options)


@on("cpu", "native", "sim")
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "options",
    [{"sharding_strategy": "HYBRID_SHARD"}, {"reshard_after_forward": "node"}],
    ids=str,
)
@pytest.mark.parametrize("detour", ["skips the first", "loops longer"])
def test_on_two_nodes(detour, options):
    """One rank of four takes the detour, so one shard group has no reason of its own to wait."""

    def work():
        build = routed(lambda step, row: DETOURS[detour] if step == LATE and row == 3 else USUAL)
        task = seeded(build)
        fabric = make_fabric("fsdp", {"auto_wrap_policy": {Block}, **options}, **two_nodes())
        model, optimizer = fabric.setup(task, task.configure_optimizers())
        for index, batch in enumerate(batches_of_four()):
            fabric.backward(model.training_step(batch, index))
            optimizer.step()
            optimizer.zero_grad()
        return weights(task)

    assert_like_one_process(4, work, nodes=2)


def two_nodes():
    return {"devices": 2, "num_nodes": 2} if world_size() > 1 else {}


def batches_of_four():
    """Only the first four rows of each global batch, which four ranks divide."""
    return [[field[batch[2] % GLOBAL_BATCH < 4] for field in batch] for batch in batches(GLOBAL_BATCH * STEPS)]


@everywhere
@pytest.mark.sample(1)
@pytest.mark.parametrize("options", [{}, {"keep_gradients_sharded": False}], ids=str)
@pytest.mark.parametrize("step", [LATE + 1, LATE + 2], ids=["first batch", "last batch"])
def test_in_an_accumulation(step, options):
    def work():
        return train(odd_rows_take((1,), (1, step)), options, accumulate_grad_batches=2, gradient_clip_val=0.5)

    assert_like_one_process(2, work)


@everywhere
@pytest.mark.parametrize("accumulate", [1, 2])
def test_in_fabric(accumulate):
    build = routed(lambda step, row: USUAL if step in (1, 2, 3) else (row % 2, 2))
    assert_like_one_process(2, fabric_fit, "fsdp", build, {"auto_wrap_policy": {Block}}, accumulate)


@on("native", "sim", "cuda")
@pytest.mark.sample(1)
@pytest.mark.parametrize(("precision", "atol"), [("64-true", 1e-12), ("bf16-mixed", 2e-2)])
def test_in_each_precision(precision, atol):
    """FSDP2 takes a mean of some dtypes, and sums others."""
    assert_like_one_process(2, lambda: train(odd_rows_take((0, 2)), precision=precision), atol=atol)


@on("native", "sim", "cuda")
@pytest.mark.sample(1)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_the_users_own_checkpoints(use_reentrant):
    class Recomputed(odd_rows_take((0, 2), (1, LATE + 1))):
        def run_block(self, number, x):
            return checkpoint(self.net.blocks[number], x, use_reentrant=use_reentrant)

    assert_like_one_process(2, train, Recomputed)


@on("cpu", "native")
@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", range(30))
def test_random_paths(seed):
    dice = random.Random(seed)
    size = dice.choice([2, 3])

    def any_path():
        return tuple(dice.choices(USUAL, k=dice.randrange(5)))

    usual = any_path()
    unusual = {(dice.randrange(STEPS), dice.randrange(GLOBAL_BATCH)): any_path() for _ in range(dice.randrange(1, 5))}
    options = {
        "sharding_strategy": dice.choice(["FULL_SHARD", "SHARD_GRAD_OP"]),
        "forward_prefetch": dice.random() < 0.3,
        "keep_gradients_sharded": dice.random() < 0.7,
    }
    accumulate = dice.choice([1, 1, 2])
    build = routed(lambda step, row: unusual.get((step, row), usual))
    assert_like_one_process(size, lambda: train(build, options, accumulate_grad_batches=accumulate))


@everywhere
def test_one_rank_skips_a_whole_model_of_fabrics():
    def work():
        fabric, tower, trunk = make_fabric("fsdp"), seeded(Net), seeded(Net)
        tower, trunk = fabric.setup_module(tower), fabric.setup_module(trunk)
        optimizer = fabric.setup_optimizers(sgd([*tower.parameters(), *trunk.parameters()]))
        for step, (x, y, index) in enumerate(batches(GLOBAL_BATCH * STEPS)):
            has_image = (index % 2 == 0) | (step not in (1, LATE + 1))
            if has_image.any():
                y = y + has_image[:, None] * tower(x)
            fabric.backward((trunk(x) - y).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return weights(tower), weights(trunk)

    assert_like_one_process(2, work)


@everywhere
def test_a_rank_may_return_none_before_its_forward_pass():
    class Skipping(Task):
        def training_step(self, batch, batch_idx):
            has_bad_row = (batch[2] % (GLOBAL_BATCH * LATE) == GLOBAL_BATCH + 1).any()
            return None if has_bad_row else self.loss(batch)

    assert_like_one_process(2, train, Skipping)


@everywhere
def test_a_rank_may_keep_the_usual_workaround():
    """Under DDP people add zero times the weights that a batch has not used."""

    class WorksAround(odd_rows_take((0, 2), (1, LATE + 1))):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx in (1, LATE + 1) and (batch[2] % 2).all():
                loss = loss + 0 * sum(parameter.sum() for parameter in self.net.blocks[1].parameters())
            return loss

    assert_like_one_process(2, train, WorksAround)


@everywhere
def test_a_rank_that_skips_its_backward_pass_is_named():
    def work():
        fabric, net = make_fabric("fsdp"), Net()
        model, optimizer = fabric.setup(net, sgd(net.parameters()))
        for step, (x, _, _) in enumerate(fabric.setup_dataloaders(loader(GLOBAL_BATCH * STEPS))):
            loss = model(x).sum()
            if (step, rank()) == (LATE, 1):
                continue
            fabric.backward(loss)
            optimizer.step()

    for outcome in launch(2, work, init=False):
        assert "Rank 1 went on to its next batch without a backward pass" in outcome.error


def with_tower(make_tower, runs, trunk=Net):
    """A task whose tower sees the rows for which `runs(step, row)`."""

    class WithTower(Task):
        def __init__(self):
            super().__init__(trunk())
            self.tower = make_tower()

        def loss(self, batch):
            x, y, indices = batch
            rows = [row for row, index in enumerate(indices.tolist()) if runs(*divmod(index, GLOBAL_BATCH))]
            if rows:
                x = x.index_add(0, torch.tensor(rows, device=x.device), self.tower(x[rows]).to(x.dtype))
            return (self(x) - y).square().mean()

    return WithTower


def frozen_tower():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)


def tower_with_spectral_norm():
    """Each call updates its buffers."""
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Tanh())


def tower_with_batchnorm():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


WHEN = {
    "skipped late": lambda step, row: step != LATE + 1 or row % 2,
    "skipped first": lambda step, row: step > 0 or row % 2,
    "added late": lambda step, row: step == LATE + 1 and row % 2,
}
TOWERS = {"auto_wrap_policy": {Block, nn.Sequential}}


@everywhere
@pytest.mark.sample(2)
@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("make_tower", [frozen_tower, tower_with_spectral_norm, tower_with_batchnorm])
def test_towers(make_tower, when):
    assert_like_one_process(2, train, with_tower(make_tower, WHEN[when]), TOWERS)


def trunk_with_batchnorm():
    net = Net()
    net.blocks[0].norm = nn.BatchNorm1d(8, momentum=None)
    return net


@everywhere
@pytest.mark.sample(1)
@pytest.mark.parametrize("options", [TOWERS, {"auto_wrap_policy": {Block}}], ids=["a unit", "in the root"])
def test_a_tower_and_a_trunk_with_batchnorm(options):
    build = with_tower(tower_with_batchnorm, WHEN["skipped late"], trunk_with_batchnorm)
    assert_like_one_process(2, train, build, options)


@on("cpu", "native")
def test_batchnorm_sees_the_rows_of_the_ranks_that_run_it():
    build = with_tower(tower_with_batchnorm, lambda step, row: (row + step) % 3 != 0)
    assert_like_one_process(3, fabric_fit, "fsdp", build, TOWERS)


@on("native", "sim", "cuda")
def test_batchnorm_is_unchanged_when_all_ranks_leave_the_schedule_together():
    """They then replay its scheduled call, which none of them has made."""

    class Pausing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == LATE + 1:
                self.trainer.strategy.barrier()

        def training_step(self, batch, batch_idx):
            if batch_idx == LATE:
                self.all_gather(batch[2])
            return self.loss(batch)

    assert_like_one_process(2, train, lambda: Pausing(trunk_with_batchnorm()))


class TwoTowers(Task):
    """From a late step on, the even rows go through one tower and the odd rows through the other."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(tower_with_batchnorm() for _ in range(2))

    def training_step(self, batch, batch_idx):
        x, y, indices = batch
        choices = indices % 2 * (batch_idx > LATE)
        for choice in choices.unique().tolist():
            x = x.index_put((choices == choice,), self.towers[choice](x[choices == choice]))
        return self.loss([x, y])


@on("cpu", "native")
def test_ranks_in_different_batchnorm_layers_do_not_mix_their_statistics():
    assert_like_one_process(2, train, TwoTowers, TOWERS)
    for outcome in launch(2, fit, "ddp", TwoTowers, None, GLOBAL_BATCH * STEPS, init=False):
        assert "BatchNorm of 4 channels in towers.1.1" in outcome.error


@on("cpu", "native")
@pytest.mark.sample(1)
@pytest.mark.parametrize("step", [0, LATE + 1])
def test_a_batchnorm_that_ranks_run_unequally_often_is_named(step):
    class Looping(with_tower(tower_with_batchnorm, lambda *_: True)):
        def training_step(self, batch, batch_idx):
            x = self.tower(batch[0]) if (batch_idx, rank()) == (step, 1) else batch[0]
            return self.loss([x, *batch[1:]])

    for outcome in launch(2, train, Looping, TOWERS, init=False):
        assert "BatchNorm of 4 channels in tower.1 unequally often" in outcome.error


class Clamped(nn.Sequential):
    """It edits its weight as it runs."""

    def __init__(self):
        super().__init__(nn.Linear(4, 4))

    def forward(self, x):
        with torch.no_grad():
            self[0].weight.mul_(0.9)
        return super().forward(x)


@everywhere
@pytest.mark.sample(2)
@pytest.mark.parametrize("when", WHEN)
def test_a_unit_that_edits_its_weights_on_some_ranks_only_is_named(when):
    for outcome in launch(2, train, with_tower(Clamped, WHEN[when]), TOWERS, init=False):
        assert "edit" in outcome.error


@on("cpu", "native", "sim")
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("options", "atol"),
    [
        ({"compression": "fp16"}, 2e-3),
        ({"weight_compression": "int8"}, 2e-2),
        ({"compression": "fp16", "sharding_strategy": "NO_SHARD"}, 2e-3),
    ],
    ids=str,
)
def test_with_less_precision_on_the_way(options, atol):
    assert_like_one_process(2, train, odd_rows_take((0, 2), (1, LATE + 2)), options, atol=atol)


@on("native", "sim", "cuda")
def test_with_a_loss_scaler():
    def work():
        scaler = torch.amp.GradScaler(device().type, init_scale=64)
        plugin = MixedPrecision("16-mixed", device().type, scaler)
        return train(odd_rows_take((0, 2), (1, LATE + 2)), {"mixed_precision": "autocast"}, plugins=plugin)

    assert_like_one_process(2, work, atol=2e-3)


@everywhere
def test_under_manual_optimization():
    class Manual(odd_rows_take((0, 2), (1, LATE + 2))):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    assert_like_one_process(2, train, Manual)
