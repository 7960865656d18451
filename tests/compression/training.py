"""One small job with a known gradient on every step, under the Trainer, under Fabric, and in a plain loop."""

import math
from dataclasses import dataclass

import lightning as L
import torch
from lightning.fabric.plugins import MixedPrecision as FabricMixedPrecision
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from tests.support import platforms
from tests.support.ranks import device, rank, world_size

WIDTH, GLOBAL_BATCH = 48, 24
FRONTS = ("trainer", "fabric")


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.Tanh())


@dataclass(frozen=True)
class Job:
    """`spoilt` batches give the last rank an infinite gradient in one element. In `idle` ones nobody uses `extra`."""

    batches: int = 6
    accumulate: int = 1
    clip: float | None = None
    scaled: bool = False
    spoilt: tuple[int, ...] = ()
    idle: tuple[int, ...] = ()
    zero: tuple[int, ...] = ()
    norm: bool = False
    nodes: int = 1


class Model(L.LightningModule):
    def __init__(self, job):
        super().__init__()
        torch.manual_seed(0)
        self.job = job
        self.blocks = nn.Sequential(Block(), nn.BatchNorm1d(WIDTH) if job.norm else nn.Identity(), Block())
        self.extra = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, index):
        """The loss of this rank's share of a batch. It ignores autocast, so that a scaler changes no bit."""
        generator = torch.Generator().manual_seed(index)
        inputs = torch.randn(GLOBAL_BATCH, WIDTH, generator=generator).chunk(world_size())[rank()].to(device())
        with torch.autocast(device().type, enabled=False):
            hidden = self.blocks(inputs)
            if index not in self.job.idle:
                hidden = hidden + self.extra(hidden)
            if index in self.job.spoilt and rank() == world_size() - 1:
                hidden = hidden + SpoilLastRow.apply(self.extra.weight)
            return (self.head(hidden) - inputs[:, :2]).square().mean() * (index not in self.job.zero)

    def training_step(self, index):
        # A resumed Trainer starts its loader anew, so an epoch is one optimizer step.
        return self(self.current_epoch * self.job.accumulate + int(index))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class SpoilLastRow(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return weight.new_zeros(())

    @staticmethod
    def backward(context, _):
        gradient = torch.zeros(WIDTH, WIDTH, device=device())
        gradient[-1, -1] = math.inf
        return gradient


def weights(module):
    with lockstep.summon_full_params(module, writeback=False):
        return {name: parameter.detach().cpu().clone() for name, parameter in module.named_parameters()}


def make_strategy(front, mode="DDP", **options):
    home = lockstep if front == "trainer" else lockstep.fabric
    options = platforms.current().strategy_options() | options
    if mode == "DDP":
        return home.DDPStrategy(**options)
    full_precision = MixedPrecisionPolicy()  # even under a scaler
    return home.FSDPStrategy(
        sharding_strategy=mode, auto_wrap_policy={Block}, mixed_precision=full_precision, **options
    )


def placement(job):
    return {"accelerator": device().type, "devices": world_size() // job.nodes, "num_nodes": job.nodes}


def make_trainer(strategy, job, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(
        strategy=strategy,
        max_epochs=job.batches // job.accumulate,
        accumulate_grad_batches=job.accumulate,
        gradient_clip_val=job.clip,
        sync_batchnorm=job.norm,
        plugins=MixedPrecision("16-mixed", device().type, _scaler()) if job.scaled else None,
        use_distributed_sampler=False,
        enable_model_summary=False,
        **placement(job) | quiet | options,
    )


def train(front, strategy, job, save=None, resume=None):
    """The weights at the end."""
    return (_with_trainer if front == "trainer" else _with_fabric)(strategy, job, save, resume)


def _scaler():
    return torch.amp.GradScaler(device().type, init_scale=1024.0, growth_interval=2)


def _with_trainer(strategy, job, save, resume):
    trainer, model = make_trainer(strategy, job), Model(job)
    trainer.fit(model, DataLoader(range(job.accumulate)), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return weights(model)


def _with_fabric(strategy, job, save, resume):
    plugins = FabricMixedPrecision("16-mixed", device().type, _scaler()) if job.scaled else None
    fabric, bare = L.Fabric(strategy=strategy, plugins=plugins, **placement(job)), Model(job)
    fabric.launch()
    if job.norm:
        nn.SyncBatchNorm.convert_sync_batchnorm(bare)
    model, optimizer = fabric.setup(bare, bare.configure_optimizers())
    state = {"model": model, "optimizer": optimizer, "batches": 0}
    if resume:
        fabric.load(resume, state)
    for index in range(state["batches"], job.batches):
        steps = (index + 1) % job.accumulate == 0
        with fabric.no_backward_sync(model, enabled=not steps):
            fabric.backward(model(index) / job.accumulate)
        if steps:
            if job.clip:
                fabric.clip_gradients(model, optimizer, max_norm=job.clip, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
    if save:
        fabric.save(save, state | {"batches": job.batches})
    return weights(bare)


def train_alone(job, compress=lambda gradients: None):
    """The oracle, in one process. It leaves out the steps that a scaler skips."""
    model = Model(job)
    optimizer = model.configure_optimizers()
    for first in range(0, job.batches, job.accumulate):
        indices = range(first, first + job.accumulate)
        if set(indices) & set(job.spoilt):
            continue
        for index in indices:
            (model(index) / job.accumulate).backward()
        compress({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
        if job.clip:
            nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()
        optimizer.zero_grad()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def distance(actual, expected):
    """The largest difference between two sets of weights. NaN if either holds one."""
    assert actual.keys() == expected.keys()
    return torch.stack([(actual[name] - expected[name]).abs().max() for name in expected]).max().item()
