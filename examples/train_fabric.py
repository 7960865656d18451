"""The GPT in a loop of your own: sharded by Fabric, with gradient accumulation and clipping."""

import argparse

import lightning as L
import torch
from gpt import GPT, Block, Corpus, next_token_loss, read_text
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep

ACCUMULATE = 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--accelerator", default="cpu", help="any of Lightning's, such as cuda")
    parser.add_argument("--steps", type=int, default=100, help="at most one pass over the text")
    options = parser.parse_args()

    strategy = lockstep.fabric.FSDPStrategy(auto_wrap_policy={Block})
    fabric = L.Fabric(strategy=strategy, accelerator=options.accelerator, devices=options.devices)
    fabric.launch()
    fabric.seed_everything(0, verbose=False)

    model = GPT()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    batches = fabric.setup_dataloaders(DataLoader(Corpus.from_text(read_text()).train, batch_size=8, shuffle=True))

    for number, batch in zip(range(1, options.steps * ACCUMULATE + 1), batches, strict=False):
        step, accumulating = divmod(number, ACCUMULATE)
        with fabric.no_backward_sync(model, enabled=bool(accumulating)):
            loss = next_token_loss(model, batch)
            fabric.backward(loss / ACCUMULATE)
        if accumulating:
            continue
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, options.steps) or step % 20 == 0:
            fabric.print(f"step {step}: loss {fabric.all_reduce(loss.detach()):.4f}")


if __name__ == "__main__":
    main()
