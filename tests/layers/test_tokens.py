"""Context parallelism on models that are written by hand: what it must get right, and what it must refuse."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import lightning_lockstep as lockstep
from tests.layers.models import (
    LENGTH,
    WORDS,
    Tuner,
    assert_trains_like_one_process,
    by_fabric,
    by_trainer,
    families,
    language_model,
    samples,
)
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, launch, rank, run_ranks
from tests.support.training import Task, fit, make_fabric, make_trainer

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])
WIDTH, HEADS = 32, 4
DIVIDED = {"context_parallel_size": 2}


class Block(nn.Module):
    """`turn` has a factor for each position, and `condition` a vector for each sample."""

    def __init__(self):
        super().__init__()
        self.fused, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def attend(self, x, turn, mask):
        query, key, value = self.fused(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query * turn, key * turn, value, mask, is_causal=mask is None)
        return attended.transpose(1, 2).flatten(2)

    def forward(self, x, turn, mask=None, condition=0):
        return x + self.out(self.attend(F.layer_norm(x, [WIDTH]) + condition, turn, mask))


class Model(nn.Module):
    """`through` runs the blocks."""

    def __init__(self, through=None, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.through = through or in_order
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.bias = nn.Parameter(torch.randn(HEADS, LENGTH, LENGTH))

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        turn = (positions[:, None] * torch.linspace(0.1, 1, WIDTH // HEADS).to(tokens.device)).cos()
        return self.head(self.through(self, self.table(tokens), turn))


def in_order(model, x, turn, **arguments):
    for block in model.blocks:
        x = block(x, turn, **arguments)
    return x


def loss_of(model, batch, length=None):
    tokens = batch["input_ids"][:, :length]
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())


def mixing_between_blocks(model, x, turn):
    kept = []
    for block in model.blocks:
        x = block(x, turn)
        kept.append(x)
        x = x + x.roll(1, 1) / 2
    return x + sum(each.mean(1, keepdim=True) for each in kept)


def editing_between_blocks(model, x, turn):
    for block in model.blocks:
        x = block(x, turn)
        x[:, ::3] += 1
    return x


def checkpointed(reentrant):
    def through(model, x, turn):
        for block in model.blocks:
            x = checkpoint(block, x, turn, use_reentrant=reentrant)
        return x

    return through


class RecomputingAttention(Block):
    def attend(self, *args):
        return checkpoint(super().attend, *args, use_reentrant=False)


class WithSecondOutput(Block):
    def forward(self, x, turn):
        return super().forward(x, turn), x.flatten(0, 1).sigmoid()


def with_second_outputs(model, x, turn):
    for block in model.blocks:
        x, gates = block(x, turn)
        x = x + gates.view(x.shape).roll(1, 1)
    return x


def two_lengths(model, batch):
    """Rank 0 has 18 tokens of each."""
    return loss_of(model, batch, 35) + loss_of(model, batch, 36)


def adversarial(model, batch):
    embedded = []
    with getattr(model, "module", model).table.register_forward_hook(lambda *call: embedded.append(call[2])):
        loss = loss_of(model, batch)
    [gradient] = torch.autograd.grad(loss, embedded, retain_graph=True)
    return loss + 100 * (embedded[0] * gradient).sum()


def with_pooled_heads():
    def through(model, x, turn):
        x = in_order(model, x, turn)
        return x + sum(head(x.mean(1)) for head in model.pooled)[:, None]

    model = Model(through)
    model.pooled = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
    return model


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 48, 0.0, batch_first=True)


SPLITTABLE = {
    "plain": (Model, loss_of),
    "code between blocks": (lambda: Model(mixing_between_blocks), loss_of),
    "edits between blocks": (lambda: Model(editing_between_blocks), loss_of),
    "without the last block": (lambda: Model(lambda m, x, turn: m.blocks[1](m.blocks[0](x, turn), turn)), loss_of),
    "a condition": (lambda: Model(lambda m, x, turn: in_order(m, x, turn, condition=x.mean(1, True))), loss_of),
    "a learned bias": (lambda: Model(lambda m, x, turn: in_order(m, x, turn, mask=m.bias * 2)), loss_of),
    "a second output": (lambda: Model(with_second_outputs, WithSecondOutput), loss_of),
    "torch's layer": (lambda: Model(lambda m, x, _: nn.Sequential(*m.blocks)(x), encoder_layer), loss_of),
    "as long as a head is wide": (Model, lambda model, batch: loss_of(model, batch, WIDTH // HEADS)),
    "as long as wide": (Model, lambda model, batch: loss_of(model, batch, WIDTH)),
    "beside blocks without tokens": (with_pooled_heads, loss_of),
    "too short": (Model, lambda model, batch: loss_of(model, batch, 3)),
    "a sum": (Model, lambda model, batch: model(batch["input_ids"]).logsumexp(-1).sum() * 0.003),
    "two lengths, recomputed inside": (lambda: Model(block=RecomputingAttention), two_lengths),
    "two lengths, recomputed outside": (lambda: Model(checkpointed(False)), two_lengths),
    "reentrant": (lambda: Model(checkpointed(True)), loss_of),
}


@pytest.mark.sample(2)
@everywhere
@both
@pytest.mark.parametrize("size", [4, 2])
def test_models_by_hand_match_one_process(kind, size):
    def work():
        options = DIVIDED | {"defer_logits": True}
        rows = samples(count=9)  # the last batch has a sample for only one pair
        return {name: by_trainer(kind, options, build(), rows, loss) for name, (build, loss) in SPLITTABLE.items()}

    assert_trains_like_one_process(size, work, limit=240)


@pytest.mark.sample(1)
@everywhere
@both
def test_the_gradient_of_an_input_is_one_devices(kind):
    assert_trains_like_one_process(2, lambda: {"": by_fabric(kind, DIVIDED, Model(), samples(), adversarial)})


@pytest.mark.sample(1)
@everywhere
@both
def test_one_batch_may_be_too_short_to_divide_while_another_is_not(kind):
    def cut_short(model, batch):
        rows = [{"input_ids": row[None]} for row in batch["input_ids"]]
        losses = [loss_of(model, row, 3 if row["input_ids"][0, 0] % 2 else 9) for row in rows]
        return lockstep.weighted(sum(losses) / len(rows), len(rows))

    assert_trains_like_one_process(4, lambda: {"": by_trainer(kind, DIVIDED, Model(), samples(), cut_short)})


class OwnPositions(Block):
    def forward(self, x, turn):
        return super().forward(x, torch.arange(x.shape[1], device=x.device).cos()[:, None])


class OwnMask(Block):
    def forward(self, x, turn):
        return super().forward(x, turn, x.new_ones(x.shape[1], x.shape[1]).tril().triu(-4).bool())


class Convolving(Block):
    """Its gate begins at zero, so only the gradients show it."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x, turn):
        return super().forward(x, turn) + self.gate * F.pad(x, (0, 0, 1, -1))


class ByHand(Block):
    def attend(self, x, turn, mask):
        query, key, value = self.fused(x).chunk(3, -1)
        return (query @ key.mT / WIDTH).softmax(-1) @ value


class Normalising(Block):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(WIDTH), nn.AlphaDropout()

    def forward(self, x, turn):
        return self.dropout(self.norm(super().forward(x, turn).mT).mT)


class ScalingLatePositions(Block):
    def forward(self, x, turn):
        return super().forward(x, turn * (1 + (torch.arange(x.shape[1], device=x.device)[:, None] > 30)))


class WindowingLongInputs(OwnMask):
    def forward(self, x, turn):
        return super().forward(x, turn) if x.shape[1] > 30 else Block.forward(self, x, turn)


class ShiftingBehindZeros(Block):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.zeros(WIDTH))
        nn.init.zeros_(self.out.weight)

    def forward(self, x, turn):
        return super().forward(x, turn, condition=self.mix * x.roll(1, 1))


class Appending(Block):
    def forward(self, x, turn, terms):
        terms.append(x.mean())
        return super().forward(x, turn)


class OnImages(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 1, 3, padding=1), nn.Tanh())

    def forward(self, x, turn):
        return super().forward(x)


def on_images(model, x, turn):
    return in_order(model, x[:, None], turn)[:, 0]


class Stashing(Block):
    def forward(self, x, turn):
        self.penalty = self.out(x).mean(1).square().mean()
        return super().forward(x, turn)


def with_penalties(model, batch):
    return loss_of(model, batch) + sum(block.penalty for block in model.blocks)


def one_odd_block():
    model = Model()
    model.blocks.insert(1, Convolving())
    model.blocks.append(Convolving())
    return model


UNSPLITTABLE = {
    r"split model.blocks.0 \(OwnPositions\): .* gradient of .* is off by": (lambda: Model(block=OwnPositions), loss_of),
    r"split model.blocks.0 \(OwnMask\): its attention gets another mask": (lambda: Model(block=OwnMask), loss_of),
    r"split model.blocks.1 \(Convolving\): .* gradient of gate is off": (one_odd_block, loss_of),
    r"split model.blocks.0 \(ByHand\).*scaled_dot_product_attention": (lambda: Model(block=ByHand), loss_of),
    r"split model.blocks.0 \(Normalising\)": (lambda: Model(block=Normalising), loss_of),
    "with 37 tokens divided, its queries are off": (lambda: Model(block=ScalingLatePositions), loss_of),
    r"\(WindowingLongInputs\): its attention gets another": (lambda: Model(block=WindowingLongInputs), loss_of),
    r"\(ShiftingBehindZeros\)": (lambda: Model(block=ShiftingBehindZeros), loss_of),
    "changes a list or a dict": (lambda: Model(lambda m, x, turn: in_order(m, x, turn, terms=[]), Appending), loss_of),
    r"\(OnImages\): its first floats do not have three": (lambda: Model(on_images, OnImages), loss_of),
    r"loss uses a tensor from inside model.blocks.\d \(Stashing\)": (lambda: Model(block=Stashing), with_penalties),
    r"splits a model's repeated blocks, and Tuner has none": (lambda: nn.Linear(1, 1), loss_of),
}


def assert_refused(kind, cases, options=DIVIDED):
    for message, (build, loss) in cases.items():
        model = build()
        before = [each.clone() for each in model.parameters()]
        with pytest.raises(ValueError, match=message):
            make_trainer(kind, options).fit(task := Tuner(model, loss), DataLoader(samples(), 2))
        assert task.trainer.global_step == 0
        if kind == "ddp":
            assert all(torch.equal(one, other.cpu()) for one, other in zip(before, model.parameters(), strict=True))


@pytest.mark.sample(1)
@on("cpu", "native")
@both
def test_a_block_that_cannot_be_split_is_refused_by_name_on_every_rank(kind):
    run_ranks(2, assert_refused, kind, UNSPLITTABLE, init=False)


@families
def test_transformers_models_that_cannot_be_split_are_refused():
    def own_loss(model, batch):
        return model(**batch).loss

    def cache_of_a_training_pass(model, batch):
        return model(**batch, cache=model(**batch).cache).loss

    cases = {
        r"layers.0 \(Lfm2DecoderLayer\)": (
            lambda: language_model("lfm2", layer_types=["conv", "full_attention"], num_key_value_heads=2),
            own_loss,
        ),
        "attn_implementation='sdpa'": (lambda: language_model("llama", attn_implementation="eager"), own_loss),
        "does not divide the 3 attention heads of .*layers.0.*Choose one of 1, 3": (
            lambda: language_model("phi", num_attention_heads=3, hidden_size=48),
            own_loss,
        ),
        "the cache of an earlier pass": (lambda: language_model("llama"), cache_of_a_training_pass),
    }
    run_ranks(2, assert_refused, "fsdp", cases, init=False)


def test_mixed_precision_hides_no_small_fault():
    class Slight(Block):
        def forward(self, x, turn):
            return super().forward(x, turn) + 0.03 * x.roll(1, 1)

    def work():
        with pytest.raises(ValueError, match=r"cannot split model.blocks.0 \(Slight\)"):
            by_trainer("fsdp", DIVIDED, Model(block=Slight), samples(), loss_of, precision="bf16-mixed")

    run_ranks(2, work, init=False)


def test_a_size_that_does_not_divide_the_ranks_is_refused():
    def work():
        with pytest.raises(ValueError, match=r"context_parallel_size=2 does not divide .* 3\. Choose one of 1, 3"):
            fit("ddp", Task, DIVIDED)

    run_ranks(3, work, init=False)


@pytest.mark.parametrize("size", [0, -2, 1.5, True, "two"])
def test_a_size_that_is_no_count_is_refused(size):
    with pytest.raises(ValueError, match="context_parallel_size must be a whole number"):
        lockstep.FSDPStrategy(context_parallel_size=size)


class ByGlobalRank(IterableDataset):
    """From its `first` sample on, rank 1 has other labels than rank 0."""

    def __init__(self, first=0):
        self.first = first

    def __iter__(self):
        for index, row in enumerate(samples(count=16)):
            yield row | {"labels": row["labels"].roll(rank() * (index >= self.first))}


@everywhere
@pytest.mark.parametrize("stage", ["first step", "later step", "validation", "made in the step"])
def test_ranks_of_one_group_with_different_batches_are_an_error(stage):
    def work():
        trainer = make_trainer("fsdp", DIVIDED)
        run = trainer.validate if stage == "validation" else trainer.fit
        first = {"later step": 12, "made in the step": 99}.get(stage, 0)
        shift = rank() if stage == "made in the step" else 0
        task = Tuner(Model(), lambda model, batch: loss_of(model, {"input_ids": batch["input_ids"].roll(shift, 1)}))
        run(task, DataLoader(ByGlobalRank(first), 2))

    for outcome in launch(2, work, init=False):
        assert "With context_parallel_size=2, ranks 0, 1 share the work on one batch" in outcome.error
        assert "but they have different batches" in outcome.error
        assert "distributed_sampler_kwargs" in outcome.error


class Dropping(Block):
    """It notes its masks: one for each element, and one for each sample."""

    def forward(self, x, turn):
        of_elements = F.dropout(torch.ones_like(x), 0.5, self.training)
        of_samples = x.new_empty(len(x), 1, 1).bernoulli_(0.5) if self.training else x.new_ones(len(x), 1, 1)
        self.masks = [of_elements[:, :18].cpu(), of_samples.cpu()]
        return x + of_elements * of_samples * super().forward(x, turn)


@pytest.mark.sample(1)
@on("cpu", "sim", "cuda")
@both
def test_each_rank_has_its_own_dropout_and_recomputation_repeats_it(kind):
    def train(**options):
        drawn = []

        def noting(model, batch):
            loss = loss_of(model, batch)
            drawn.append([*model.blocks[0].masks, model.blocks[1].masks[0], torch.rand(2, 3, device=device()).cpu()])
            return loss

        rows = samples(count=12)
        return by_trainer(kind, DIVIDED | options, Model(block=Dropping), rows, noting), drawn

    def work():
        (kept, drawn), (recomputed, _) = train(), train(activation_checkpointing_policy={Dropping})
        torch.testing.assert_close(recomputed, kept, atol=1e-6, rtol=0)
        return [torch.stack(each) for each in zip(*drawn, strict=True)]

    (first, of_samples, second, after), theirs = run_ranks(2, work, init=False)
    assert (first != theirs[0]).float().mean() > 0.4 and (first != second).float().mean() > 0.4
    assert not torch.equal(first[0], first[1])
    assert torch.equal(of_samples, theirs[1]) and 0 < of_samples.mean() < 1
    assert torch.equal(after, theirs[3])


def test_fabric_refuses_an_option_only_if_none_of_its_modules_can_use_it():
    def step(*modules):
        fabric = make_fabric("ddp", DIVIDED | {"defer_logits": True})
        *_, (probe, optimizer) = (fabric.setup(each, torch.optim.SGD(each.parameters())) for each in modules)
        fabric.backward(probe(torch.ones(2, 4)).sum())
        try:
            optimizer.step()
        finally:
            fabric.strategy.teardown()

    def work():
        step(Model(), nn.Linear(4, 1))
        with pytest.raises(ValueError, match="found no head in Linear"):
            step(nn.Linear(4, 1))

    run_ranks(2, work, init=False)
