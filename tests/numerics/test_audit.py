"""The audit names a buffer that the data change, and the settings that silence it mean what they say."""

import warnings

import pytest
import torch
from torch import nn

import lightning_lockstep as lockstep
from tests.numerics.test_weights import Tagger, loader_of
from tests.support.platforms import everywhere, on
from tests.support.ranks import launch, run_ranks
from tests.support.training import Task, fabric_fit, fit, make_trainer


class Counting(nn.Module):
    def __init__(self, of_data):
        super().__init__()
        self.of_data = of_data
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().sum() if self.of_data else 1
        return x


def notices(train, kind, of_data, **safeguards):
    def build():
        task = Task()
        task.net.stem = nn.Sequential(task.net.stem, Counting(of_data))
        return task

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(kind, build, {"safeguards": safeguards})
    return sum("the buffer net.stem.1.total changes differently" in str(each.message) for each in caught)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize(("train", "kind"), [(fit, "ddp"), (fabric_fit, "fsdp")])
def test_a_buffer_that_the_data_change_gets_one_notice(train, kind):
    def work():
        quiet = [{"silence": "buffers, batchnorm"}, {"audit": False}]
        return [
            notices(train, kind, True),
            notices(train, kind, False),
            *(notices(train, kind, True, **q) for q in quiet),
        ]

    assert run_ranks(2, work) == [[1, 0, 0, 0], [0, 0, 0, 0]]


@on("cpu", "sim")
def test_weighted_terms_that_accumulation_cannot_keep_apart_stop_the_run():
    def work():
        trainer = make_trainer("ddp", accumulate_grad_batches=3)
        with pytest.raises(lockstep.LockstepError, match="Keep `weighted` on one term"):
            trainer.fit(Tagger("several terms"), loader_of({"seed": 0, "sampler": "in order"}))
        return trainer.global_step

    assert [outcome.value for outcome in launch(2, work, init=False)] == [0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"silence": ["batch_norm"]}, "'batch_norm', which is no finding. Choose from same_batches"),
        ({"audit": "false"}, "audit must be True or False, without quotes, not 'false'"),
        ({"raise_on_drift": None}, "raise_on_drift must be True or False"),
        ({"warn_after": "60"}, "warn_after must be a positive number"),
        ({"vanished_after": 0}, "vanished_after must be a positive number"),
        ({"silence": None}, "silence must be a list of findings"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        lockstep.Safeguards(**settings)
