"""Checkpoints of each format, as the release that added it wrote them. They must always open: never write them anew.

Two FSDP ranks trained `Line` for three steps of an epoch of four, with dropout and shuffling.
"""

from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from tests.support.ranks import rank, run_ranks
from tests.support.training import QUIET, weights

FOLDER = Path(__file__).parent / "format_1"
NAMES = ["full.ckpt", "sharded.ckpt", "../format_2/sharded.ckpt"]
SAVED = [[0.123046, 0.4334261], [-0.2965676, -0.2293412], [0.0157678, 0.4839006]]
FINAL = [[0.1117767, 0.2639093], [0.0594112, 0.1421602], [0.2017394, 0.5904095]]


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)

    def training_step(self, batch):
        return (self.layer(nn.functional.dropout(batch, 0.25)) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def train(path=None, options=None, **arguments):
    line, strategy = Line(), lockstep.FSDPStrategy(**options or {})
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **{**QUIET, **arguments})
    trainer.fit(line, DataLoader(torch.arange(16.0).view(8, 2) / 8, shuffle=True), ckpt_path=path, weights_only=True)
    return weights(line)["layer.weight"]


@pytest.mark.parametrize("name", NAMES)
def test_it_opens(name):
    checkpoint = lockstep.load_checkpoint(FOLDER / name, weights_only=True)
    assert checkpoint["global_step"] == checkpoint["optimizer_states"][0]["state"][0]["step"] == 3
    torch.testing.assert_close(checkpoint["state_dict"]["layer.weight"], torch.tensor(SAVED), atol=1e-6, rtol=0)


def test_it_resumes():
    for resumed in run_ranks(2, lambda: [train(FOLDER / name) for name in NAMES], init=False)[0]:
        torch.testing.assert_close(resumed, torch.tensor(FINAL), atol=1e-5, rtol=0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the pickled wrapper holds classes of torch 2.13")
def test_objects_of_ours_that_a_release_pickled_still_work():
    """A metric in the hyperparameters took our way of syncing it along, and `torch.save` took a whole wrapper."""

    def work():
        wrapper = torch.load(FOLDER / "pickled_wrapper.pt", weights_only=False)
        wrapper(torch.arange(8.0).view(4, 2) * (1 + rank()))[0].sum().backward()
        return load_arguments()["metric"].compute().item(), wrapper.module[0].weight.grad.tolist()

    def load_arguments():
        return torch.load(FOLDER / "pickled_metric.ckpt", weights_only=False)["hyper_parameters"]

    assert load_arguments()["safeguards"] == lockstep.Safeguards(warn_after=7)
    assert load_arguments()["metric"].compute() == 2
    first, second = run_ranks(2, work)
    assert first == second and first[0] == 4
