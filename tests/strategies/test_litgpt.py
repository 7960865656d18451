"""litgpt's own pretraining and LoRA fine-tuning, unedited. They need `pip install -e ".[litgpt]"`."""

import csv
import importlib.util
import json
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from tests.support.libraries import imports
from tests.support.ranks import in_process, run_ranks, world_size

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("litgpt") is None, reason="litgpt is not installed"),
    imports("litgpt.pretrain", "litgpt.finetune.lora"),
]

WORDS = [f"w{number}" for number in range(30)]
GLOBAL_BATCH = 4
STEPS = 6


def config():
    from litgpt import Config

    sizes = {"block_size": 96, "n_layer": 2, "n_embd": 16, "n_head": 2, "intermediate_size": 24}
    llama = {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP", "bias": False, "parallel_residual": False}
    return Config(name="tiny", vocab_size=32, padding_multiple=8, rotary_percentage=1.0, **sizes, **llama)


def begin(*arguments):
    """The documented line. litgpt reads the command line again, to save it beside each checkpoint."""
    if world_size() > 1:
        lockstep.register(replace_classes=True)
    sys.argv = ["litgpt", *map(str, arguments)]


def logged(out_dir, column):
    """Only rank 0 writes a log."""
    [path] = out_dir.rglob("metrics.csv")
    with path.open() as file:
        return torch.tensor([float(row[column]) for row in csv.DictReader(file) if row[column]])


def assert_same_update(found, expected, start):
    assert found.keys() == expected.keys()
    for name in expected:
        assert (found[name] - expected[name]).norm() < 1e-3 * (expected[name] - start[name]).norm(), name


def pretrain(out_dir, max_seq_length, tie_embeddings):
    from litgpt.args import EvalArgs, TrainArgs
    from litgpt.data import DataModule
    from litgpt.pretrain import setup

    class Counting(DataModule):
        """All validation rows are the same, because litgpt logs rank 0's own losses."""

        def connect(self, tokenizer=None, batch_size=1, max_seq_length=None):
            starts = torch.randint(32, (GLOBAL_BATCH * STEPS, 1), generator=torch.Generator().manual_seed(0))
            self.rows, self.batch_size = (starts + torch.arange(max_seq_length + 1)) % 32, batch_size

        def train_dataloader(self):
            return DataLoader(list(self.rows), self.batch_size)

        def val_dataloader(self):
            return DataLoader([self.rows[0]] * 4, self.batch_size)

    begin("pretrain", "tiny")
    torch.compiler.set_stance(force_backend="aot_eager")  # Inductor would take minutes
    train = TrainArgs(
        save_interval=1,
        log_interval=1,
        global_batch_size=GLOBAL_BATCH,
        micro_batch_size=1,
        max_tokens=STEPS * GLOBAL_BATCH * (max_seq_length or config().block_size),
        max_seq_length=max_seq_length,
        tie_embeddings=tie_embeddings,
        max_norm=1.0,
        min_lr=0.01,
        lr_warmup_steps=0,
    )
    setup(
        "tiny",
        config(),
        out_dir,
        precision="32-true",
        data=Counting(),
        train=train,
        eval=EvalArgs(interval=1, max_iters=2),
        optimizer={"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.01}},
        devices=world_size(),
        logger_name="csv",
    )


@pytest.mark.parametrize(("max_seq_length", "tie_embeddings"), [(None, False), (12, True)])
def test_pretraining(tmp_path, max_seq_length, tie_embeddings):
    one, two = tmp_path / "one", tmp_path / "two"
    in_process(pretrain, one, max_seq_length, tie_embeddings)
    run_ranks(2, pretrain, two, max_seq_length, tie_embeddings, init=False, limit=300)

    expected = logged(one, "val_loss")
    assert len(expected) >= STEPS and expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(logged(two, "val_loss"), expected, atol=1e-4, rtol=0)
    files = (two / "final", one / "final", one / "step-00000001")
    assert_same_update(*(torch.load(file / "lit_model.pth", weights_only=False)["model"] for file in files))


def write_checkpoint(folder):
    from litgpt import GPT
    from litgpt.utils import save_config
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir()
    torch.manual_seed(0)
    torch.save(GPT(config()).state_dict(), folder / "lit_model.pth")
    save_config(config(), folder)
    vocabulary = {word: number for number, word in enumerate(["<unk>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "tokenizer_class": "Words"}))
    # litgpt weighs each micro-batch alike, so the rows are of one length.
    rows = [{"instruction": WORDS[start], "output": " ".join(WORDS[start : start + 6])} for start in range(24)]
    (folder / "data").mkdir()
    (folder / "data" / "train.json").write_text(json.dumps(rows))
    (folder / "data" / "val.json").write_text(json.dumps(rows[:1] * 4))


def fine_tune(checkpoint, out_dir):
    from litgpt.args import EvalArgs, TrainArgs
    from litgpt.data import JSON
    from litgpt.finetune.lora import setup

    begin("finetune_lora", checkpoint, "--lora_r=2", "--lora_mlp=true")
    train = TrainArgs(
        save_interval=1, log_interval=1, global_batch_size=GLOBAL_BATCH, micro_batch_size=1, lr_warmup_steps=1, epochs=1
    )
    setup(
        checkpoint,
        out_dir,
        precision="32-true",
        devices=world_size(),
        lora_r=2,
        lora_dropout=0.0,
        lora_mlp=True,
        data=JSON(checkpoint / "data", num_workers=0),
        train=train,
        eval=EvalArgs(interval=1, max_new_tokens=2, max_iters=2),
        optimizer={"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.03}},
    )


def test_lora_fine_tuning(tmp_path):
    checkpoint, one, two = tmp_path / "tiny", tmp_path / "one", tmp_path / "two"
    in_process(write_checkpoint, checkpoint)
    in_process(fine_tune, checkpoint, one)
    run_ranks(2, fine_tune, checkpoint, two, init=False, limit=300)

    expected = logged(one, "val_loss")
    assert len(expected) >= STEPS and expected[-1] < expected[0] - 0.05
    torch.testing.assert_close(logged(two, "val_loss"), expected, atol=1e-4, rtol=0)
    files = (two / "final", one / "final", one / "step-000001")
    assert_same_update(*(torch.load(file / "lit_model.pth.lora")["model"] for file in files))
