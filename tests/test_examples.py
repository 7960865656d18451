import functools
import math
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import StrategyRegistry

import lightning_lockstep as lockstep
from examples.gpt import GPT, Corpus, LanguageModel, read_text
from tests.support import platforms
from tests.support.libraries import hugging_face
from tests.support.platforms import on
from tests.support.ranks import device, launch

EXAMPLES = Path(__file__).parent.parent / "examples"
TEXT = "Crème brûlée costs 5 €.\n\nA naïve “quote”.\n"

needs_memory_cap = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory cap")


def run_example(script, *arguments, ranks=2, limit=90, dtype=torch.float32):
    """What rank 0 printed. The script runs as under torchrun, and must leave its working folder empty."""

    def main():
        torch.set_default_dtype(dtype)
        sys.path.insert(0, str(EXAMPLES))
        sys.argv = [script, "--devices", str(ranks), "--accelerator", device().type, *map(str, arguments)]
        lockstep.register()
        for name in ("ddp", "fsdp"):
            StrategyRegistry[name]["init_params"] = platforms.current().strategy_options()
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return os.listdir()

    outcomes = launch(ranks, main, init=False, limit=limit)
    failures = [outcome.output[-4000:] for outcome in outcomes if outcome.exit_code != 0]
    assert not failures, "\n".join(failures)
    assert [outcome.value for outcome in outcomes] == [[]] * ranks
    assert "will differ from one device's" not in outcomes[0].output and "DIFFERENT MODELS" not in outcomes[0].output
    assert not any("Validation loss" in outcome.output for outcome in outcomes[1:])
    return outcomes[0].output


def number_after(label, output):
    return float(re.search(rf"{label}:? ([\d.]+)", output)[1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding):
    for mark in ("", "\ufeff"):
        for line_end in ("\n", "\r\n", "\r"):
            (tmp_path / "text").write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
            assert read_text(tmp_path / "text", None if encoding == "utf-8" else encoding) == TEXT


def test_an_encoding_is_never_guessed(tmp_path):
    path = tmp_path / "text"
    for text, encoding in [(TEXT, "cp1252"), (TEXT, "utf-16"), ("plain", "utf-16-le")]:
        path.write_bytes(text.encode(encoding))
        with pytest.raises(ValueError, match="--encoding"):
            read_text(path)
    path.write_bytes("こんにちは、世界\n".encode("shift_jis"))
    assert read_text(path, "shift_jis") == "こんにちは、世界\n"
    with pytest.raises(ValueError, match=r"is not ascii text.*--encoding"):
        read_text(path, "ascii")


def test_the_corpus_pairs_each_byte_with_the_next_and_keeps_its_sets_apart():
    text = read_text()[:5000]
    corpus = Corpus.from_text(text, context=10)
    inputs, targets = (
        torch.cat(parts).flatten().tolist() for parts in zip(corpus.train[:], corpus.validation[:], strict=True)
    )
    assert len(corpus.validation) == len(inputs) // 10 // 20 > 0
    assert bytes(inputs) == text.encode()[: len(inputs)]
    assert bytes(targets) == text.encode()[1 : len(inputs) + 1]


def test_the_gpt_cannot_see_ahead():
    model, tokens = GPT(width=16), torch.arange(8)[None]
    changed = tokens.index_fill(1, torch.tensor(5), 200)
    with torch.no_grad():
        same = torch.isclose(model(tokens), model(changed)).all(-1)
    assert same.tolist() == [[True] * 5 + [False] * 3]


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "too few to train on"),
        (b"\x89PNG" + bytes(4000), [], "--encoding"),
        (b"words " * 400 + b"\0 ", [], "holds NUL"),
        (b"words " * 400, ["--encoding", "klingon"], "unknown encoding"),
        (b"words " * 400, ["--devices", "5"], "multiple of 5"),
    ],
    ids=["missing", "empty", "binary", "damaged", "encoding", "batch"],
)
def test_train_gpt_explains_bad_input(tmp_path, monkeypatch, capsys, content, arguments, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--data", str(tmp_path / "text"), *arguments])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(EXAMPLES / "train_gpt.py"))["parse"]()
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_train_gpt_on_a_users_file_gives_one_devices_loss_and_saves(tmp_path):
    (tmp_path / "text.txt").write_text(read_text()[:20_000], encoding="utf-16", newline="\r\n")
    arguments = ["--data", tmp_path / "text.txt", "--encoding", "utf-16", "--steps", 8, "--batch", 8, "--sample", 20]
    sharded = run_example("train_gpt.py", "--strategy", "fsdp", "--save", tmp_path / "gpt.ckpt", *arguments)
    loss = number_after("Validation loss", sharded)
    assert loss < math.log(256) - 1
    alone = run_example("train_gpt.py", "--strategy", "ddp", *arguments, ranks=1)
    assert loss == pytest.approx(number_after("Validation loss", alone), abs=2e-4)
    sample = LanguageModel.load_from_checkpoint(tmp_path / "gpt.ckpt").sample("The ", 20)
    assert sample.split() == sharded.partition("nats a byte")[2].split()


def loss_of_train_gpt(kind, steps, dtype, ranks):
    arguments = ["--strategy", kind, "--steps", steps, "--sample", 5]
    return number_after("Validation loss", run_example("train_gpt.py", *arguments, ranks=ranks, limit=900, dtype=dtype))


@functools.cache
def loss_of_one_cpu(steps, dtype):
    with platforms.using("cpu"):
        return loss_of_train_gpt("ddp", steps, dtype, ranks=1)


@on("native", "sim", "cuda")
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("steps", "dtype"),
    [pytest.param(10, torch.float32, id="10"), pytest.param(500, torch.float64, id="500", marks=pytest.mark.slow)],
)
def test_train_gpt_reaches_the_loss_of_one_cpu(kind, steps, dtype):
    """The whole run takes float64: over 500 steps, Adam magnifies float32's rounding to 0.02."""
    expected = loss_of_one_cpu(steps, dtype)
    assert loss_of_train_gpt(kind, steps, dtype, ranks=2) == pytest.approx(expected, abs=2e-4)
    assert expected < math.log(256) - 1


@platforms.everywhere
def test_train_fabric_learns():
    output = run_example("train_fabric.py", "--steps", 5)
    assert number_after("step 5: loss", output) < number_after("step 1: loss", output) - 1


def test_custom_strategy_has_its_methods_called():
    output = run_example("custom_strategy.py", "--steps", 2)
    assert "Frozen: gpt.tokens.weight, gpt.positions.weight\n" in output
    assert "the backend was gloo" in output
    trained = sum(weight.nbytes for name, weight in GPT().named_parameters() if name.startswith("blocks"))
    assert number_after("sent", output) > 2 * trained / 1e6


@pytest.mark.slow
def test_train_digits_learns_and_gives_one_devices_accuracy():
    """In fp32, rounding alone moves the accuracy after two epochs between 0.78 and 0.86. Guessing gives 0.1."""
    pytest.importorskip("sklearn.datasets")
    arguments = ["train_digits.py", "--epochs", 2, "--precision", "64-true"]
    alone, together = (number_after("Accuracy", run_example(*arguments, ranks=ranks)) for ranks in (1, 2))
    assert together == alone > 0.5


def check_fine_tuning(model, *arguments, **options):
    output = run_example("finetune_hf.py", "--model", model, "--steps", 3, *arguments, **options)
    first = number_after("First loss", output)
    assert first == pytest.approx(number_after("The plain model's first loss", output), abs=1e-4)
    assert number_after("After 3 steps", output) < first
    return output


def save_tiny_llama(folder):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    words = ["?", *sorted(set(read_text()[:2000].split()) - {"?"})]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    # Large weights, so that a wrong one, or a wrong rotary table, shows in the loss.
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.5,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@pytest.mark.slow
def test_finetune_hf_starts_from_the_plain_models_loss(tmp_path):
    save_tiny_llama(tmp_path)
    check_fine_tuning(tmp_path, "--muon", limit=90)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_finetune_hf_on_published_models(model, tmp_path):
    output = check_fine_tuning(model, "--muon", "--export", tmp_path, limit=1800)
    assert number_after("differ by at most", output) < 1e-3


@pytest.mark.slow
def test_finetune_hf_with_split_layers_on_a_published_model(tmp_path):
    common = ["finetune_hf.py", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--steps", 3]
    alone = run_example(*common, ranks=1, limit=1800)
    split = run_example(*common, "--tensor-parallel-size", 3, "--export", tmp_path, ranks=3, limit=1800)
    first, last = (number_after(text, alone) for text in ("First loss", "After 3 steps"))
    assert number_after("First loss", split) == pytest.approx(first, abs=1e-4)
    assert number_after("After 3 steps", split) - first == pytest.approx(last - first, rel=1e-2)
    assert number_after("differ by at most", split) < 1e-3


def losses_of_finetune_long(*arguments, **options):
    output = run_example("finetune_long.py", *arguments, **options)
    return [float(loss) for loss in re.findall(r"step \d+: loss ([\d.]+)", output)]


@hugging_face
def test_finetune_long_gives_one_devices_losses(tmp_path):
    save_tiny_llama(tmp_path)
    arguments = ["--model", tmp_path, "--length", 37, "--gigabytes", 0]
    expected = losses_of_finetune_long(*arguments, "--strategy", "one-device", ranks=1)
    assert len(expected) == 3
    assert losses_of_finetune_long(*arguments) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@needs_memory_cap
@hugging_face
@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [([], 3), (["--model", "EleutherAI/pythia-70m", "--gigabytes", 2.2], 2)],
    ids=["SmolLM2", "pythia"],
)
def test_finetune_long_gives_one_devices_losses_under_a_cap_that_kills_fsdp2(arguments, ranks):
    with pytest.raises(AssertionError, match="can't allocate memory"):
        losses_of_finetune_long(*arguments, "--strategy", "fsdp2", ranks=ranks, limit=900)
    expected = losses_of_finetune_long(*arguments, "--strategy", "one-device", "--gigabytes", 0, ranks=1, limit=900)
    assert len(expected) == 3
    assert losses_of_finetune_long(*arguments, ranks=ranks, limit=900) == pytest.approx(expected, abs=5e-4)


@pytest.mark.slow
@needs_memory_cap
def test_auto_trains_under_a_cap_that_kills_ddp():
    def run(strategy):
        def main():
            sys.path.insert(0, str(EXAMPLES))
            sys.argv = ["fit_in_memory.py", "--strategy", strategy]
            runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")

        return launch(2, main, init=False, limit=240)

    assert any('FSDPStrategy(sharding_strategy="auto") chooses one' in outcome.error for outcome in run("ddp"))
    first, second = run("auto")
    assert (first.error, second.error) == (None, None)
    assert number_after("Training loss", first.output) < math.log(256)
