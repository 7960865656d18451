"""What the contestants train."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from examples.gpt import Corpus, LanguageModel, read_text


@dataclass(frozen=True)
class Work:
    """`batch` is a rank's. A step too short to time by itself, just after a sleep, has more `steps_per_turn`.

    `imports` names the large modules that `model` needs, so that they do not count as its memory.
    """

    model: Callable[[], L.LightningModule]
    dataset: Callable[[], Dataset]
    batch: int
    steps_per_turn: int = 1
    imports: tuple[str, ...] = ()

    def loader(self, rank, ranks, steps):
        """This rank's batches, the same for every contestant, in one epoch."""
        dataset = self.dataset()
        mine = [index % len(dataset) for index in range(rank, steps * self.batch * ranks, ranks)]
        return DataLoader(Subset(dataset, mine), self.batch)

    def state_bytes(self):
        """Weights, gradients and AdamW's two moments."""
        with torch.device("meta"):
            return 4 * sum(parameter.nbytes for parameter in self.model().parameters())


class Classifier(L.LightningModule):
    """100k parameters, and three metrics that are synced on every step."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch):
        features, labels = batch
        logits = self.layers(features)
        loss = F.cross_entropy(logits, labels)
        self.log("loss", loss, sync_dist=True)
        self.log("accuracy", (logits.argmax(1) == labels).float().mean(), sync_dist=True)
        self.log("largest_logit", logits.max(), sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class ConvNet(L.LightningModule):
    """Convolutions of one width, each followed by a BatchNorm."""

    def __init__(self, layers, width):
        super().__init__()
        self.layers = nn.Sequential()
        for inputs in (3, *[width] * (layers - 1)):
            self.layers.extend([nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()])
        self.layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)])

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


class Perplexed(LanguageModel):
    """It logs a value that is exact only if each step is recorded."""

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("perplexity", loss.exp())
        return loss


class Wrapped(L.LightningModule):
    """Trains the network that `build` returns, on `loss(network, *batch)`."""

    def __init__(self, build, loss):
        super().__init__()
        self.net, self.loss = build(), loss

    def training_step(self, batch):
        return self.loss(self.net, *batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _build_causal_lm(family, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, use_cache=False, **sizes))


def _next_token(net, tokens):
    return net(tokens, labels=tokens).loss


def _random_tokens(words, tokens):
    return TensorDataset(torch.randint(words, (32, tokens), generator=torch.Generator().manual_seed(0)))


def _images(size):
    generator = torch.Generator().manual_seed(0)
    samples = 2**12
    images = torch.randn(samples, 3, size, size, generator=generator)
    return TensorDataset(images, torch.randint(10, (samples,), generator=generator))


def _noise():
    # Too many samples to learn by heart: a loss near zero brings denormal numbers, which are slow.
    generator = torch.Generator().manual_seed(0)
    samples = 2**16
    return TensorDataset(
        torch.randn(samples, 128, generator=generator), torch.randint(10, (samples,), generator=generator)
    )


def _text():
    return Corpus.from_text(read_text(), context=64).train


def gpt(blocks, width):
    return Work(partial(LanguageModel, blocks, width, heads=max(1, width // 64), learning_rate=1e-3), _text, batch=2)


def causal_lm(family, blocks, width, mlp, words, tokens, heads=4, key_heads=4, batch=1, **others):
    """A model of Transformers, unedited and with its own loss, on sequences of `tokens`."""
    build = partial(
        _build_causal_lm,
        family,
        num_hidden_layers=blocks,
        hidden_size=width,
        intermediate_size=mlp,
        vocab_size=words,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        **others,
    )
    return Work(
        partial(Wrapped, build, _next_token),
        partial(_random_tokens, words, tokens),
        batch,
        imports=(f"transformers.models.{family}.modeling_{family}", "transformers.models.auto.modeling_auto"),
    )


llama = partial(causal_lm, "llama")


def narrow_llama(blocks=8):
    return llama(blocks, width=64, mlp=128, words=256, tokens=16, key_heads=2)


def wide_llama(blocks, tokens, batch):
    return llama(blocks, width=512, mlp=1408, words=4096, tokens=tokens, heads=8, key_heads=2, batch=batch)


def mixture(tokens, blocks=2, width=128, experts=32, picks=8):
    """Qwen3-MoE, whose experts are as wide as the model."""
    sizes = {"moe_intermediate_size": width, "num_experts": experts, "num_experts_per_tok": picks}
    return causal_lm("qwen3_moe", blocks, width, width, 256, tokens, key_heads=2, head_dim=width // 4, **sizes)


def long_work(blocks=16, tokens=4096):
    return llama(blocks, width=128, mlp=512, words=256, tokens=tokens)


REFERENCE = gpt(8, 512)
COMPUTE_HEAVY = replace(REFERENCE, batch=16)
NARROW = gpt(8, 16)
HOST_BOUND = gpt(32, 16)
RECORDED = replace(HOST_BOUND, model=partial(Perplexed, 32, 16, heads=1, learning_rate=1e-3))
DEEP = gpt(320, 16)
WIDE = gpt(12, 1024)
TENFOLD = gpt(20, 1024)
CONVNET = Work(partial(ConvNet, 16, 64), partial(_images, 32), batch=16)
NARROW_CONVNET = Work(partial(ConvNet, 32, 8), partial(_images, 4), batch=2)
MLP = Work(Classifier, _noise, batch=32, steps_per_turn=10)
LANGUAGE_MODEL = llama(blocks=4, width=256, mlp=688, words=32_000, tokens=2048)
LONG = long_work()
