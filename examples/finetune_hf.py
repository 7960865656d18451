"""Fine-tune a Hugging Face language model that no rank ever holds whole.

The model is built on the meta device, and its pretrained weights stream from disk into the shards. At the end, rank 0
loads it the ordinary way too, to show that the first loss was the same. Needs transformers.
"""

import argparse
import math
import sys
from pathlib import Path

import lightning as L
import torch
from gpt import read_text
from huggingface_hub import snapshot_download
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import lightning_lockstep as lockstep

CONTEXT = 64


class FineTuner(L.LightningModule):
    def __init__(self, folder):
        super().__init__()
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        lockstep.load_pretrained(self.model, folder)  # only notes the source; the strategy reads it at set-up

    def training_step(self, tokens):
        loss = language_loss(self.model, tokens)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens):
        self.log("val_loss", language_loss(self.model, tokens), sync_dist=True, batch_size=len(tokens))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def language_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def main():
    options = parse()
    folder = options.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "*.model", "model*.safetensors"])
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(read_text(), verbose=False).input_ids)
    windows = tokens.unfold(0, CONTEXT, CONTEXT)
    train, held_out = windows[:-8], windows[-8:]

    L.seed_everything(0, verbose=False)
    module = FineTuner(folder)
    trainer = L.Trainer(
        strategy=lockstep.FSDPStrategy(),
        accelerator=options.accelerator,
        devices=options.devices,
        max_epochs=1,
        limit_train_batches=options.steps,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )

    def held_out_loss():
        return trainer.validate(module, DataLoader(held_out, batch_size=4), verbose=False)[0]["val_loss"]

    first = held_out_loss()
    trainer.fit(module, DataLoader(train, batch_size=2, shuffle=True))
    last = held_out_loss()
    if options.save:
        trainer.save_checkpoint(options.save)

    if trainer.is_global_zero:
        print(f"\nFirst loss: {first:.5f}\nAfter {trainer.global_step} steps: {last:.5f}")
        if options.compare:
            with torch.no_grad():
                plain = float(
                    language_loss(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), held_out)
                )
            print(f"The plain model's first loss: {plain:.5f}")
            if not math.isclose(first, plain, rel_tol=1e-5):
                sys.exit("The first losses differ.")


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--accelerator", default="cpu", help="any of Lightning's, such as cuda")
    parser.add_argument("--steps", type=int, default=10, help="at most one pass over the text")
    parser.add_argument("--save", metavar="FILE", help="write a checkpoint here")
    parser.add_argument("--no-compare", dest="compare", action="store_false", help="for a model too large for one rank")
    return parser.parse_args()


if __name__ == "__main__":
    main()
