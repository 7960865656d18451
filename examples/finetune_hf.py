"""Fine-tune a Hugging Face language model that no rank ever holds whole.

The model is built on the meta device, and its pretrained weights stream from disk into the shards. At the end, rank 0
loads it the ordinary way too, to show that the first loss was the same. With --export, a process that imports only
Transformers loads the result, and must get the same logits. Needs transformers.
"""

import argparse
import json
import math
import subprocess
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
PLAIN_LOGITS = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(json.dumps(model(torch.tensor(json.loads(sys.argv[2]))).logits[:, -1].tolist()))
"""


class FineTuner(L.LightningModule):
    def __init__(self, folder, muon=False, export_to=None):
        super().__init__()
        self.muon, self.export_to = muon, export_to
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        lockstep.load_pretrained(self.model, folder)  # only notes the source; the strategy reads it at set-up

    def training_step(self, tokens):
        loss = language_loss(self.model, tokens)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens):
        self.log("val_loss", language_loss(self.model, tokens), batch_size=len(tokens))

    def configure_optimizers(self):
        if not self.muon:
            return torch.optim.AdamW(self.parameters(), lr=5e-5)
        # Muon is for the hidden layers' matrices. Embeddings, the head and vectors go to AdamW.
        tables = {layer.weight for layer in self.modules() if isinstance(layer, torch.nn.Embedding)}
        tables.add(self.model.get_output_embeddings().weight)
        matrices = {p: None for p in self.parameters() if p.ndim == 2 and p not in tables}
        muon = torch.optim.Muon(list(matrices), lr=5e-5, adjust_lr_fn="match_rms_adamw")
        adamw = torch.optim.AdamW([p for p in self.parameters() if p not in matrices], lr=5e-5)
        return lockstep.CombinedOptimizer([muon, adamw])

    def on_train_end(self):
        if self.export_to and self.trainer.is_global_zero:
            self.model.save_pretrained(self.export_to)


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
    module = FineTuner(folder, options.muon, options.export)
    trainer = L.Trainer(
        strategy=lockstep.FSDPStrategy(tensor_parallel_size=options.tensor_parallel_size),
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
    with torch.no_grad():
        logits = module.eval().model(held_out[:2].to(trainer.strategy.root_device)).logits[:, -1].cpu()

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
        if options.compare and options.export:
            command = [sys.executable, "-c", PLAIN_LOGITS, options.export, json.dumps(held_out[:2].tolist())]
            exported = torch.tensor(json.loads(subprocess.check_output(command).splitlines()[-1]))
            print(f"The export's logits differ by at most {(exported - logits).abs().max():.6f}")
            torch.testing.assert_close(exported, logits, atol=1e-3, rtol=0)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument(
        "--tensor-parallel-size", type=int, default=1, help="it must divide the key heads: SmolLM2 has 3"
    )
    parser.add_argument("--accelerator", default="cpu", help="any of Lightning's, such as cuda")
    parser.add_argument("--steps", type=int, default=10, help="at most one pass over the text")
    parser.add_argument("--save", metavar="FILE", help="write a checkpoint here")
    parser.add_argument("--muon", action="store_true", help="train the hidden matrices with Muon, not AdamW")
    parser.add_argument("--export", metavar="FOLDER", help="write the model here, for from_pretrained")
    parser.add_argument("--no-compare", dest="compare", action="store_false", help="for a model too large for one rank")
    return parser.parse_args()


if __name__ == "__main__":
    main()
