"""A small GPT over bytes, and its data. Nothing here knows how many devices will train it."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        projected = self.query_key_value(self.attention_norm(x))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    """Maps up to `context` tokens to the logits of each one's successor."""

    def __init__(self, blocks=2, width=128, heads=4, context=64):
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(blocks))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def next_token_loss(model, batch):
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


class LanguageModel(L.LightningModule):
    def __init__(self, blocks=2, width=128, heads=4, context=64, learning_rate=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.gpt = GPT(blocks, width, heads, context)

    def forward(self, tokens):
        return self.gpt(tokens)

    def training_step(self, batch):
        loss = next_token_loss(self, batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", next_token_loss(self, batch), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)

    @torch.no_grad()
    def sample(self, prompt, length=300, temperature=0.7, seed=0):
        """`prompt` and `length` more bytes. A sharded model needs every rank to call it."""
        generator = torch.Generator().manual_seed(seed)
        tokens = list(prompt.encode())
        for _ in range(length):
            logits = self(torch.tensor([tokens[-self.gpt.context :]], device=self.device))[0, -1]
            chances = (logits.float().cpu() / temperature).softmax(-1)
            tokens.append(torch.multinomial(chances, 1, generator=generator).item())
        return bytes(tokens).decode(errors="replace")


@dataclass
class Corpus:
    """Both sets hold (inputs, targets) pairs of `context` tokens."""

    train: TensorDataset
    validation: TensorDataset

    @classmethod
    def from_text(cls, text, context=64):
        """Cut the text's UTF-8 bytes into windows, and hold the last twentieth out."""
        data = bytearray(text.encode())
        if len(data) < (needed := 20 * context + 1):
            raise ValueError(f"The text has {len(data)} bytes, too few to train on: give at least {needed}.")
        windows = torch.frombuffer(data, dtype=torch.uint8).long().unfold(0, context + 1, context)
        held_out = len(windows) // 20
        parts = windows.split([len(windows) - held_out, held_out])
        return cls(*(TensorDataset(part[:, :-1], part[:, 1:]) for part in parts))


def read_text(path=None, encoding=None):
    """A file's text, UTF-8 unless `encoding` says otherwise. Without a path, Python's language reference."""
    if path is None:
        return "\n".join(topics.values())
    try:
        text = Path(path).read_text(encoding or "utf-8")
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding or 'UTF-8'} text ({error}). Name its --encoding.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters: it is damaged, not text, or needs another --encoding.")
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))
