"""A strategy of your own. The same three methods can be overridden in every strategy, for Trainer and for Fabric."""

import argparse

import lightning as L
from gpt import Corpus, LanguageModel, read_text
from torch import nn
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep


class FineTuningStrategy(lockstep.DDPStrategy):
    """Leaves the embeddings alone, and says at the end what training has sent."""

    def _get_process_group_backend(self):
        # On GPUs, let the model's own collectives take CPU tensors too.
        return "cpu:gloo,cuda:nccl" if self.root_device.type == "cuda" else "gloo"

    def wrap_module(self, module):
        for layer in module.modules():
            if isinstance(layer, nn.Embedding):
                layer.requires_grad_(False)
        return super().wrap_module(module)

    def teardown(self):
        if self.is_global_zero:
            frozen = [name for name, weight in self.lightning_module.named_parameters() if not weight.requires_grad]
            print(f"Frozen: {', '.join(frozen)}")
            print(f"Rank 0 sent {self.comm_stats.bytes / 1e6:.1f} MB; the backend was {self.process_group_backend}.")
        super().teardown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--accelerator", default="cpu", help="any of Lightning's, such as cuda")
    parser.add_argument("--steps", type=int, default=50, help="at most one pass over the text")
    options = parser.parse_args()

    trainer = L.Trainer(
        strategy=FineTuningStrategy(),
        accelerator=options.accelerator,
        devices=options.devices,
        max_epochs=1,
        limit_train_batches=options.steps,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(), DataLoader(Corpus.from_text(read_text()).train, batch_size=8, shuffle=True))


if __name__ == "__main__":
    main()
