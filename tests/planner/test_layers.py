"""Deferred logits, divided tokens and recomputation under DDP: in estimates, in plans and in the advice."""

import contextlib
import io
import re
from functools import partial

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_lockstep as lockstep
from benchmarks import planner as benchmark
from benchmarks.works import Work
from examples.gpt import GPT
from tests.support.libraries import hugging_face
from tests.support.ranks import in_process, run_ranks
from tests.support.training import make_fabric, make_trainer

RECOMPUTE = "activation_checkpointing_policy"
LENGTH, WIDTH, BLOCKS = 256, 32, 3
MANY_WORDS, FEW_WORDS = 4096, 64


def gpt(words=MANY_WORDS):
    net = GPT(BLOCKS, WIDTH, 4, LENGTH)
    net.tokens, net.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words, bias=False)
    return net


def next_token(net, tokens):
    return F.cross_entropy(net(tokens).flatten(0, 1), tokens.flatten())


def task(words=MANY_WORDS, loss=next_token):
    return benchmark.Wrapped(partial(gpt, words), loss)


def tokens():
    return TensorDataset(torch.zeros(16, LENGTH, dtype=torch.long))


def needs(module, ranks=2, mode="FULL_SHARD", **options):
    return lockstep.estimate(module, ranks, example=list(tokens()[:4]), accelerator="cpu", **options)[mode]


def planned(module, limit, ckpt_path=None, max_epochs=1, **options):
    options = {"sharding_strategy": "FULL_SHARD", "memory_limit": round(limit)} | options
    trainer = make_trainer("fsdp", options, limit_train_batches=1, max_epochs=max_epochs)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(module, DataLoader(tokens(), 4), ckpt_path=ckpt_path)
    return trainer


def defers(net):
    return "forward" in vars(net.head)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("words", "options"),
    [
        (MANY_WORDS, {"defer_logits": True}),
        (MANY_WORDS, {"defer_logits": True, "context_parallel_size": 2, RECOMPUTE: 2}),
        (FEW_WORDS, {"context_parallel_size": 2}),
    ],
)
def test_the_peak_is_within_a_tenth_of_a_real_runs(words, options):
    work = Work(partial(task, words), tokens, batch=4)
    expected = benchmark.predicted(work, **options)[0]["FULL_SHARD"].peak
    assert expected == pytest.approx(benchmark.measure(work, options)[0], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{RECOMPUTE: 2}, {"defer_logits": True}, {"context_parallel_size": 2}], ids=str)
def test_the_peak_of_ddp_is_within_a_tenth_of_a_real_runs(options, monkeypatch):
    work = Work(partial(task, 512), tokens, batch=4)
    monkeypatch.setattr(lockstep, "DDPStrategy", partial(lockstep.DDPStrategy, **options))
    expected = benchmark.predicted(work, **options)[0]["DDP"].peak
    assert expected == pytest.approx(benchmark.measure(work, None)[0], rel=0.1)


def test_an_estimate_counts_the_all_to_alls_and_ddps_recomputation():
    def main():
        module = task(FEW_WORDS)
        plain = needs(module, 4, "DDP", ranks_per_node=2)
        assert needs(module, 4, "DDP", **{RECOMPUTE: BLOCKS}).activations < 0.6 * plain.activations
        hidden_states = 4 * LENGTH * WIDTH * 4
        for size, share_between_nodes in ((2, 0), (4, 2 / 3)):
            split = needs(module, 4, "DDP", ranks_per_node=2, context_parallel_size=size)
            # In each pass a block trades queries, keys, values and its output, and the stack's result is joined.
            sent = 2 * hidden_states * (size - 1) / size * (BLOCKS * 4 / size + 1)
            assert split.sent - plain.sent == pytest.approx(sent)
            assert split.between_nodes - plain.between_nodes == pytest.approx(2 * sent * share_between_nodes)
            assert split.state == plain.state

    in_process(main)


def test_an_estimate_refuses_what_a_run_would_and_what_it_cannot_count():
    def main():
        for options, message in [
            ({"context_parallel_size": 0}, "must be a whole number"),
            ({"context_parallel_size": 3}, "does not divide the number of ranks, which is 8"),
            ({"context_parallel_size": 8}, r"the 4 attention heads of net.blocks.0 \(Block\)"),
            ({"defer_logits": 2}, "must be True, False or the head's name"),
            ({"defer_logits": "tail"}, "names no nn.Linear"),
        ]:
            with pytest.raises(ValueError, match=message):
                needs(task(), 8, **options)
        with pytest.raises(ValueError, match="splits a model's repeated blocks, and Linear has none"):
            lockstep.estimate(nn.Linear(4, 4), 2, example=torch.ones(1, 4), context_parallel_size=2)
        for name in ("defer_logits", "context_parallel_size"):
            with pytest.raises(ValueError, match=f"{name} changes only the activations"):
                lockstep.estimate(task(), 2, **{name: True if name == "defer_logits" else 2})

    in_process(main)


@pytest.mark.slow
def test_the_largest_batch_with_deferred_logits_fits():
    def main():
        module, limit = task(), 400_000_000
        rows = needs(module, defer_logits=True, memory_limit=limit).largest_batch
        example = [torch.zeros(rows, LENGTH, dtype=torch.long)]
        peak = lockstep.estimate(module, 2, example=example, accelerator="cpu", defer_logits=True)["FULL_SHARD"].peak
        assert 1.05 * peak == pytest.approx(limit, rel=0.02)

    in_process(main)


@pytest.mark.slow
@hugging_face
def test_transformers_mask_of_documents_counts_only_with_given_positions():
    def main():
        with torch.device("meta"):
            model = benchmark.WORKS["Llama"].model().net
        length = 2**15
        batch = {"input_ids": torch.zeros(1, length, dtype=torch.long)}
        plain, packed = (
            lockstep.estimate(model, 2, example=example, accelerator="cuda")["DDP"].activations
            for example in (batch, batch | {"position_ids": batch["input_ids"]})
        )
        assert plain < 4 * length**2 < packed - plain

    in_process(main)


class Watched(benchmark.Wrapped):
    def training_step(self, batch):
        self.deferred = defers(self.net)
        return super().training_step(batch)


def test_a_run_defers_logits_only_if_that_helps():
    def main():
        module = Watched(partial(gpt, MANY_WORDS), next_token)
        assert planned(module, 1e9).strategy.plan == {"sharding_strategy": "FULL_SHARD"}
        assert not module.deferred
        assert planned(module, 30e6).strategy.plan["defer_logits"]  # although it is sharded already
        assert module.deferred

    run_ranks(2, main, init=False)


@pytest.mark.slow
def test_a_checkpoint_keeps_deferred_logits_unless_the_user_refuses_them(tmp_path):
    def main():
        trainer = planned(task(), 30e6)
        assert trainer.strategy.plan == {"sharding_strategy": "FULL_SHARD", "defer_logits": True}
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        assert planned(task(), 1e9, tmp_path / "a.ckpt", max_epochs=2).strategy.plan == trainer.strategy.plan
        with pytest.raises(ValueError, match="It would fit with defer_logits=True, or with a batch of 1"):
            planned(task(), 30e6, tmp_path / "a.ckpt", defer_logits=False)

    run_ranks(2, main, init=False)


def accumulating(net, tokens):
    logits = net(tokens)
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten()) + logits.flatten().cumsum(0)[-1]


class Measured(benchmark.Wrapped):
    def __init__(self):
        super().__init__(partial(gpt, MANY_WORDS), None)
        self.perplexity = torchmetrics.text.Perplexity()

    def training_step(self, batch):
        logits = self.net(batch[0])
        self.perplexity.update(logits, batch[0])
        return F.cross_entropy(logits.flatten(0, 1), batch[0].flatten())


@pytest.mark.slow
@pytest.mark.parametrize(("build", "use"), [(partial(task, loss=accumulating), r"\w+"), (Measured, "a metric")])
def test_logits_that_the_step_needs_whole_are_not_deferred(build, use):
    def main():
        with pytest.raises(ValueError, match=f"saves little, as `{use}` needs them whole") as caught:
            planned(build(), 30e6)
        assert "defer_logits" not in str(caught.value)

    run_ranks(2, main, init=False)


@pytest.mark.slow
@pytest.mark.parametrize("given", [None, True])
def test_each_of_fabrics_models_gets_its_own_choice(given):
    def main():
        fabric = make_fabric("fsdp", {"sharding_strategy": "auto", "memory_limit": "35MB", "defer_logits": given})
        fabric.setup_dataloaders(DataLoader(tokens(), 4))
        wide, narrow, sharded = gpt(MANY_WORDS), gpt(FEW_WORDS), gpt(FEW_WORDS)
        lockstep.shard(sharded)
        for net in (narrow, wide, sharded):
            fabric.setup(net)
        fabric.setup(nn.Embedding(FEW_WORDS, WIDTH))  # it has no head
        return [defers(net) for net in (narrow, wide, sharded)]

    assert run_ranks(2, main, init=False)[0] == [bool(given), True, bool(given)]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("words", "given", "enough", "advice"),
    [
        (FEW_WORDS, {RECOMPUTE: 0}, {"context_parallel_size": 2}, f"{RECOMPUTE}=3, or with context_parallel_size=2"),
        (
            512,
            {RECOMPUTE: 0, "defer_logits": False},
            {RECOMPUTE: 3, "defer_logits": True},
            f"defer_logits=True, {RECOMPUTE}=3",
        ),
    ],
    ids=["each alone", "together"],
)
def test_when_nothing_fits_the_error_names_the_options_that_do(words, given, enough, advice):
    limit = 1.06 * in_process(lambda: needs(task(words), **given | enough).peak)

    def main():
        with pytest.raises(ValueError, match=f"It would fit with {re.escape(advice)}"):
            planned(task(words), limit, **given)
        assert planned(task(words), limit, **given | enough).strategy.plan == {"sharding_strategy": "FULL_SHARD"}

    run_ranks(2, main, init=False)


@pytest.mark.slow
def test_ranks_that_share_a_batch_still_divide_the_state():
    def main():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            options = {"memory_limit": "1GB", "context_parallel_size": 2}
            make_trainer("fsdp", options, limit_train_batches=1).fit(task(), DataLoader(tokens(), 4))
        return printed.getvalue()

    peak = in_process(lambda: needs(task(), context_parallel_size=2).peak)
    assert f"It needs about {peak / 1e6:.1f} MB" in run_ranks(2, main, init=False)[0]
