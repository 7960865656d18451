"""Clipping for a fused optimizer under mixed precision. Lightning refuses it, so the reference's is not fused."""

import pytest
import torch

from tests.support.oracles import oracle
from tests.support.platforms import everywhere
from tests.support.ranks import run_ranks
from tests.support.training import Task, fabric_fit, fit, is_reference, seeded

LIMIT = 0.02


class Fused(Task):
    def forward(self, x):
        return self.net(x).float()

    def loss(self, batch):
        return super().loss(batch) / 8  # or the loss scaler's first factor would overflow

    def configure_optimizers(self):
        """With so large an `eps`, the update shows the gradient's scale."""
        return torch.optim.AdamW(self.parameters(), lr=1.0, eps=1.0, weight_decay=0, fused=not is_reference())


class SkipsAndClipsTwice(Fused):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 2 else self.loss(batch)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 2 * LIMIT, "norm")
        self.clip_gradients(optimizer, LIMIT, "norm")


class Manual(Fused):
    """On one process it clips in a hook, where Lightning has unscaled the gradients."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        if not is_reference():
            self.clip_gradients(optimizer, LIMIT, "norm")
        optimizer.step()

    def on_before_optimizer_step(self, optimizer):
        if is_reference():
            self.clip_gradients(optimizer, LIMIT, "norm")


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_update_is_that_of_clipped_gradients(kind, precision):
    def work():
        return [
            fit(kind, Fused, precision=precision, gradient_clip_val=LIMIT),
            fit(kind, SkipsAndClipsTwice, precision=precision),
            fit(kind, Manual, precision=precision),
            fabric_fit(kind, Fused, precision=precision, clip={"max_norm": LIMIT}),
            fabric_fit(kind, Fused, precision=precision, clip={"clip_val": LIMIT / 10}),
        ]

    def flat(weights):
        return torch.cat([weight.flatten() for weight in weights.values()])

    start = flat(oracle(lambda: dict(seeded(Fused).state_dict())))
    expected = oracle(work)
    for results in run_ranks(2, work, init=False):
        for found, wanted in zip(map(flat, results), map(flat, expected), strict=True):
            assert (found - wanted).norm() < 0.03 * (wanted - start).norm()
