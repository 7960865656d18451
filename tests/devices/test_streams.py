"""The order of streams and the host's waits, which only the simulator can see. Every rank ends with a hazard check."""

import inspect
import textwrap

import lightning as L
import pytest
import torch

import lightning_lockstep as lockstep
from lightning_lockstep.replication.buckets import Buckets
from lightning_lockstep.sharding.running.in_flight import ReductionsInFlight
from lightning_lockstep.sharding.running.reducing import Reduction
from lightning_lockstep.sharding.running.streams import GatherStreams
from tests.support import simulator
from tests.support.platforms import on, on_devices
from tests.support.ranks import device, launch, run_ranks
from tests.support.training import QUIET, Task, assert_like_one_process, fit, loader, make_fabric, make_trainer, sgd


class UsesWeightsOutside(Task):
    """Before and after their units have run."""

    def forward(self, x):
        x = x * self.net.blocks[0].up.weight[:4, 0].cos()
        return self.net(x) + self.net.blocks[1].down.weight[:2].sum(1)


class EditsAhead(Task):
    """Edits a shard in the step, before its unit runs."""

    def forward(self, x):
        with torch.no_grad():
            self.net.blocks[1].up.weight.mul_(0.9)
        return self.net(x)


class SummonsAhead(Task):
    def forward(self, x):
        with lockstep.summon_full_params(self.net.blocks[1]):
            self.net.blocks[1].up.weight.data.mul_(0.9)
        return self.net(x)


CASTS = {"compression": "fp16", "bucket_cap_mb": 1e-4}
REPLICAS = {"sharding_strategy": "NO_SHARD", "keep_gradients_sharded": True}
PREFETCH = {"forward_prefetch": True}
MUTANTS = {
    "before a bucket": (Buckets._on_side_stream, "stream.wait_stream(torch", "(torch", "ddp", Task, CASTS),
    "after a bucket": (Buckets._on_side_stream, ".wait_stream(stream)", "", "ddp", Task, CASTS),
    "record_stream": (Reduction.after_scatter, "_keep_for_current_stream(output)", "pass", "fsdp", Task, REPLICAS),
    "reduction": (ReductionsInFlight.wait_on_device, ".wait_stream", ", ", "fsdp", UsesWeightsOutside, {}),
    "gather after an edit": (GatherStreams.before_gathers, ".wait_stream", ", ", "fsdp", EditsAhead, {}),
    "edit after a gather": (GatherStreams.wait_for_gathers, ".wait_stream", ", ", "fsdp", EditsAhead, PREFETCH),
}


@on_devices
def test_weights_that_are_used_or_edited_outside_their_unit():
    def work():
        return [
            fit("fsdp", build, options, 18)
            for build in (UsesWeightsOutside, EditsAhead, SummonsAhead)
            for options in ({}, PREFETCH)
        ]

    assert_like_one_process(2, work)


class SkipsABlock(Task):
    """In some steps no rank uses the second block, and in others only some do."""

    def loss(self, batch):
        inputs, targets, rows = batch
        hidden = self.net.blocks[0](self.net.stem(inputs))
        uses = [row in (0, 1, 2, 13, 31) for row in rows.tolist()]
        if any(uses):
            hidden = torch.where(torch.tensor(uses, device=self.device)[:, None], self.net.blocks[1](hidden), hidden)
        return (self.net.head(hidden) - targets).square().mean()

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


@on_devices
def test_an_unused_parameter_whose_gradient_is_zeroed_in_place():
    def work():
        return [fit("ddp", SkipsABlock, {"gradient_as_bucket_view": views}) for views in (True, False)]

    assert_like_one_process(2, work)


@on_devices
def test_ddp_accumulates_gradients_on_the_stream_that_computes_them():
    class Watched(Task):
        def on_train_start(self):
            self.streams = set()
            for parameter in self.parameters():
                parameter.register_post_accumulate_grad_hook(self.note_stream)

        def note_stream(self, parameter):
            self.streams.add(torch.accelerator.current_stream(parameter.device).stream_id)

    def work():
        make_trainer("ddp").fit(task := Watched(), loader(12))
        assert task.streams == {torch.accelerator.current_stream(device()).stream_id}

    run_ranks(2, work, init=False)


@pytest.mark.sample(3)
@on("sim")
@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_simulator_finds_a_wait_that_is_taken_out_of_the_product(mutant):
    if mutant == "record_stream" and torch.__version__ >= "2.16":
        pytest.skip("from torch 2.16 on, FSDP2 keeps that buffer alive by itself")
    function, old, new, kind, build, options = MUTANTS[mutant]
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1

    def work():
        exec(source.replace(old, new), function.__globals__, made := {})
        function.__code__ = inspect.unwrap(made[function.__name__]).__code__
        fit(kind, build, options, 36, accumulate_grad_batches=3)

    errors = [outcome.error for outcome in launch(2, work, init=False) if outcome.error]
    assert errors and all("Streams lack an order" in error for error in errors), errors


class Logging(Task):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), sync_dist=True, on_epoch=True)
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx in (4, 6):  # the audit and the first drift checks are over
            self.waits = simulator.take_host_waits()


def waits_of_two_steps(trainer):
    trainer.fit(task := Logging(), loader(42))
    return task.waits


@on("sim")
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_steady_step_never_makes_the_host_wait_for_the_device(kind):
    def in_fabric():
        fabric, task = make_fabric(kind), Task()
        model, optimizer = fabric.setup(task, sgd(task.parameters()))
        for index, batch in enumerate(list(fabric.setup_dataloaders(loader()))):
            if index == 4:
                simulator.take_host_waits()
            fabric.backward(model.training_step(batch, index))
            fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
            optimizer.step()
        return simulator.take_host_waits()

    def work():
        powersgd = {"compression": lockstep.PowerSGD(1, 1)} | ({} if kind == "ddp" else REPLICAS)
        cases = [({}, {}), ({"compression": "fp16"}, {"precision": "bf16-mixed"}), (powersgd, {})]
        trainers = (make_trainer(kind, options, gradient_clip_val=0.5, **arguments) for options, arguments in cases)
        return [*map(waits_of_two_steps, trainers), in_fabric()]

    assert run_ranks(2, work, init=False) == [[{}] * 4] * 2


@on("sim")
def test_with_offloading_the_host_waits_only_for_fsdp2s_own_copies():
    waits = run_ranks(2, lambda: waits_of_two_steps(make_trainer("fsdp", {"cpu_offload": True})), init=False)[0]
    assert waits and all("_fully_shard" in wait for wait in waits), waits


@on("sim")
def test_lightnings_own_step_does_wait():
    def work():
        torch.cuda.Stream, torch.cuda.stream = torch.sim.Stream, torch.sim.stream  # it takes CUDA for granted
        waits = waits_of_two_steps(L.Trainer(accelerator="sim", devices=2, strategy="ddp", max_epochs=1, **QUIET))
        simulator.hazards().clear()  # it never waits for the stream on which it builds DDP
        return waits.total()

    assert min(run_ranks(2, work, init=False)) >= 4
