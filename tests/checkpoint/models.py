"""A model with everything that makes matching an optimizer's state hard."""

import torch
from torch import nn

from tests.support.training import WIDTH, Net, Task


class Adapted(nn.Module):
    """LoRA: a frozen base with a small trained detour."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(4, WIDTH).requires_grad_(False)
        self.down, self.up = nn.Linear(4, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def grouped_adamw(module, reverse=False):
    order = -1 if reverse else 1
    parameters = list(module.parameters())[::order]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.3},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    # With a larger epsilon, rounding does not decide the sign of a step.
    return torch.optim.AdamW(groups[::order], lr=0.02, eps=1e-3)


class Awkward(Task):
    def __init__(self, reverse=False):
        super().__init__(Net())
        self.reverse = reverse
        self.net.stem = Adapted()
        self.net.blocks[1].up.weight = self.net.blocks[0].up.weight
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("offset", torch.randn(2))

    def forward(self, x):
        return self.net(x) * self.temperature + self.offset

    def configure_optimizers(self):
        optimizer = grouped_adamw(self, self.reverse)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5), "interval": "step"}]


class TwoOptimizers(Task):
    """The second has no state until the second epoch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[: self.current_epoch + 1]:
            optimizer.step()

    def configure_optimizers(self):
        first = torch.optim.SGD(self.net.blocks.parameters(), lr=0.05, momentum=0.9)
        return first, torch.optim.Adam([*self.net.stem.parameters(), *self.net.head.parameters()], lr=0.01, eps=1e-3)
