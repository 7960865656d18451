"""Deferred logits give the values and gradients of plain ones, whatever is done with them."""

import copy
import pickle
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_lockstep.layers.logits.deferred import DeferredLogits
from lightning_lockstep.layers.logits.heads import defer_logits, find_heads
from lightning_lockstep.patches import Patches
from tests.layers.models import WORDS, families, language_model, with_lora
from tests.support.platforms import on
from tests.support.ranks import device, in_process, run_ranks
from tests.support.training import Net

ROWS, TOKENS, WIDTH, CLASSES = 3, 11, 8, 29


class Inputs:
    """What a loss needs beside the logits."""

    def __init__(self, dtype=torch.float64):
        generator = torch.Generator().manual_seed(0)
        self.targets = torch.randint(CLASSES, (ROWS, TOKENS), generator=generator).to(device())
        self.mask = (torch.rand(ROWS, TOKENS, generator=generator) > 0.3).to(device())
        self.labels = self.targets.masked_fill(~self.mask, -100)
        self.flat = self.labels.flatten()
        self.by_class = torch.rand(CLASSES, generator=generator, dtype=dtype).to(device())
        self.by_token = torch.rand(ROWS, TOKENS, generator=generator, dtype=dtype).to(device())
        self.soft = torch.rand(ROWS, TOKENS, CLASSES, generator=generator, dtype=dtype).softmax(-1).to(device())


def flat(logits):
    return logits.reshape(-1, CLASSES)


def picked(log_probabilities, x):
    return log_probabilities.gather(-1, x.targets[..., None]).squeeze(-1)


def differentiated_twice(logits, x):
    loss = F.cross_entropy(flat(logits - logits.logsumexp(-1, keepdim=True) / 2), x.flat)
    gradients = torch.autograd.grad(loss, list(x.head.parameters()), create_graph=True)
    return loss + sum(gradient.square().sum() for gradient in gradients)


def with_a_pass_before(logits, x):
    loss = F.cross_entropy(flat(logits), x.flat)
    (3 * loss).backward(retain_graph=True)
    return loss


def with_a_teacher(logits, x):
    with torch.inference_mode():
        targets = x.head(x.soft[..., :WIDTH] * 9).softmax(-1)
    return F.kl_div(logits.log_softmax(-1), targets.clone(), reduction="sum")


CHUNKED = {
    "mean": lambda z, x: F.cross_entropy(z.view(-1, z.size(-1)), x.flat),
    "sum": lambda z, x: F.cross_entropy(z.flatten(0, 1), x.flat, reduction="sum") / 7,
    "shifted": lambda z, x: F.cross_entropy(z[..., :-1, :].contiguous().view(-1, CLASSES), x.labels[:, 1:].flatten()),
    "transposed": lambda z, x: nn.CrossEntropyLoss()(z.transpose(1, 2), x.labels),
    "permuted": lambda z, x: F.cross_entropy(z.permute(0, 2, 1)[:, :, 1:], x.labels[:, 1:], reduction="none"),
    "another ignored": lambda z, x: F.cross_entropy(flat(z), x.targets.flatten(), ignore_index=3),
    "all ignored": lambda z, x: F.cross_entropy(flat(z), x.flat * 0 - 100, reduction="sum") + z.logsumexp(2).sum(),
    "token weights": lambda z, x: F.cross_entropy(flat(z), x.flat, reduction="none") * x.by_token.flatten(),
    "class weights": lambda z, x: F.cross_entropy(flat(z), x.flat, x.by_class),
    "smoothed": lambda z, x: F.cross_entropy(flat(z), x.flat, label_smoothing=0.1),
    "soft targets": lambda z, x: F.cross_entropy(flat(z), flat(x.soft)),
    "selected": lambda z, x: F.cross_entropy(z[x.mask], x.targets[x.mask]),
    "one sample": lambda z, x: F.cross_entropy(z[1], x.targets[1]) + F.cross_entropy(z[:, -1, :], x.targets[:, 0]),
    "one token": lambda z, x: F.cross_entropy(z[:1, 0], x.targets[:1, 0]),
    "in pieces": lambda z, x: sum(map(F.cross_entropy, flat(z).split(16), x.targets.flatten().split(16))),
    "in a loop": lambda z, x: sum(F.cross_entropy(row, targets) for row, targets in zip(z, x.targets, strict=True)),
    "capped": lambda z, x: F.cross_entropy(flat(torch.tanh(z / 0.5) * 0.5), x.flat),
    "padded": lambda z, x: F.cross_entropy(z[..., :20].reshape(-1, 20), x.flat.clamp(max=19)),
    "tempered": lambda z, x: F.cross_entropy(flat(z / (x.by_token[..., None] + x.head.bias[0].exp())), x.flat),
    "with a prior": lambda z, x: F.cross_entropy(flat(x.by_class.log() + z + x.head.bias), x.flat),
    "log-softmax": lambda z, x: F.nll_loss(F.log_softmax(flat(z), dim=-1), x.flat),
    "gathered": lambda z, x: (picked(z.log_softmax(-1), x) * x.mask).sum(1).sigmoid(),
    "indexed": lambda z, x: flat(z).softmax(1)[torch.arange(ROWS * TOKENS), x.targets.flatten()].log(),
    "z-loss": lambda z, x: F.cross_entropy(flat(z), x.flat) + torch.logsumexp(z, dim=-1).square().mean(),
    "entropy": lambda z, x: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "distilled": lambda z, x: F.kl_div(z.log_softmax(-1), (z.detach() * 2).softmax(-1), reduction="batchmean"),
    "accuracy": lambda z, x: F.cross_entropy(flat(z), x.flat) * (z.argmax(-1) != x.targets).sum(),
    "largest": lambda z, x: z.max(dim=-1).values + z.topk(3).values.mean(2) * torch.max(z, 2)[1] + z.square().mean(),
    "masked sums": lambda z, x: (-z.log_softmax(-1) * x.soft * x.mask[..., None] / x.mask.sum()).flatten(0, 1).sum(),
    "guarded": lambda z, x: torch.where(z.isinf() | (z > 1), 0, z * x.soft).masked_fill(~x.mask[..., None], 0).mean(-1),
    "other spellings": lambda z, x: (
        torch.take_along_dim(z[x.mask, ...], x.targets[x.mask][:, None], 1).sum()
        + torch.logsumexp(input=z[:, [-1], :], dim=2).sum() * z.max() * ~z.isnan().any()
    ),
    "a teacher in inference mode": with_a_teacher,
    "in a checkpoint": lambda z, x: checkpoint(F.cross_entropy, flat(z), x.flat, use_reentrant=False),
    "twice": with_a_pass_before,
    "second order": differentiated_twice,
}


def edited(logits, x):
    earlier_view, earlier_product = logits[:, 1:], logits * 2
    logits[..., 0] = -5
    return (
        earlier_view.logsumexp(-1).sum() + earlier_product.logsumexp(-1).sum() + F.cross_entropy(flat(logits), x.flat)
    )


def edited_through_a_view(logits, x):
    flat(logits).mul_(2)
    return F.cross_entropy(logits.transpose(1, 2), x.labels)


def read_without_gradients_first(logits, x):
    with torch.no_grad():
        spread = logits.std()
    return F.cross_entropy(flat(logits), x.flat) * spread


def hooked(logits, x):
    logits.register_hook(lambda gradient: gradient * 2)
    return F.cross_entropy(flat(logits), x.flat)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.logsumexp(-1).sum()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].softmax(-1) * gradient


WHOLE = {
    "sorted": lambda z, x: z.sort().values[..., 3],
    "over the tokens": lambda z, x: z.softmax(1)[:, 0] + z.mean(dim=1) + z.view(ROWS, -1)[:, :CLASSES],
    "joined": lambda z, x: torch.cat([x.soft, z]).square(),
    "a product": lambda z, x: z @ x.by_class,
    "as numbers": lambda z, x: z.sum() * z[0, 0].tolist()[2] * pickle.loads(pickle.dumps(z.detach()))[0, 0, 1],
    "edited": edited,
    "edited through a view": edited_through_a_view,
    "read without gradients first": read_without_gradients_first,
    "hooked": hooked,
    "edited through its data": lambda z, x: (z.data[:, 0].zero_(), z.logsumexp(-1))[1],
    "a custom function": lambda z, x: Fused.apply(z * 2),
    "a reentrant checkpoint": lambda z, x: checkpoint(lambda z: z * 2, z, use_reentrant=True).logsumexp(-1),
}


def outcome(use, defers, dtype=torch.float64, autocast=None, scale=1):
    """The result and all gradients, and the operations that needed whole logits."""
    torch.manual_seed(0)
    x = Inputs(dtype)
    x.head = nn.Linear(WIDTH, CLASSES, dtype=dtype).to(device())
    hidden = torch.randn(ROWS, TOKENS, WIDTH, dtype=dtype).to(device()).requires_grad_()
    whole_for = []
    with Patches() as patches:
        if defers:
            defer_logits([x.head], whole_for.append, patches)
        with torch.autocast(device().type, autocast, enabled=autocast is not None):
            result = use(x.head(hidden), x)
        probe = torch.randn(result.shape).to(result) + 2
        ((result * probe).sum() * scale).backward()
    return [each.detach().cpu() for each in (result + 0, hidden.grad, x.head.weight.grad, x.head.bias.grad)], whole_for


@on("cpu", "sim", "cuda")
def test_losses_need_no_whole_logits_and_any_other_use_is_right_too():
    def work():
        for name, use in (CHUNKED | WHOLE).items():
            expected, _ = outcome(use, defers=False)
            found, whole_for = outcome(use, defers=True)
            torch.testing.assert_close(found, expected, msg=lambda text: f"{name}: {text}")  # noqa: B023
            assert bool(whole_for) == (name in WHOLE), (name, whole_for)

    run_ranks(1, work)


STEPS = [
    lambda z, dice: z.transpose(dice.randrange(z.ndim), dice.randrange(z.ndim)),
    lambda z, dice: z.unsqueeze(dice.randrange(z.ndim + 1)),
    lambda z, dice: z.squeeze(),
    lambda z, dice: z.contiguous(),
    lambda z, dice: z.flatten(dice.randrange(z.ndim), -dice.randint(1, 2)),
    lambda z, dice: z.view(-1, z.shape[-1]),
    lambda z, dice: z.reshape(z.shape[::-1]),
    lambda z, dice: z[(slice(None),) * dice.randrange(z.ndim) + (dice.choice([0, -1, slice(1, None), slice(40)]),)],
    lambda z, dice: z[..., dice.choice([None, 0, slice(None, None, 2)])],
    lambda z, dice: z[torch.tensor([0, 0, -1])],
    lambda z, dice: z[:, torch.arange(z.shape[1]) % 2 == 0],
    lambda z, dice: z.chunk(dice.randint(1, 2), dice.randrange(z.ndim))[-1],
    lambda z, dice: z * torch.rand([size if dice.random() < 0.5 else 1 for size in z.shape], dtype=z.dtype),
    lambda z, dice: 1 - z.tanh() * z,
    lambda z, dice: z + z.detach(),
    lambda z, dice: z.softmax(dice.randrange(z.ndim)),
    lambda z, dice: z.sum(dice.randrange(z.ndim), keepdim=dice.random() < 0.5),
]


def test_any_chain_of_operations_gives_the_plain_result():
    def chain(seed):
        def use(logits, _):
            dice = random.Random(seed)
            for step in dice.choices(STEPS, k=5):
                logits = step(logits, dice)
            return logits.clone()

        return use

    def work():
        compared = 0
        for seed in range(400):
            try:
                expected, _ = outcome(chain(seed), defers=False)
            except (RuntimeError, IndexError, ValueError):
                continue
            found, _ = outcome(chain(seed), defers=True)
            torch.testing.assert_close(found, expected, msg=lambda text: f"seed {seed}: {text}")  # noqa: B023
            compared += 1
        return compared

    assert in_process(work) > 200


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 1024)], ids=str)
def test_under_autocast_it_is_as_near_to_float32_as_the_plain_loss(dtype, scale):
    def errors(use, defers):
        exact, _ = outcome(use, False, torch.float32, scale=scale)
        found, whole_for = outcome(use, defers, torch.float32, dtype, scale)
        assert not whole_for and [each.dtype for each in found] == [each.dtype for each in exact]
        return torch.stack([(one - other).norm() / other.norm() for one, other in zip(found, exact, strict=True)])

    def work():
        for name in ("mean", "token weights", "capped"):
            assert (errors(CHUNKED[name], True) < 2 * errors(CHUNKED[name], False) + 1e-4).all(), name

    in_process(work)


def test_no_tensor_is_as_large_as_the_logits():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if type(result) is torch.Tensor and not result.is_meta:
                self.numel = max(self.numel, result.untyped_storage().nbytes() // result.itemsize)
            return result

    def largest(name, defers):
        with Largest() as seen:
            outcome(lambda z, x: (setattr(seen, "numel", 0), CHUNKED[name](z, x))[1], defers)
        return seen.numel / (ROWS * TOKENS * CLASSES)

    for name in ("mean", "token weights", "gathered", "accuracy"):
        assert in_process(largest, name, False) >= 1 and in_process(largest, name, True) < 0.3


def test_kept_logits_have_their_old_values_and_hold_neither_graph_nor_needless_copies():
    def work():
        head, hidden = nn.Linear(WIDTH, CLASSES), torch.randn(TOKENS, WIDTH, requires_grad=True)
        expected = head(hidden.exp()).detach()
        with Patches() as patches:
            defer_logits([head], lambda _: None, patches)
            activation = hidden.exp()
            kept, graph = head(activation).detach(), weakref.ref(activation)
            del activation
            assert isinstance(kept, DeferredLogits) and graph() is None
            assert type(kept[-1].clone()) is torch.Tensor
            head.weight.data.zero_()
            torch.testing.assert_close(kept.logsumexp(1), expected.logsumexp(1))
            torch.testing.assert_close(kept.cumsum(0), expected.cumsum(0))
            assert type(copy.deepcopy(head)(hidden)) is type(pickle.loads(pickle.dumps(head))(hidden)) is torch.Tensor
        assert vars(head).keys() == vars(nn.Linear(1, 1)).keys()

    in_process(work)


def test_what_can_no_longer_be_computed_is_an_error():
    def work():
        head, hidden = nn.Linear(WIDTH, CLASSES), torch.randn(TOKENS, WIDTH)
        with Patches() as patches:
            defer_logits([head], lambda _: None, patches)
            logits = head(hidden)
            loss = logits.logsumexp(1).sum()
            for use in (
                logits.retain_grad,
                lambda: torch.autograd.grad(loss, logits),
                lambda: logits.register_hook(id),
            ):
                with pytest.raises(RuntimeError, match="gradient of deferred logits that have been used already"):
                    use()
            hidden += 1
            with pytest.raises(RuntimeError, match=r"after the head's input, .* was changed in place"):
                logits.detach().argmax(1)

    in_process(work)


@families
def test_the_head_is_found_or_the_error_shows_how_to_name_it():
    def names(model, wanted=True):
        heads = find_heads(model, wanted)
        return [name for name, layer in model.named_modules() if layer in heads]

    assert names(language_model("bert")) == ["cls.predictions.decoder"]
    assert names(nn.ModuleDict({"policy": language_model("gpt"), "value": nn.Linear(32, 1)})) == ["policy.head"]
    adapted = with_lora(language_model("llama", tie_word_embeddings=False), ["lm_head"])
    assert [layer.out_features for layer in find_heads(adapted, True)] == [WORDS, WORDS]
    assert names(adapted, "lm_head") == names(adapted)
    assert names(Net(), "head") == ["head"]
    with pytest.raises(ValueError, match=r"found no head in Net.*defer_logits='stem'"):
        find_heads(Net(), True)
    with pytest.raises(ValueError, match=r"defer_logits='lm_haed' names no nn\.Linear.*'lm_head'"):
        find_heads(language_model("llama"), "lm_haed")
