"""Tiny language models and their batches, trained by one program on one process and on N ranks."""

import contextlib
import warnings

import lightning as L
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_lockstep as lockstep
from examples.gpt import GPT
from tests.support.libraries import imports
from tests.support.oracles import oracle
from tests.support.ranks import run_ranks, world_size
from tests.support.training import is_reference, make_fabric, make_trainer, weights

WORDS = 96
LENGTH = 37  # no number of ranks divides it
GLOBAL_BATCH = 4
_SIZES = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 64, "pad_token_id": 0, "initializer_range": 0.2}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "mistral": _GROUPED | {"sliding_window": 8},
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": _GROUPED,
    "granite": _GROUPED | {"logits_scaling": 2.0},
    "gemma3_text": _GROUPED
    | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    | {"final_logit_softcapping": 2.0},
    "phi": {},
    "cohere": _GROUPED,
    "olmo2": {"num_key_value_heads": 2},
    "mixtral": _GROUPED | _EXPERTS | {"num_local_experts": 4, "experts_implementation": "eager"},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
}
_HOMES = [name.removesuffix("_text") for name in FAMILIES]
families = imports("peft", *(f"transformers.models.{name}.modeling_{name}" for name in _HOMES))


def language_model(family, **changes):
    """One of Transformers' families, or "gpt" for the example's model."""
    torch.manual_seed(0)
    if family == "gpt":
        return GPT(blocks=2, width=32, heads=4)
    import transformers

    settings = _SIZES | FAMILIES.get(family, {}) | changes
    how = {name: settings.pop(name) for name in list(settings) if name.endswith("_implementation")}
    config = transformers.AutoConfig.for_model(family, **settings)
    auto = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    return auto.from_config(config, **how).train()


def with_lora(model, targets=("q_proj", "v_proj", "down_proj"), **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options))


def samples(layout="padded", count=3 * GLOBAL_BATCH, length=LENGTH):
    """They have unequal numbers of targets. "packed" ones hold three documents each."""
    generator = torch.Generator().manual_seed(1)
    rows = []
    for index in range(count):
        tokens = torch.randint(1, WORDS, (length,), generator=generator)
        unused = torch.arange(length) <= index * 5 % (length - 2)
        row = {"input_ids": tokens, "labels": tokens.masked_fill(unused, -100)}
        if layout == "padded":
            row["attention_mask"] = (~unused.roll(-1) | (torch.arange(length) == length - 1)).long()
        if layout == "packed":
            row["position_ids"] = torch.cat([torch.arange(n) for n in (3 + index, 11, length - 14 - index)])
        rows.append(row)
    return rows


def loader(rows, options):
    ranks_a_batch = options.get("context_parallel_size", 1) * options.get("tensor_parallel_size", 1)
    batches = 1 if is_reference() else world_size() // ranks_a_batch
    return DataLoader(rows, GLOBAL_BATCH // batches, shuffle=True, generator=torch.Generator().manual_seed(2))


def logits_of(model, batch):
    if isinstance(getattr(model, "module", model), GPT):
        return model(batch["input_ids"])
    return model(**{name: value for name, value in batch.items() if name != "labels"}).logits


def usual_loss(model, batch):
    if isinstance(getattr(model, "module", model), GPT):
        return F.cross_entropy(logits_of(model, batch)[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
    return model(**batch).loss


class Tuner(L.LightningModule):
    def __init__(self, model, loss_of=usual_loss):
        super().__init__()
        self.model = model
        self.loss_of = loss_of

    def training_step(self, batch):
        return self.loss_of(self.model, batch)

    def validation_step(self, batch):
        self.log("loss", self.loss_of(self.model, batch), sync_dist=True, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.1, momentum=0.5)


@contextlib.contextmanager
def without_notices():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(whole logits|numbers will differ)")
        yield


class SavingAtBatch(L.Callback):
    """Saves after the batch of this index in the first epoch."""

    def __init__(self, path, index):
        self.path = path
        self.index = index

    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        if (trainer.current_epoch, index) == (0, self.index):
            trainer.save_checkpoint(self.path)


def initial(model):
    return {name: each.clone() for name, each in model.state_dict().items()}


def updates(model, before):
    return {name: value - before[name] for name, value in weights(model).items() if value.is_floating_point()}


def by_trainer(kind, options, model, rows, loss_of=usual_loss, **arguments):
    """The change of each weight in one epoch."""
    before = weights(model) if is_reference() else initial(model)
    make_trainer(kind, options, **arguments).fit(Tuner(model, loss_of), loader(rows, options))
    return updates(model, before)


def by_fabric(kind, options, model, rows, loss_of=usual_loss, **arguments):
    before = initial(model)
    fabric = make_fabric(kind, options, **arguments)
    wrapped, optimizer = fabric.setup(model, Tuner(model).configure_optimizers())
    for batch in fabric.setup_dataloaders(loader(rows, options)):
        fabric.backward(loss_of(wrapped, batch))
        optimizer.step()
        optimizer.zero_grad()
    found = updates(model, before)
    fabric.strategy.teardown()
    lockstep.unshard(model)
    return found


def assert_same_updates(found, expected, tolerance=2e-4, case=""):
    """Each weight's error is measured against its own update, so that a small layer's fault shows too."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * max(update.norm() for update in expected.values())
    assert floor > 1e-5
    errors = {
        name: float((found[name] - update).norm() / max(update.norm(), floor)) for name, update in expected.items()
    }
    worst = max(errors, key=errors.get)
    assert all(error < tolerance for error in errors.values()), f"{case}: {worst} is off by {errors[worst]:.1e}"


def assert_trains_like_one_process(size, work, tolerance=2e-4, **launch):
    """`work` returns updates, by the names of its cases."""
    expected = oracle(work)
    for found in run_ranks(size, work, init=False, **launch):
        for case in expected:
            assert_same_updates(found[case], expected[case], tolerance, case)
