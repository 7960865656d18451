"""Fine-tune a Hugging Face language model on sequences that are too long for sharding alone.

    python examples/finetune_long.py --strategy fsdp2                     # runs out of memory
    python examples/finetune_long.py                                      # trains under the same cap
    python examples/finetune_long.py --strategy one-device --gigabytes 0  # prints the same losses, with no cap

Sharding divides the weights, but long sequences fill the memory with activations and logits.
`context_parallel_size` divides one sequence's activations among the ranks.
`defer_logits` computes the logits a few rows at a time.
Neither the model nor its loss is edited.

The number of ranks must divide the model's attention heads. The default model has 9, so it runs on three ranks.
On two, add `--model EleutherAI/pythia-70m --devices 2 --gigabytes 2.2`.

It needs transformers. On CPU, the cap needs Linux.
"""

import argparse

import lightning as L
import psutil
import torch
from gpt import read_text
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_lockstep as lockstep


class FineTuner(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        self.print(f"step {self.global_step + 1}: loss {loss.item():.5f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


class FineTunerOnFSDP2(FineTuner):
    """Lightning's own strategy leaves the sharding to the module. Each rank takes a sequence of its own."""

    def configure_model(self):
        mesh = self.device_mesh["data_parallel"]
        for module in list(self.model.modules()):
            if type(module).__name__ in self.model._no_split_modules:  # Transformers' list of its blocks
                fully_shard(module, mesh=mesh)
        fully_shard(self.model, mesh=mesh)


class Cap(L.Callback):
    """Each rank may use only so many bytes, its weights included."""

    def __init__(self, nbytes):
        self.nbytes = nbytes

    def setup(self, trainer, module, stage):
        device = trainer.strategy.root_device
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, self.nbytes / total), device)
        else:
            process = psutil.Process()
            weights = sum(parameter.nbytes for parameter in module.parameters())
            limit = process.memory_info().data - weights + self.nbytes
            process.rlimit(psutil.RLIMIT_DATA, (limit, limit))


def main():
    options = parse()
    tokens = AutoTokenizer.from_pretrained(options.model)(read_text(), verbose=False).input_ids
    sequences = torch.tensor(tokens).unfold(0, options.length, options.length)

    if options.strategy == "lockstep":
        module = FineTuner(options.model)
        strategy = lockstep.FSDPStrategy(defer_logits=True, context_parallel_size=options.devices)
    elif options.strategy == "fsdp2":
        module = FineTunerOnFSDP2(options.model)
        strategy = ModelParallelStrategy(data_parallel_size=options.devices, tensor_parallel_size=1)
    else:
        module = FineTuner(options.model)
        strategy = "auto"

    trainer = L.Trainer(
        strategy=strategy,
        accelerator=options.accelerator,
        devices=1 if options.strategy == "one-device" else options.devices,
        callbacks=[Cap(round(options.gigabytes * 1e9))] if options.gigabytes else [],
        max_steps=options.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(sequences, batch_size=1))


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", choices=["lockstep", "fsdp2", "one-device"], default="lockstep")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--devices", type=int, default=3, help="the ranks that share each sequence")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=4.0, help="the cap for each rank; 0 for none")
    return parser.parse_args()


if __name__ == "__main__":
    main()
