"""What a run with split layers costs, and what works in it beside training."""

import pytest
import torch
from torch.nn import functional as F

import lightning_lockstep as lockstep
from lightning_lockstep.context import ParallelContext
from tests.layers.models import (
    SavingAtBatch,
    Tuner,
    assert_same_updates,
    assert_trains_like_one_process,
    by_fabric,
    by_trainer,
    families,
    initial,
    language_model,
    loader,
    samples,
    updates,
    usual_loss,
    with_lora,
    without_notices,
)
from tests.layers.test_runs import LOSSES, ByHand
from tests.support import simulator
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, launch, rank, run_ranks
from tests.support.training import assert_like_one_process, is_reference, make_fabric, make_trainer, weights

pytestmark = families
SPLIT = {"tensor_parallel_size": 2}
DEFERRED = SPLIT | {"defer_logits": True}


def llama(**changes):
    return language_model("llama", **{"vocab_size": 97, "use_cache": False} | changes)


def steady_costs(options, model, train=by_trainer):
    """What the last whole step has added to each counter."""
    readings = []

    def reading(model, batch):
        stats = ParallelContext.current().world.stats
        readings.append(
            {
                "all-reduces": stats.all_reduce.calls,
                "gathered bytes": stats.all_gather.bytes,
                "rounds": ParallelContext.current().world.health.rounds,
                "host waits": len(simulator.take_host_waits()) if device().type == "sim" else 0,
            }
        )
        return usual_loss(model, batch)

    train("fsdp", options, model, samples("plain", count=32), reading)
    before, after = readings[-2:]
    return {name: after[name] - before[name] * (name != "host waits") for name in after}


@on("native", "sim", "cuda")
@pytest.mark.parametrize("train", [by_trainer, by_fabric])
def test_a_steady_step_has_four_all_reduces_a_block_and_no_more_waits(train, platform):
    def work():
        cases = [({}, 2), (SPLIT, 2), (SPLIT, 3), (DEFERRED, 3)]
        return [steady_costs(options, llama(num_hidden_layers=blocks), train) for options, blocks in cases]

    for plain, two, three, deferred in run_ranks(2, work, init=False):
        # The embedding's, the head's, and on a device one for the norms' gradients.
        others = 2 if platform.device_type == "cpu" else 3
        assert (two["all-reduces"], three["all-reduces"]) == (4 * 2 + others, 4 * 3 + others)
        for split in (three, deferred):
            assert split["rounds"] <= plain["rounds"] and split["host waits"] <= plain["host waits"]
        tokens = 4 * 37
        assert three["gathered bytes"] == tokens * 49 * 4
        assert deferred["gathered bytes"] == tokens * 2 * 4


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("options", [SPLIT, DEFERRED], ids=["whole", "deferred"])
def test_losses_by_hand_are_weighed_by_their_counts(options):
    def work():
        with without_notices():
            return {
                name: by_trainer("fsdp", options, llama(vocab_size=256), samples(count=8), loss)
                for name, loss in LOSSES.items()
            }

    assert_trains_like_one_process(4, work, limit=200)


@pytest.mark.sample(2)
@on("cpu", "sim", "cuda")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_and_loss_scaling_stay_near_float32(precision):
    def work():
        arguments = {"gradient_clip_val": 1.0} | ({} if is_reference() else {"precision": precision})
        models = {
            "all": language_model("qwen3", initializer_range=0.05),
            "lora": with_lora(llama(initializer_range=0.05)),
        }
        return {name: by_trainer("fsdp", DEFERRED, model, samples(), **arguments) for name, model in models.items()}

    assert_trains_like_one_process(2, work, tolerance={"bf16-mixed": 4e-2, "16-mixed": 5e-3}[precision])


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"compression": "int8"}, 5e-2),
        ({"compression": "bf16", "sharding_strategy": "NO_SHARD"}, 2e-2),
        ({"weight_compression": "int8"}, 2e-1),
    ],
    ids=str,
)
def test_compression_serves_the_slices(options, tolerance):
    def work():
        return {"": by_trainer("fsdp", SPLIT | options, llama(hidden_size=128, initializer_range=0.05), samples())}

    assert_trains_like_one_process(4, work, tolerance=tolerance)


@on("sim", "cuda")
def test_kernels_that_add_in_any_order_do_not_make_the_ranks_drift():
    def work():
        model = language_model("olmo2")
        if not is_reference():
            model.model.norm.weight.register_hook(lambda gradient: gradient * (1 + 1e-6 * rank()))
        return {"": by_trainer("fsdp", SPLIT, model, samples())}

    assert_trains_like_one_process(2, work)


@pytest.mark.sample(1)
@everywhere
def test_layers_and_experts_are_split_together():
    def work():
        with without_notices():
            return {"": by_trainer("fsdp", DEFERRED | {"expert_parallel": True}, language_model("mixtral"), samples())}

    assert_trains_like_one_process(4, work)


def test_experts_are_refused_where_all_ranks_split_layers():
    def work():
        with pytest.raises(ValueError, match=r"each of the 2 ranks would hold all experts.*tensor_parallel_size"):
            by_trainer("fsdp", SPLIT | {"expert_parallel": True}, language_model("mixtral"), samples())

    run_ranks(2, work, init=False)


class Meddling(Tuner):
    """It reads, edits and hooks split weights inside its step, as if they were whole."""

    def on_train_start(self):
        attention = self.model.model.layers[0].self_attn
        mask = (torch.arange(32) % 3 > 0).to(self.device)
        attention.q_proj.weight.register_hook(lambda gradient: gradient * mask[:, None])
        attention.q_norm.weight.register_hook(lambda gradient: gradient * 2)

    def training_step(self, batch):
        first, second = self.model.model.layers
        with torch.no_grad():
            self.model.lm_head.weight.mul_(0.99)
        hidden = self.model.model(batch["input_ids"]).last_hidden_state
        logits = F.linear(hidden, self.model.lm_head.weight) + self.model.lm_head(second.mlp(hidden))
        penalty = first.self_attn.o_proj.weight.norm() + first.self_attn.k_norm.weight.square().sum()
        return F.cross_entropy(logits.flatten(0, 1), batch["input_ids"].flatten()) + penalty / 10


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("size", [2, 4])
def test_other_code_meets_whole_weights(size):
    def with_attention_weights(model, batch):
        output = model(**batch, output_attentions=True)
        return output.loss + output.attentions[0][:, -1].square().mean()

    def by_configuration(model, batch):
        model.config.output_attentions = True
        return model(**batch).attentions[0][:, -1].square().mean()

    def work():
        found = {}
        for kind in (Meddling, lambda model: ByHand(model, usual_loss)):
            before = initial(model := language_model("qwen3", vocab_size=97, use_cache=False))
            make_trainer("fsdp", SPLIT).fit(kind(model), loader(samples(), SPLIT))
            found[kind.__name__] = updates(model, before)
        for loss in (with_attention_weights, by_configuration):
            found[loss.__name__] = by_trainer("fsdp", SPLIT, llama(attn_implementation="eager"), samples("plain"), loss)
        return found

    assert_trains_like_one_process(size, work)


@on("cpu", "sim", "cuda")
def test_gradients_and_their_norms_are_whole():
    def work():
        fabric = make_fabric("fsdp", SPLIT)
        model = fabric.setup(with_lora(language_model("qwen3", attn_implementation="eager", use_cache=False)))
        parameters = [each for each in model.parameters() if each.requires_grad]
        batch = fabric.to_device(next(iter(loader(samples(), SPLIT))))
        asked = torch.autograd.grad(model(**batch).loss, parameters)
        fabric.backward(model(**batch).loss)
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        sizes = [(each.grad.mean(), each.grad.abs().max(), each.grad.sum(0)[0]) for each in parameters]
        return [each.cpu() for each in asked], norm.cpu(), torch.tensor(sizes)

    assert_like_one_process(2, work)


class Sampling(Tuner):
    def __init__(self, model):
        super().__init__(model)
        self.texts = []

    def sample(self, first_word):
        prompt = torch.tensor([[first_word, 5, 7]], device=self.device)
        return self.model.generate(prompt, max_new_tokens=3, do_sample=False, use_cache=True).tolist()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if rank() == 0 and batch_idx == 6:
            self.texts.append(self.sample(1))

    def on_validation_epoch_end(self):
        own = self.sample(1 + rank() % 2)
        self.texts.append(own if rank() % 2 == 0 else None)


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize("size", [2, 4])
def test_evaluation_and_generation_on_one_rank_or_with_prompts_of_its_own(size):
    def work():
        before = initial(model := llama())
        task = Sampling(model)
        trainer = make_trainer("fsdp", DEFERRED, num_sanity_val_steps=0)
        trainer.fit(task, loader(samples(count=36), SPLIT), loader(samples("plain", count=5), SPLIT))
        scores = make_trainer("fsdp", SPLIT).validate(task, loader(samples(count=1), SPLIT), verbose=False)
        return updates(model, before), task.texts, scores[0]["loss"]

    expected, texts, loss = oracle(work)
    found, found_texts, found_loss = run_ranks(size, work, init=False)[0]
    assert_same_updates(found, expected, 1e-3)
    assert found_texts == texts and found_loss == pytest.approx(loss, rel=1e-4)


@on("native", "sim", "cuda")
def test_one_rank_generates_between_the_steady_steps_of_a_fabric_loop_if_the_others_wait():
    def work(waits=True):
        fabric = make_fabric("fsdp", SPLIT | {"timeout": 20})
        task = Sampling(llama())
        model, optimizer = fabric.setup(task.model, task.configure_optimizers())
        for index, batch in enumerate(fabric.setup_dataloaders(loader(samples(count=40), SPLIT))):
            fabric.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            if rank() == 0 and index == 7:
                prompt = torch.tensor([[1, 5, 7]], device=fabric.device)
                task.texts.append(task.model.generate(prompt, max_new_tokens=3, do_sample=False).tolist())
            if waits and index == 7:
                fabric.barrier()
        return task.texts

    assert run_ranks(2, work, init=False)[0] == oracle(work)
    for outcome in launch(2, work, False, init=False):
        assert "have the others wait in the strategy's barrier()" in f"{outcome.error}{outcome.output}"


@everywhere
def test_ranks_with_another_batch_may_skip_a_block():
    class Skipping(Tuner):
        def training_step(self, batch, batch_idx):
            self.model.config.num_hidden_layers = 1 if batch_idx == 6 and self.skips() else 2
            return super().training_step(batch)

    def fit(skips):
        Skipping.skips = staticmethod(skips)
        task = Skipping(llama())
        make_trainer("fsdp", SPLIT | {"timeout": 20}).fit(task, loader(samples(count=36), SPLIT))
        return weights(task.model)["model.norm.weight"]

    first, *others = run_ranks(4, fit, lambda: rank() > 1, init=False)
    assert all(torch.equal(first, other) for other in others)


def test_a_rank_that_trains_without_its_partner_is_named():
    def alone(model, batch):
        return usual_loss(model, batch) + (usual_loss(model, batch) if rank() == 1 else 0)

    def reading_logits(model, batch):
        output = model(**batch)
        return output.loss + (output.logits.argmax(-1).sum() * 0 if rank() == 0 else 0)

    def work(loss, message):
        with pytest.raises(lockstep.LockstepError, match=message):
            by_trainer("fsdp", DEFERRED, llama(), samples(), loss)

    run_ranks(2, work, alone, "rank 1 came to the split layers of model.model.embed_tokens", init=False)
    run_ranks(2, work, reading_logits, "rank 0 came to computing deferred logits, and rank 1 did not", init=False)


@on("cpu", "sim", "cuda")
def test_other_batches_in_one_group_are_refused():
    def work():
        fabric = make_fabric("fsdp", SPLIT)
        task = Tuner(llama())
        model, optimizer = fabric.setup(task.model, task.configure_optimizers())
        ids = torch.full((1, 8), 3 + rank(), device=fabric.device)
        with pytest.raises(lockstep.LockstepError, match=r"tensor_parallel_size=2, ranks 0.*1 share the work on one"):
            fabric.backward(model(ids, labels=ids).loss)
            optimizer.step()

    run_ranks(2, work, init=False)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("form", ["full", "sharded"])
def test_a_checkpoint_resumes_at_any_other_size_and_under_ddp(form, tmp_path):
    """It is saved in the middle of an accumulation, with gradients that no rank has reduced."""

    def train(kind="fsdp", size=2, path=None, **arguments):
        options = {"state_dict_type": form}
        if kind == "fsdp":
            options |= {"tensor_parallel_size": size, "keep_gradients_sharded": False}
        before = initial(model := language_model("qwen3", vocab_size=97, num_key_value_heads=4))
        trainer = make_trainer(kind, options, max_epochs=2, accumulate_grad_batches=2, **arguments)
        trainer.fit(Tuner(model), loader(samples(count=16), options), ckpt_path=path)
        return updates(model, before)

    saver = SavingAtBatch(tmp_path / "middle.ckpt", 2)
    expected = oracle(train)
    assert_same_updates(run_ranks(4, lambda: train(callbacks=saver), init=False)[0], expected)
    for ranks, kind, size in [(4, "fsdp", 2), (2, "fsdp", 1), (2, "ddp", 1), (4, "fsdp", 4)]:
        [found, *_] = run_ranks(ranks, train, kind, size, tmp_path / "middle.ckpt", init=False)
        assert_same_updates(found, expected, case=f"{kind} on {ranks} ranks, {size} a layer")


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("size", [2, 4])
def test_a_seed_gives_slices_on_the_meta_device_the_values_of_one_device(size):
    def work(options):
        fabric = make_fabric("fsdp", options)
        with fabric.init_module(empty_init=True):
            model = llama()
        fabric.setup(model)
        return weights(model)

    [expected] = run_ranks(1, work, {}, init=False)  # on the same kind of device, whose generator draws them
    for found in run_ranks(size, work, SPLIT, init=False):
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("size", [2, 4])
def test_from_the_meta_device_and_files_to_an_export_and_a_plain_model(size, tmp_path):
    import transformers

    llama().save_pretrained(tmp_path / "start")
    ids = torch.tensor([[1, 5, 96, 50]])

    def work():
        fabric = make_fabric("fsdp", SPLIT)
        with fabric.init_module(empty_init=not is_reference()):
            loaded = llama(initializer_range=1.0)
        lockstep.load_pretrained(loaded, tmp_path / "start")
        model = fabric.setup(loaded)
        optimizer = fabric.setup_optimizers(Tuner(loaded).configure_optimizers())
        with lockstep.summon_full_params(loaded), torch.no_grad():
            loaded.model.layers[1].mlp.down_proj.weight[:, 30:] = 0.1
            summoned = loaded(ids.to(device())).logits.cpu()
        for batch in fabric.setup_dataloaders(loader(samples(count=4), SPLIT)):
            fabric.backward(model(**batch).loss)
            optimizer.step()
        if rank() == 0:
            loaded.save_pretrained(tmp_path / str(is_reference()))
        fabric.barrier()
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / str(is_reference()))
        lockstep.unshard(loaded)
        plain = loaded(ids.to(device())).logits.detach().cpu()
        return summoned, exported(ids).logits.detach(), plain

    assert_like_one_process(size, work, atol=1e-4)


@everywhere
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Muon", SPLIT),
        pytest.param("Muon", SPLIT | {"sharding_strategy": "NO_SHARD"}, marks=pytest.mark.slow),
        pytest.param("Adafactor", SPLIT, marks=pytest.mark.slow),
        pytest.param("AdamW", SPLIT, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_optimizers_that_need_whole_matrices(name, options):
    class Matrices(Tuner):
        def configure_optimizers(self):
            matrices = [each for each in self.parameters() if each.ndim == 2 or name == "AdamW"]
            settings = {"AdamW": {"eps": 1e-3, "foreach": True}}.get(name, {})
            return getattr(torch.optim, name)(matrices, lr=0.02, **settings)

    def work():
        before = initial(model := llama(intermediate_size=47))
        make_trainer("fsdp", options).fit(Matrices(model), loader(samples(count=8), SPLIT))
        return {"": updates(model, before)}

    # Muon rounds to bf16, and its iteration magnifies what that changes.
    assert_trains_like_one_process(4, work, tolerance=5e-2 if name == "Muon" else 1e-3)
