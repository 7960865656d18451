"""A RegNet-style network on scikit-learn's digits, with BatchNorm synchronised across the ranks, on CPU too."""

import argparse

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import lightning_lockstep as lockstep

GROUP_WIDTH = 8


def normalised_convolution(inputs, outputs, size, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class SqueezeAndExcitation(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width // 4, 1), nn.ReLU(), nn.Conv2d(width // 4, width, 1)
        )

    def forward(self, x):
        return x * self.gate(x).sigmoid()


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride=1):
        super().__init__()
        self.branch = nn.Sequential(
            normalised_convolution(inputs, width, 1),
            nn.ReLU(),
            normalised_convolution(width, width, 3, stride, groups=width // GROUP_WIDTH),
            nn.ReLU(),
            SqueezeAndExcitation(width),
            normalised_convolution(width, width, 1),
        )
        reshapes = inputs != width or stride != 1
        self.shortcut = normalised_convolution(inputs, width, 1, stride) if reshapes else nn.Identity()

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


class DigitClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(normalised_convolution(1, 16, 3), nn.ReLU())
        self.blocks = nn.Sequential(Bottleneck(16, 16), Bottleneck(16, 32, stride=2), Bottleneck(32, 32))
        self.head = nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="fsdp")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--accelerator", default="cpu", help="any of Lightning's, such as cuda")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--precision", default="32-true", help="with 64-true, any number of devices gives one result")
    options = parser.parse_args()
    lockstep.register()

    L.seed_everything(0, verbose=False)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    train, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [1440, 357])

    model = DigitClassifier()
    trainer = L.Trainer(
        strategy=options.strategy,
        accelerator=options.accelerator,
        devices=options.devices,
        precision=options.precision,
        max_epochs=options.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(train, batch_size=max(1, 48 // options.devices), shuffle=True))
    # The test set does not divide by two, and still each image counts once.
    [metrics] = trainer.test(model, DataLoader(test, batch_size=64), verbose=False)
    trainer.print(f"\nAccuracy: {metrics['accuracy']:.4f} on {len(test)} images")


if __name__ == "__main__":
    main()
