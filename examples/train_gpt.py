"""Train a small GPT on a text file, and let it write. About a minute on two CPU cores."""

import argparse
import math
import os
import sys

import lightning as L
from gpt import Corpus, LanguageModel, read_text
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep


def main():
    options, corpus = parse()
    lockstep.register()  # from here on, "ddp" and "fsdp" are ours

    L.seed_everything(0, verbose=False)
    model = LanguageModel()
    batch = options.batch // options.devices
    trainer = L.Trainer(
        strategy=options.strategy,
        accelerator=options.accelerator,
        devices=options.devices,
        max_steps=options.steps,
        max_epochs=math.ceil(options.steps / math.ceil(len(corpus.train) / options.batch)),
        gradient_clip_val=1.0,
        check_val_every_n_epoch=None,
        val_check_interval=min(options.steps, 200),
        logger=False,
        enable_checkpointing=False,
    )
    validation = DataLoader(corpus.validation, batch)
    trainer.fit(model, DataLoader(corpus.train, batch, shuffle=True), validation)
    [metrics] = trainer.validate(model, validation, verbose=False)

    # Every rank makes these calls, because each may hold only a part of the weights.
    sample = model.to(trainer.strategy.root_device).sample(options.prompt, options.sample)
    if options.save:
        trainer.save_checkpoint(options.save)
    if trainer.is_global_zero:
        sys.stdout.reconfigure(errors="replace")
        print(f"\nValidation loss: {metrics['val_loss']:.4f} nats a byte\n\n{sample}")


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="fsdp")
    parser.add_argument("--devices", type=int, default=2, metavar="N")
    parser.add_argument("--accelerator", default="cpu", help="any of Lightning's, such as cuda")
    parser.add_argument("--data", metavar="FILE", help="default: Python's language reference")
    parser.add_argument("--encoding", help="of the file, such as utf-16 or cp1252 (default: utf-8)")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=24, help="sequences a step, on all devices together")
    parser.add_argument("--prompt", default="The ", help="how the sample begins")
    parser.add_argument("--sample", type=int, default=300, metavar="BYTES", help="how long it is")
    parser.add_argument("--save", metavar="FILE", help="write a checkpoint here")
    options = parser.parse_args()
    if min(options.devices, options.steps, options.batch) < 1 or not options.prompt:
        parser.error("--devices, --steps and --batch must be 1 or more, and --prompt not empty")
    if options.batch % options.devices:
        parser.error(f"--batch {options.batch} cannot be split evenly: make it a multiple of {options.devices}")
    if options.data and os.path.exists(options.data) and not os.path.isfile(options.data):
        parser.error(f"{options.data} is no regular file. Every rank reads the text anew, so save it to one.")
    try:
        return options, Corpus.from_text(read_text(options.data, options.encoding))
    except (OSError, ValueError, LookupError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
