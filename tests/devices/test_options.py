"""The options and safeguards on a device, through every stage and a resume, against one process on CPU."""

import dataclasses

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MeanSquaredError

import lightning_lockstep as lockstep
from tests.support.covering import combinations
from tests.support.oracles import oracle
from tests.support.platforms import on, on_devices
from tests.support.ranks import device, run_ranks
from tests.support.training import (
    GLOBAL_BATCH,
    Task,
    assert_like_one_process,
    dataset,
    is_reference,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    sgd,
    weights,
)


class OwnSGD(torch.optim.SGD):
    """A subclass is handed the shards as DTensors, beside the parameters that are kept whole."""


class Measured(Task):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer, self.error = optimizer, MeanSquaredError()
        self.gain = torch.nn.Parameter(torch.tensor(1.0))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        return self.net(x + self.shift).float() * self.gain

    def loss(self, batch):
        return super().loss(batch) / 8  # or the loss scaler's first factor would overflow, depending on the ranks

    def training_step(self, batch, batch_idx):
        self.log("train", loss := self.loss(batch), sync_dist=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.error.update(self(batch[0]), batch[1])
        self.log_dict({"loss": self.loss(batch), "error": self.error}, sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


OPTIMIZERS = {
    "sgd": sgd,
    # Under mixed precision, Lightning alone refuses to clip for a fused optimizer.
    "fused": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=0.01, fused=not is_reference()),
    "subclass": lambda parameters: OwnSGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01, foreach=True),
}
OPTIONS = {
    "plain": {},
    "fp16": {"compression": "fp16"},
    "folder": {"state_dict_type": "sharded", "async_save": True},
    "file": {"async_save": True},
    "buckets": {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": False},
    "search": {"find_unused_parameters": True},
    "strict": {"find_unused_parameters": False, "bucket_cap_mb": 1e-4},
    "full": {"sharding_strategy": "FULL_SHARD"},
    "gradop": {"sharding_strategy": "SHARD_GRAD_OP"},
    "noshard": {"sharding_strategy": "NO_SHARD"},
    "offload": {"cpu_offload": True},
    "ahead": {"forward_prefetch": True, "keep_gradients_sharded": True},
    "recompute": {
        "activation_checkpointing_policy": {"Block"},
        "backward_prefetch": None,
        "ignored_modules": "net.head",
    },
}
SHARED_AXES = {
    "front end": ["trainer", "fabric"],
    "precision": ["32-true", "bf16-mixed", "16-mixed"],
    "optimizer": list(OPTIMIZERS),
    "loop": ["steps", "accumulates"],
    "compression": ["plain", "fp16"],
    "saving": ["plain", "folder", "file"],
}
DDP_AXES = SHARED_AXES | {"wrapper": ["buckets", "search", "strict"]}
FSDP_AXES = SHARED_AXES | {
    "sharding": ["full", "gradop", "noshard"],
    "offload": ["plain", "offload"],
    "schedule": ["plain", "ahead", "recompute"],
}
USUAL = {"front end": "trainer", "precision": "32-true", "optimizer": "sgd", "loop": "steps", "compression": "plain"}


def every_stage_of_the_trainer(kind, options, case):
    def make(**arguments):
        arguments |= {"precision": case["precision"], "accumulate_grad_batches": 1 + (case["loop"] == "accumulates")}
        arguments["inference_mode"] = not is_reference()  # on CPU, the states that it leaves a metric cannot be updated
        return make_trainer(kind, options, gradient_clip_val=0.1, num_sanity_val_steps=0, **arguments)

    task, uneven = (
        seeded(Measured, OPTIMIZERS[case["optimizer"]]),
        loader(7 if safeguards_in(options).exact_evaluation else 6),
    )
    trainer = make(
        callbacks=ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1), enable_checkpointing=True
    )
    results = {"before": trainer.validate(task, uneven, verbose=False)}
    trainer.fit(task, training_loader(options), uneven)
    results |= {"weights": weights(task), "after": trainer.test(task, uneven, verbose=False)}
    results["predictions"] = lockstep.gather_predictions(trainer.predict(task, uneven))
    if not is_reference() and safeguards_in(options).exact_resume:
        resumed = Measured(task.optimizer)
        make().fit(resumed, loader(24), uneven, ckpt_path="step=1.ckpt")
        torch.testing.assert_close(weights(resumed), results["weights"], atol=0, rtol=0)
    return results


def every_stage_of_fabric(kind, options, case):
    fabric, window = make_fabric(kind, options, precision=case["precision"]), 1 + (case["loop"] == "accumulates")
    batches = list(fabric.setup_dataloaders(loader(24)))

    def set_up():
        task = seeded(Measured, OPTIMIZERS[case["optimizer"]])
        return dict(zip(["model", "optimizer"], fabric.setup(task, task.configure_optimizers()), strict=True))

    def train(batches, model, optimizer):
        for number, (x, y, _) in enumerate(batches, 1):
            with fabric.no_backward_sync(model, enabled=number % window != 0):
                fabric.backward((model(x) - y).square().mean() / 8)
            if number % window == 0:
                fabric.clip_gradients(model, optimizer, max_norm=0.1)
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            return {"weights": weights(model), "outputs": model.eval()(torch.ones(2, 4, device=device()))}

    state, resumed = set_up(), set_up()
    train(batches[:2], **state)
    fabric.save("half", state)
    results = train(batches[2:], **state)
    fabric.load("half", resumed)
    torch.testing.assert_close(train(batches[2:], **resumed), results, atol=0, rtol=0)
    return results


STAGES = {"trainer": every_stage_of_the_trainer, "fabric": every_stage_of_fabric}


def safeguards_in(options):
    return options.get("safeguards", lockstep.Safeguards())


def training_loader(options):
    """Without `keep_order`, Lightning shuffles the ranks' data. One process then takes it in that order."""
    if is_reference() and not safeguards_in(options).keep_order:
        return DataLoader(data := dataset(24), GLOBAL_BATCH, sampler=DistributedSampler(data, num_replicas=1, rank=0))
    return loader(24)


def untrained_weights():
    with torch.random.fork_rng(devices=[]):
        return dict(seeded(Measured, sgd).state_dict())


def assert_same_update(actual, expected, case):
    """Training moves a weight by less than bf16 rounds an output, so each error is measured against the update."""
    rtol = {"32-true": 1e-4 if case["compression"] == "plain" else 2e-3, "16-mixed": 5e-3, "bf16-mixed": 3e-2}
    for name, start in untrained_weights().items():
        error, update = (actual[name] - expected[name]).norm(), (expected[name] - start).norm()
        assert error <= rtol[case["precision"]] * update, f"The update of {name} is off by {error / update:.2%}."


def check(kind, case, size=2, **more):
    options = {name: value for choice in case.values() for name, value in OPTIONS.get(choice, {}).items()} | more
    # A few steps of the coarsest format in use, at outputs of up to 2.
    atol = {"32-true": 1e-5 if case["compression"] == "plain" else 1e-3, "16-mixed": 4e-3, "bf16-mixed": 4e-2}
    expected = oracle(stages := STAGES[case["front end"]], kind, options, case)
    for result in run_ranks(size, stages, kind, options, case, init=False):
        torch.testing.assert_close(result, expected, atol=atol[case["precision"]], rtol=0)
        assert_same_update(result["weights"], expected["weights"], case)


@pytest.mark.parametrize("front_end", STAGES)
def test_weights_that_are_untrained_or_half_trained_fail_in_the_coarsest_format(front_end):
    case = USUAL | {"front end": front_end, "precision": "bf16-mixed"}
    start, trained = untrained_weights(), oracle(STAGES[front_end], "ddp", {}, case)["weights"]
    assert_same_update(trained, trained, case)
    halfway = {name: (start[name] + trained[name]) / 2 for name in start}
    for wrong in (start, halfway, trained | {"net.head.bias": start["net.head.bias"]}):
        with pytest.raises(AssertionError, match="The update of"):
            assert_same_update(wrong, trained, case)


@on_devices
@pytest.mark.parametrize("case", combinations(DDP_AXES))
def test_ddp(case):
    check("ddp", case)


@on_devices
@pytest.mark.parametrize("case", combinations(FSDP_AXES))
def test_fsdp(case):
    check("fsdp", case)


@pytest.mark.sample(2)
@on_devices
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("front_end", STAGES)
def test_one_rank(kind, front_end):
    check(kind, USUAL | {"front end": front_end}, size=1)


@pytest.mark.slow
@on_devices
@pytest.mark.parametrize(
    "changes",
    [
        {"precision": "bf16-mixed"},
        pytest.param({"front end": "fabric", "compression": "fp16", "loop": "accumulates"}, marks=pytest.mark.slow),
        pytest.param({"offload": "offload", "saving": "folder"}, marks=pytest.mark.slow),
    ],
    ids=lambda changes: "-".join(changes.values()),
)
def test_hybrid(changes):
    check("fsdp", USUAL | changes, size=6, sharding_strategy="HYBRID_SHARD", device_mesh=(3, 2))


@pytest.mark.sample(1)
@on("simccl")
@pytest.mark.parametrize(("kind", "offload"), [("ddp", "plain"), ("fsdp", "offload")])
def test_a_backend_that_is_not_nccl(kind, offload):
    check(kind, USUAL | {"offload": offload})


SWITCHES = [field.name for field in dataclasses.fields(lockstep.Safeguards) if field.default is True]


@on_devices
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("off", ["all", *(pytest.param(name, marks=pytest.mark.slow) for name in SWITCHES)])
def test_without_safeguards(kind, off):
    switches = dict.fromkeys([*SWITCHES] if off == "all" else [off], False)
    switches["exact_evaluation"] = not switches.keys() & {"exact_evaluation", "match_calls", "match_logs"}
    check(kind, USUAL, safeguards=lockstep.Safeguards(**switches))


@pytest.mark.sample(1)
@on_devices
@pytest.mark.parametrize("options", [{}, {"cpu_offload": True}], ids=str)
def test_weight_averaging_with_a_buffer_and_a_parameter_kept_whole(options):
    def work():
        task = seeded(Measured, sgd)
        trainer = make_trainer("fsdp", options, callbacks=WeightAveraging())
        trainer.fit(task, loader(24), loader(7))
        return weights(task), trainer.callback_metrics

    assert_like_one_process(2, work)
