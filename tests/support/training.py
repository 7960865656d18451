"""Small models, and runs that are the same program on one process and on N ranks."""

import os

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_lockstep as lockstep
from tests.support import platforms
from tests.support.oracles import oracle
from tests.support.ranks import device, rank, run_ranks, world_size

GLOBAL_BATCH = 6
WIDTH = 8
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 13), nn.Linear(13, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def is_block(module):
    return isinstance(module, Block)


class Net(nn.Module):
    def __init__(self, blocks=2):
        super().__init__()
        self.stem = nn.Linear(4, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Task(L.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = Net() if net is None else net

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return sgd(self.parameters())


def sgd(parameters):
    """Unlike Adam it shows a wrong scale, and with weight decay a gradient of zero in place of None."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def dataset(samples=36):
    """Inputs, targets and each sample's index."""
    generator = torch.Generator().manual_seed(1)
    inputs, targets = torch.randn(samples, 4, generator=generator), torch.randn(samples, 2, generator=generator)
    return TensorDataset(inputs, targets, torch.arange(samples))


def loader(samples=36):
    return DataLoader(dataset(samples), batch_size=GLOBAL_BATCH // world_size())


def batches(samples=36):
    """This rank's share of each global batch, for loops without Lightning."""
    whole = DataLoader(dataset(samples), GLOBAL_BATCH)
    return [[field[rank() :: world_size()].to(device()) for field in batch] for batch in whole]


def ones(*shape):
    return torch.ones(*shape, device=device())


def is_reference():
    return "RANK" not in os.environ


def strategy_for(kind, front_end=lockstep, **options):
    """The reference process trains without us."""
    if is_reference():
        return "auto"
    return {"ddp": front_end.DDPStrategy, "fsdp": front_end.FSDPStrategy}[kind](
        **platforms.current().strategy_options() | options
    )


def placement(front_end, **arguments):
    """The arguments of a Trainer or a Fabric that put it on the platform, and then those given."""
    kind = platforms.current().device_type
    arguments = {"accelerator": kind, "devices": world_size(), **arguments}
    if (kind, arguments.get("precision")) in [("sim", "bf16-mixed"), ("sim", "16-mixed"), ("cpu", "16-mixed")]:
        # Given the name alone, Lightning would autocast for "cuda", or turn to bf16.
        arguments["plugins"] = front_end.plugins.MixedPrecision(arguments.pop("precision"), kind)
    return arguments


def make_trainer(kind, options=None, **arguments):
    arguments = placement(L.pytorch, **{"max_epochs": 1, **QUIET, **arguments})
    return L.Trainer(strategy=strategy_for(kind, **options or {}), **arguments)


def make_fabric(kind, options=None, **arguments):
    fabric = L.Fabric(strategy=strategy_for(kind, lockstep.fabric, **options or {}), **placement(L.fabric, **arguments))
    fabric.launch()
    return fabric


def shard(module, **options):
    """Without Lightning. The reference process keeps its module whole."""
    return module if is_reference() else lockstep.shard(module, **{"device_id": device(), **options})


def seeded(build, *args, **kwargs):
    """Every rank gets another seed, and the reference gets rank 0's."""
    torch.manual_seed(rank())
    return build(*args, **kwargs)


def weights(module):
    with lockstep.summon_full_params(module, writeback=False):
        return {name: value.detach().cpu().clone() for name, value in module.state_dict().items()}


def fit(kind, build=Task, options=None, samples=36, **arguments):
    task = seeded(build)
    make_trainer(kind, options, **arguments).fit(task, loader(samples))
    return weights(task)


def fabric_fit(kind, build=Task, options=None, accumulate=1, clip=None, **arguments):
    fabric = make_fabric(kind, options, **arguments)
    task = seeded(build)
    model, optimizer = fabric.setup(task, task.configure_optimizers())
    for index, batch in enumerate(fabric.setup_dataloaders(loader())):
        accumulating = (index + 1) % accumulate != 0
        with fabric.no_backward_sync(model, enabled=accumulating), fabric.autocast():
            loss = model.training_step(batch, index) / accumulate
            fabric.backward(loss)
        if not accumulating:
            if clip:
                fabric.clip_gradients(model, optimizer, **clip)
            optimizer.step()
            optimizer.zero_grad()
    return weights(task)


def assert_like_one_process(size, function, *args, atol=1e-5, **options):
    """Returns the ranks' results."""
    expected = oracle(function, *args)
    results = run_ranks(size, function, *args, **{"init": False, **options})
    for result in results:
        torch.testing.assert_close(result, expected, atol=atol, rtol=0)
    return results


def both_front_ends(kind, build, options=None):
    return {"trainer": fit(kind, build, options), "fabric": fabric_fit(kind, build, options)}
