"""A loss that is made of means and sums gives one process's gradient, unedited."""

import math
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils import checkpoint, data
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from tests.support import simulator
from tests.support.libraries import hugging_face, imports
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, launch, rank, run_ranks, world_size
from tests.support.training import Net, Task, is_reference, make_fabric, make_trainer, seeded, weights

TOKENS, BATCH = 7, 18
both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def rows(count, seed=0):
    """Rows have from no to all targets. In the second batch, only the first row has any."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, TOKENS, 4, generator=generator)
    labels = torch.randint(2, (count, TOKENS), generator=generator)
    lengths = torch.randint(-2, TOKENS + 1, (count, 1), generator=generator)
    lengths[BATCH : 2 * BATCH] = 0
    lengths[::BATCH] = TOKENS
    return data.TensorDataset(inputs, labels.masked_fill(torch.arange(TOKENS) >= lengths, -100))


def on_device():
    """This rank's own batches, which need no copy from the host."""
    return iter([[field.to(device()) for field in batch] for batch in DataLoader(rows(9 * 5, rank()), 5)])


def errors(out, labels):
    return (out[..., 0] - labels.clamp(min=0)).square()


def entropy(out, labels, **options):
    return F.cross_entropy(out.flatten(0, 1), labels.flatten(), **options)


def mask(labels):
    return labels >= 0


def corrected(out, labels):
    count = mask(labels).sum()
    total = count.clone()
    if not is_reference():
        dist.all_reduce(total)
    return entropy(out, labels, reduction="sum") / count.clamp(min=1) * (count * world_size() / total)


def by_the_ranks_mean_count(out, labels):
    count = mask(labels).sum().float()
    if not is_reference():
        dist.all_reduce(count)
    return entropy(out, labels, reduction="sum") / (count / world_size()).item()


def only_if_any(out, labels):
    return errors(out, labels)[mask(labels)].mean() if mask(labels).any() else 0 * out.sum()


def of_each_sample(out, labels):
    return torch.stack([out[row, : 1 + int(mask(labels[row]).sum())].square().mean() for row in range(len(out))]).mean()


def in_chunks(out, labels):
    pairs = zip(out.flatten(0, 1).split(16), labels.flatten().split(16), strict=True)
    sums = [checkpoint.checkpoint(F.cross_entropy, *pair, reduction="sum", use_reentrant=False) for pair in pairs]
    return sum(sums) / mask(labels).sum()


TERMS = {
    "a mean": lambda out, y: out.square().mean(),
    "mse": lambda out, y: F.mse_loss(out, out.detach() + 1),
    "cross-entropy": entropy,
    "label smoothing": lambda out, y: entropy(out, y, label_smoothing=0.2),
    "class weights": lambda out, y: entropy(out, y, weight=torch.arange(1.0, 3, device=out.device)),
    "soft labels": lambda out, y: F.cross_entropy(out[:, 0], out[:, 1].detach().softmax(-1)),
    "batchmean": lambda out, y: F.kl_div(out.log_softmax(-1), torch.full_like(out, 0.5), reduction="batchmean"),
    "a masked sum": lambda out, y: (errors(out, y) * mask(y)).sum() / mask(y).sum(),
    "a clamped count": lambda out, y: errors(out, y).where(mask(y), 0).sum() / mask(y).sum().clamp(min=1),
    "a Python count": lambda out, y: entropy(out, y, reduction="sum") / max(1, int(mask(y).sum())),
    "a reciprocal count": lambda out, y: (errors(out, y) * mask(y)).sum() * (1 / mask(y).sum()),
    "divided first": lambda out, y: (errors(out, y) * mask(y) / mask(y).sum()).sum(),
    "normalised weights": lambda out, y: (out[:, 0, 0].square() * (torch.ones_like(out[:, 0, 0]) / len(out))).sum(),
    "a mean over a mask's mean": lambda out, y: (errors(out, y) * mask(y)).mean() / mask(y).float().mean(),
    "selected rows": lambda out, y: F.smooth_l1_loss(out[mask(y)][:, 1], y[mask(y)].float()),
    "only if any": only_if_any,
    "a sum over the rows": lambda out, y: 0.1 * (out.square().sum() + out.abs().sum()) / len(out),
    "a sum, then a mean": lambda out, y: out.square().sum((1, 2)).mean() / 10,
    "a mean, then a sum": lambda out, y: out.square().mean(0).sum() / 10,
    "a mean for each task": lambda out, y: (out.square().mean((0, 1)) * torch.arange(2.0, device=out.device)).sum(),
    "a bare sum": lambda out, y: 0.01 * out.square().sum(),
    "a bare masked sum": lambda out, y: 0.02 * (errors(out, y) * mask(y)).sum(),
    "a bare sum of selected rows": lambda out, y: 0.02 * out[mask(y)].square().sum(),
    "torch's sum": lambda out, y: entropy(out, y, reduction="sum") / 50,
    "a squared norm": lambda out, y: 0.01 * out.norm() ** 2,
    "a mean of each sample's": of_each_sample,
    "in chunks": in_chunks,
    "a factor over the rows": lambda out, y: 0.5 / len(out) * out[..., 0].square().sum() / 10,
    "one over the items": lambda out, y: (1 / out.numel()) * out.square().sum(),
    "bits for each entry": lambda out, y: out.square().sum() / (len(out) * TOKENS * math.log(2)),
    "a bare sum with an odd factor": lambda out, y: 0.0137281 * out.abs().sum(),
    "a normalised mask": lambda out, y: (errors(out, y) * mask(y) / mask(y).float().mean()).mean(),
    "clamped": lambda out, y: entropy(out, y).nan_to_num().clamp(max=100),
    "an optional term first": lambda out, y: only_if_any(out, y) + (out - 1).square().mean(),
    "the time first": lambda out, y: out[..., 0].square().t().mean(1).sum() / 10,
}
# These hold only while every rank has samples.
BY_HAND = {
    "corrected": corrected,
    "by the ranks' mean count": by_the_ranks_mean_count,
    "a sum times the ranks": lambda out, y: 0.01 * out.square().sum() * world_size(),
}


class Mixed(Task):
    """Its loss is a sum of scaled terms, and perhaps a penalty on the weights."""

    def __init__(self, case):
        super().__init__(Net(1))
        self.case = case
        self.uncertainty = nn.Parameter(torch.tensor(0.3))

    def loss(self, batch):
        out = self(batch[0])
        terms = [(TERMS | BY_HAND)[name](out, batch[1]) * scale for name, scale in self.case["terms"]]
        if self.case.get("is_learned"):
            terms[0] = terms[0] * (-self.uncertainty).exp() + self.uncertainty
        if self.case.get("has_penalty"):
            weight = self.net.stem.weight
            terms.append(1e-2 * sum(parameter.square().sum() for parameter in self.net.head.parameters()))
            terms.append(1e-2 * weight[weight.detach() > 0].sum())
        return torch.stack(terms).sum() if self.case.get("is_stacked") else sum(terms)


def train(case):
    task = seeded(Mixed, case)
    accumulate = case.get("accumulate", 1)
    loader = DataLoader(rows(case.get("samples", 3 * BATCH), case.get("seed", 0)), BATCH // world_size())
    if case.get("loop", "trainer") == "trainer":
        make_trainer(case["kind"], accumulate_grad_batches=accumulate).fit(task, loader)
        return weights(task)
    fabric = make_fabric(case["kind"])
    model, optimizer = fabric.setup(task, task.configure_optimizers())
    for index, batch in enumerate(fabric.setup_dataloaders(loader), 1):
        with fabric.no_backward_sync(model, enabled=index % accumulate != 0):
            loss = model.training_step(batch, index) / accumulate
            fabric.backward(loss) if case["loop"] == "fabric" else loss.backward()
        if index % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return weights(task)


def quietly(function, cases):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The numbers will differ")
        return list(map(function, cases))


def assert_trained_alike(size, cases):
    expected = oracle(quietly, train, cases)
    for results in run_ranks(size, quietly, train, cases, init=False, limit=240):
        for case, result, wanted in zip(cases, results, expected, strict=True):
            torch.testing.assert_close(result, wanted, atol=1e-5, rtol=0, msg=lambda text, case=case: f"{case}: {text}")


def draw(dice):
    terms = [(name, dice.choice([1, 0.3, 1.5])) for name in dice.sample(sorted(TERMS), dice.randint(1, 3))]
    return {
        "terms": terms,
        "has_penalty": dice.random() < 0.3,
        "is_stacked": dice.random() < 0.3,
        "kind": dice.choice(["ddp", "fsdp"]),
        "loop": dice.choice(["trainer", "trainer", "fabric", "bare"]),
        "accumulate": dice.choice([1, 2, 4]),
        "samples": 3 * BATCH + dice.randint(1, BATCH),
        "seed": dice.randrange(100),
    }


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_drawn_losses_with_uneven_last_batches_and_accumulation(seed):
    dice = random.Random(seed)
    assert_trained_alike(2 + seed % 2, [draw(dice) for _ in range(10)])


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize(("kind", "loop"), [("fsdp", "fabric"), ("ddp", "trainer")])
def test_each_term_alone(kind, loop):
    cases = [{"terms": [(name, 1.0)], "kind": kind, "loop": loop} for name in TERMS | BY_HAND]
    assert_trained_alike(2, [*cases, cases[2] | {"is_learned": True}, cases[2] | {"has_penalty": True}])


def with_loss(loss):
    class Own(Task):
        def loss(self, batch):
            return loss(self(batch[0]), batch[1])

    return seeded(Own)


def notices(loss, samples=2 * BATCH, **safeguards):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer("ddp", {"safeguards": safeguards}).fit(with_loss(loss), DataLoader(rows(samples), BATCH // 2))
    return sum("couples the samples" in str(each.message) for each in caught)


def dice_score(out, labels, dims):
    guess, truth = out.sigmoid(), (labels > 0)[..., None].expand_as(out).float()
    return 1 - (2 * (guess * truth).sum(dims) / (guess.sum(dims) + truth.sum(dims))).mean()


def gathered(tensor):
    from torch.distributed.nn.functional import all_gather

    return torch.cat(all_gather(tensor))


def test_a_loss_that_couples_the_samples_gets_one_notice():
    coupled = [
        lambda out, y: dice_score(out, y, (0, 1, 2)),
        lambda out, y: dice_score(out, y, (0, 1)),
        lambda out, y: out.square().mean().sqrt(),
        lambda out, y: out.mean(0).square().sum(),
        lambda out, y: out.std(),
        lambda out, y: F.cross_entropy(out[:, 0] @ out[:, 1].T, torch.arange(len(out))),
    ]
    sound = [
        lambda out, y: dice_score(out, y, (1, 2)),
        lambda out, y: sum(dice_score(out[row], y[row], (0, 1)) for row in range(len(out))) / len(out),
        lambda out, y: dice_score(gathered(out), gathered(y), (0, 1, 2)),
    ]

    def work():
        return [notices(loss) for loss in coupled + sound] + [notices(coupled[0], silence="coupled_loss")]

    assert run_ranks(2, work) == [[1] * 6 + [0] * 4, [0] * 10]


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        with torch.enable_grad():
            leaf = logits.detach().requires_grad_()
            loss = F.cross_entropy(leaf, labels)
        [ctx.gradient] = torch.autograd.grad(loss, leaf)
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.gradient * gradient, None


def fused(out, labels):
    return Fused.apply(out.flatten(0, 1), labels.flatten())


@on("cpu", "sim")
@pytest.mark.parametrize("even_steps", [0, 5])
def test_a_loss_that_we_cannot_see_into_stops_where_the_targets_differ(even_steps):
    inputs, labels = rows(9 * BATCH).tensors
    labels.clamp_(min=0)[even_steps * BATCH, 0] = -100

    def work():
        trainer = make_trainer("ddp")
        with pytest.raises(lockstep.LockstepError, match=r"comes from Fused.*lockstep\.weighted.*'unequal_counts'"):
            trainer.fit(with_loss(fused), DataLoader(data.TensorDataset(inputs, labels), BATCH // 2))
        return trainer.global_step

    assert [outcome.value for outcome in launch(2, work, init=False)] == [even_steps] * 2


def test_it_goes_on_with_weighted_and_if_that_is_accepted():
    def work():
        marked = with_loss(lambda out, y: lockstep.weighted(fused(out, y), mask(y).sum()))
        make_trainer("ddp").fit(marked, DataLoader(rows(2 * BATCH), BATCH // world_size()))
        notices(fused, BATCH, silence="unequal_counts")
        return weights(marked)

    torch.testing.assert_close(run_ranks(2, work, init=False)[0], oracle(work), atol=1e-5, rtol=0)


class Language(Task):
    def __init__(self, family, **options):
        import transformers

        sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(family, **sizes, **heads, **options)
        super().__init__(transformers.AutoModelForCausalLM.from_config(config).train())
        self.curve = []

    def training_step(self, batch, batch_idx):
        ids, labels = batch
        loss = self.net(input_ids=ids, attention_mask=(labels >= 0).long(), labels=labels).loss
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *args):
        self.curve.append(float(self.trainer.callback_metrics["loss"]))


def texts():
    ids = torch.randint(53, (22, 9), generator=torch.Generator().manual_seed(0))
    lengths = torch.arange(22)[:, None] % 2 * 5 + 3
    return DataLoader(data.TensorDataset(ids, ids.masked_fill(torch.arange(9) >= lengths, -100)), 6 // world_size())


@pytest.mark.sample(1)
@imports("transformers.models.mixtral.modeling_mixtral")
@both
def test_the_balancing_loss_of_a_mixture_of_experts(kind):
    def work():
        from transformers.models.mixtral import modeling_mixtral

        stock = modeling_mixtral.load_balancing_loss_func
        task = seeded(Language, "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
        make_trainer(kind).fit(task, texts())
        assert modeling_mixtral.load_balancing_loss_func is stock
        return weights(task), torch.tensor(task.curve)

    torch.testing.assert_close(run_ranks(2, work, init=False)[1], oracle(work), atol=1e-5, rtol=0)


@hugging_face
@pytest.mark.parametrize("how", ["fused", pytest.param("compiled", marks=pytest.mark.slow)])
def test_the_labels_of_a_transformers_model_count_for_a_loss_that_we_cannot_see_into(how):
    def work():
        task = seeded(Language, "llama")
        net = task.net
        if how == "fused":
            net.loss_function = lambda logits, labels, **_: fused(logits[:, :-1], labels[:, 1:])
        else:
            task.net = torch.compile(net, backend="aot_eager")
        make_trainer("ddp").fit(task, texts())
        return weights(net), torch.tensor(task.curve)

    torch.testing.assert_close(run_ranks(2, work, init=False, limit=300)[1], oracle(work), atol=1e-5, rtol=0)


@on("sim")
@pytest.mark.parametrize("loop", ["trainer", "fabric"])
def test_a_steady_step_does_not_wait_for_the_device(loop):
    waits = []

    def loss(out, labels):
        waits.append(simulator.take_host_waits())
        names = ("label smoothing", "a clamped count", "a bare masked sum", "divided first")
        return lockstep.weighted(entropy(out, labels), mask(labels).sum()) + sum(TERMS[n](out, labels) for n in names)

    def work():
        task = with_loss(loss)
        batches = on_device()
        if loop == "trainer":
            make_trainer("ddp").fit(task, batches)
        else:
            model, optimizer = (fabric := make_fabric("ddp")).setup(task, task.configure_optimizers())
            for batch in batches:
                fabric.backward(model.training_step(batch, 0))
                optimizer.step()
        return waits[-2:]

    assert run_ranks(2, work) == [[{}, {}]] * 2


@on("cpu", "sim")
@pytest.mark.parametrize("count", [-1.0, float("nan"), float("inf")])
def test_weighted_refuses_a_bad_count_on_every_rank(count):
    def loss(out, labels):
        return lockstep.weighted(out.mean(), torch.full((), count if rank() else 3, device=out.device))

    def work():
        trainer = make_trainer("ddp")
        with pytest.raises((ValueError, lockstep.LockstepError), match="weighted takes as count one finite number"):
            trainer.fit(with_loss(loss), DataLoader(rows(BATCH), 3))
        return trainer.global_step

    assert [outcome.value for outcome in launch(2, work, init=False)] == [0, 0]
