"""The audit and the check for drift find what is there, and nothing in a correct program."""

import re
import warnings

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.nn import functional as F
from torch.utils import data
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from lightning_lockstep.torch_compat import local_tensor
from tests.numerics.test_weights import cross_entropy, rows, several_terms
from tests.support.platforms import everywhere, on
from tests.support.ranks import launch, rank, run_ranks
from tests.support.training import Task, dataset, fit, loader, make_fabric, make_trainer, seeded, weights


def warned(pattern, action, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action(*args, **kwargs)
    return [found[1] for each in caught if (found := re.search(pattern, str(each.message)))]


class Stream(data.IterableDataset):
    def __init__(self, splits):
        self.splits = splits

    def __iter__(self):
        return (dataset()[index] for index in range(36)[slice(rank(), None, 2) if self.splits else slice(None)])


def with_loss(loss):
    class Masked(Task):
        def loss(self, batch):
            return loss(self(batch[0]), batch[1])

    return Masked()


def with_layer(layer):
    task = Task()
    task.net.stem = nn.Sequential(task.net.stem, layer)
    return task


class Counting(nn.Module):
    def __init__(self, of_data):
        super().__init__()
        self.of_data = of_data
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().sum() if self.of_data else 1
        return x


def masked_mean(logits, labels):
    return (logits[..., 0].square() * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)


def summed_by_torch(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / max(1, int((labels >= 0).sum()))


def corrected(logits, labels):
    dist.all_reduce(total := (count := (labels >= 0).sum()).clone())
    return cross_entropy(logits, labels) * (2 * count / total.clamp(min=1))


def split(seed):
    return DataLoader(data.random_split(dataset(), [24, 12], torch.Generator().manual_seed(seed))[0], 3)


def tokens():
    return DataLoader(data.Subset(rows(), range(12, 30)), 3)


PROGRAMS = {
    "a stream": (["same_batches"], lambda: (Task(), DataLoader(Stream(False), 3))),
    "a stream that splits": ([], lambda: (Task(), DataLoader(Stream(True), 3))),
    "an unseeded split": (["other_data"], lambda: (Task(), split(rank()))),
    "a seeded split": ([], lambda: (Task(), split(0))),
    "a mask's sum": (["unequal_counts"], lambda: (with_loss(masked_mean), tokens())),
    "a selection": (["unequal_counts"], lambda: (with_loss(lambda x, y: x[y >= 0].square().mean()), tokens())),
    "a larger loss": (["unequal_counts"], lambda: (with_loss(lambda x, y: cross_entropy(x, y) + x.mean()), tokens())),
    "a sum's own": (["unequal_counts"], lambda: (with_loss(summed_by_torch), tokens())),
    "a mean's own": (
        ["unequal_counts"],
        lambda: (with_loss(lambda x, y: F.mse_loss(x[y >= 0], 0 * x[y >= 0])), tokens()),
    ),
    "corrected by hand": ([], lambda: (with_loss(corrected), tokens())),
    "weighed by us": ([], lambda: (with_loss(cross_entropy), tokens())),
    "weighted terms": ([], lambda: (with_loss(several_terms), tokens())),
    "equal counts": ([], lambda: (with_loss(lambda x, y: 2 * F.cross_entropy(x, y.argmax(1))), loader())),
    "BatchNorm": (["batchnorm"], lambda: (with_layer(nn.BatchNorm1d(8)), loader())),
    "frozen BatchNorm": ([], lambda: (with_layer(nn.BatchNorm1d(8).eval()), loader())),
    "SyncBatchNorm": ([], lambda: (with_layer(nn.SyncBatchNorm(8)), loader())),
    "a codebook": (["buffers"], lambda: (with_layer(Counting(True)), loader())),
    "a counter": ([], lambda: (with_layer(Counting(False)), loader())),
    "dropout": (["same_random_numbers"], lambda: (with_layer(nn.Dropout()), loader())),
    "shuffling": ([], lambda: (Task(), DataLoader(dataset(), 3, shuffle=True))),
}


def findings(name, kind="ddp", in_fabric=False, arguments=None, **options):
    def train():
        L.seed_everything(0, verbose=False)
        task, batches = PROGRAMS[name][1]()
        if not in_fabric:
            return make_trainer(kind, options, **arguments or {}).fit(task, batches)
        model, optimizer = (fabric := make_fabric(kind, options)).setup(task, task.configure_optimizers())
        for batch in fabric.setup_dataloaders(batches):
            optimizer.zero_grad()
            fabric.backward(model.training_step(batch, 0))
            optimizer.step()
        return None

    return warned(r"silence=\['(\w+)'\]", train)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize(("kind", "in_fabric"), [("ddp", False), ("fsdp", True)])
def test_each_finding_and_its_correct_twin(kind, in_fabric):
    first, second = run_ranks(2, lambda: {name: findings(name, kind, in_fabric) for name in PROGRAMS})
    assert first == {name: expected for name, (expected, _) in PROGRAMS.items()} and not any(second.values())


def test_silencing_and_terms_under_accumulation():
    def work():
        quiet = [{"silence": "buffers, batchnorm"}, {"audit": False}]
        assert not any(findings("BatchNorm", safeguards=each) for each in quiet)
        assert not findings("dropout", seed_per_rank=True) and not findings("dropout", "fsdp", True, seed_per_rank=True)
        return findings("weighted terms", arguments={"accumulate_grad_batches": 3})

    assert run_ranks(2, work)[0] == ["unequal_counts"]
    with pytest.raises(ValueError, match=r"'batch_norm', which is no finding\. Choose from same_batches"):
        lockstep.Safeguards(silence=["batch_norm"])


@on("cpu", "sim")
def test_each_ranks_own_random_numbers_resume_exactly():
    class Noisy(Task):
        def loss(self, batch):
            self.drawn.append(noise := torch.randn((), device=self.device))
            return super().loss([batch[0] + noise, batch[1]])

    def run(path=None):
        L.seed_everything(0, verbose=False)
        (task := Noisy()).drawn, saver = (
            [],
            L.pytorch.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=2),
        )
        trainer = make_trainer("ddp", {"seed_per_rank": True}, max_epochs=2, callbacks=saver, enable_checkpointing=True)
        trainer.fit(task, DataLoader(dataset(18), 3, shuffle=True), ckpt_path=path)
        return torch.stack(task.drawn).tolist(), weights(task)

    def work():
        drawn, whole = run()
        for step in (2, 4):
            torch.testing.assert_close(run(f"step={step}.ckpt"), (drawn[step:], whole), atol=0, rtol=0)
        return drawn

    assert set.isdisjoint(*map(set, run_ranks(2, work)))


DRIFT = r"DIFFERENT MODELS: the (.*? between ranks \d and \d)"


def drifting(at, what):
    class Drifting(Task):
        def on_train_batch_end(self, *args):
            if self.global_step == at and rank() == self.trainer.world_size - 1:
                if what == "rate":
                    self.optimizers().param_groups[0]["lr"] /= 2
                else:
                    local_tensor(self.net.blocks[1].up.bias).data[0] += 1e-6

    return Drifting


@everywhere
def test_drift_is_named_early_late_and_before_a_checkpoint():
    def saving():
        model = (fabric := make_fabric("ddp")).setup_module(task := Task())
        task.net.head.bias.data += rank()
        fabric.save("model.ckpt", {"model": model})

    def work():
        hybrid = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 1)}
        return [
            *warned(DRIFT, fit, "fsdp", drifting(1, "rate")),
            *warned(DRIFT, fit, "fsdp", drifting(6, "weight"), hybrid),
            *warned(DRIFT, saving),
            *warned(DRIFT, fit, "fsdp", Task),
        ]

    names = ["learning rate of group 0 of SGD", "parameter net.blocks.1.up.bias", "parameter net.head.bias"]
    assert run_ranks(2, work) == [[f"{name} differs between ranks 0 and 1" for name in names], []]


def test_drift_can_be_an_error_and_is_looked_for_every_hundred_steps():
    def work():
        trainer = make_trainer("ddp", {"safeguards": lockstep.Safeguards(raise_on_drift=True)})
        with pytest.raises(lockstep.LockstepError, match=r"net\.blocks\.1\.up\.bias differs"):
            trainer.fit(seeded(drifting(10, "weight")), loader(900))
        return trainer.global_step

    assert [outcome.value for outcome in launch(2, work, init=False)] == [99, 99]


def test_local_sgd_and_the_shards_of_replicas_are_no_drift():
    def work():
        state = local_sgd.PostLocalSGDState(None, dist.new_subgroups(1)[0], 0)
        options = {"ddp_comm_state": state, "ddp_comm_hook": local_sgd.post_localSGD_hook, "model_averaging_period": 4}
        hybrid = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)}
        return warned(DRIFT, fit, "ddp", Task, options) + warned(DRIFT, fit, "fsdp", Task, hybrid)

    assert run_ranks(4, work)[0] == []


def test_several_models_and_optimizers_in_fabric():
    def work():
        L.seed_everything(0, verbose=False)
        fabric, layers = make_fabric("ddp", {"seed_per_rank": True}), [nn.Linear(1, 1) for _ in range(2)]
        _, optimizers = zip(*(fabric.setup(each, torch.optim.SGD(each.parameters())) for each in layers), strict=True)
        drawn = torch.rand(()).item()  # as a split of the data would
        optimizers[0].param_groups[0]["lr"] += rank()
        return drawn, warned(r"MODELS: the (.*?) differs", fabric.save, "one.ckpt", {"first": layers[0]})

    [(drawn, found), (other, _)] = run_ranks(2, work)
    assert drawn == other and found == ["learning rate of group 0 of SGD"]
