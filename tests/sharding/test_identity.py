"""To other code, a sharded model is the model that it was."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import lightning_lockstep as lockstep
from lightning_lockstep.torch_compat import local_tensor
from tests.support.libraries import hugging_face, imports
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import device, in_process, launch, rank
from tests.support.training import (
    Block,
    Net,
    Task,
    assert_like_one_process,
    batches,
    fit,
    is_reference,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    sgd,
    shard,
    weights,
)


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))


class Language(Task):
    def loss(self, batch):
        tokens = (batch[0].abs() * 10).long().clamp(max=49)
        return self.net(input_ids=tokens, labels=tokens).loss


def steps(net, optimizer, data):
    for inputs, targets, _ in data:
        optimizer.zero_grad()
        (net(inputs) - targets).square().mean().backward()
        optimizer.step()


@everywhere
def test_classes_are_what_they_were(monkeypatch):
    monkeypatch.setattr("lightning_lockstep.sharding.setup.policies._LARGE_LAYER", 1)

    def work():
        net = shard(seeded(lambda: nn.Sequential(nn.Linear(4, 8), Block(), Block(), nn.Linear(8, 2))))
        assert is_reference() or len(lockstep.sharded_modules(net)) == 5
        assert [type(layer).__name__ for layer in net] == ["Linear", "Block", "Block", "Linear"]
        assert sum(type(layer) is nn.Linear for layer in net.modules()) == 6
        net.apply(lambda layer: layer.up.bias.data.fill_(2) if type(layer) is Block else None)
        steps(net, sgd(net.parameters()), batches())
        return weights(net)

    assert_like_one_process(2, work, init=True)


@pytest.mark.sample(1)
@everywhere
@pytest.mark.parametrize("options", [{}, {"activation_checkpointing_policy": {Block}, "cpu_offload": True}])
def test_an_unsharded_model_is_ordinary_and_trains_on(options):
    def work():
        net = seeded(Net)
        net.blocks[1].up.weight, net.stem.bias.requires_grad = net.blocks[0].up.weight, False
        before = {name: set(vars(layer)) for name, layer in net.named_modules()}
        optimizer = sgd(shard(net, **options).parameters())
        steps(net, optimizer, batches())
        assert lockstep.unshard(net) is net and not lockstep.sharded_modules(net) and not _global_optimizer_pre_hooks
        assert before == {name: set(vars(layer)) for name, layer in net.named_modules()}
        assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in net.modules())
        assert type(net) is Net and type(net.blocks[0]) is Block and b"lockstep" not in pickle.dumps(net)
        assert {(type(p), *vars(p), p.device) for p in net.parameters()} == {(nn.Parameter, device())}
        assert net.blocks[1].up.weight is net.blocks[0].up.weight and not net.stem.bias.requires_grad
        steps(net, optimizer, [[torch.ones(1, width, device=device()) for width in (4, 2, 1)]])
        steps(shard(net), sgd(net.parameters()), batches())
        assert all(p.is_cpu for p in lockstep.unshard(net, offload_to_cpu=True).parameters())
        return weights(net)

    assert_like_one_process(3, work, init=True)


@everywhere
def test_unsharding_after_the_trainer_and_in_fabric():
    def work():
        (trainer := make_trainer("fsdp")).fit(task := seeded(Task), loader())
        lockstep.unshard(task, offload_to_cpu=True)
        trainer.save_checkpoint("after.ckpt")
        if rank() == 0:
            torch.export.export(task.net, (torch.ones(1, 4),))
        make_trainer("fsdp", max_epochs=2).fit(task, loader(), ckpt_path="after.ckpt")
        net = make_fabric("fsdp").setup_module(seeded(Net))
        part = lockstep.unshard(copy.deepcopy(net.blocks[0]))
        return weights(task), part.state_dict(), lockstep.unshard(net)(torch.ones(1, 4, device=device())).detach()

    assert_like_one_process(2, work)


def test_unsharding_a_part_or_while_training_is_refused():
    class Hasty(Task):
        def on_train_batch_end(self, *args):
            with pytest.raises(ValueError, match="is part of a sharded Hasty"):
                lockstep.unshard(self.net)
            lockstep.unshard(self)

    assert all("unsharded while it trains" in each.error for each in launch(2, fit, "fsdp", Hasty, init=False))


@pytest.mark.sample(1)
@hugging_face
@everywhere
@pytest.mark.parametrize("adapted", [False, True])
def test_save_pretrained_from_a_hook(adapted):
    import peft

    class Exporting(Language):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.net.save_pretrained("alone")
            self.net.save_pretrained("together", is_main_process=self.trainer.is_global_zero)

    def build():
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
        return Exporting(peft.get_peft_model(llama(), config) if adapted else llama())

    def work():
        fit("fsdp", build)
        assert adapted or json.loads(Path("alone/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
        return [load_file(next(Path(folder).glob("*.safetensors"))) for folder in ("alone", "together")]

    assert_like_one_process(2, work)


@everywhere
def test_safetensors_saves_a_state_dict_on_one_rank():
    def work():
        (trainer := make_trainer("fsdp")).fit(task := seeded(Task), loader())
        if rank() == 0:
            save_file({name: value.detach().cpu().contiguous() for name, value in task.state_dict().items()}, "weights")
        trainer.strategy.barrier()
        return load_file("weights")

    assert_like_one_process(3, work)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.old, self.new = nn.utils.spectral_norm(nn.Linear(8, 8)), nn.Linear(8, 8)
        nn.utils.parametrizations.spectral_norm(self.new)
        self.register_buffer("edited", torch.ones(8))
        self.register_buffer("replaced", torch.ones(8))
        self.calls, self.counts, self.dice = 0, {"calls": 0}, torch.Generator()

    def forward(self, x):
        self.calls += 1
        self.counts["calls"] += 1
        x = x * self.counts["calls"] * torch.rand((), generator=self.dice)
        self.edited.data.mul_(0.9)
        self.replaced = self.replaced + 0.1
        return (self.new(self.old(x)) * self.edited.clone() * self.replaced / self.calls).tanh()


@everywhere
def test_recomputation_changes_no_state():
    def build():
        net = Net()
        net.blocks = nn.ModuleList([Stateful(), Stateful()])
        return Task(net)

    assert_like_one_process(2, fit, "fsdp", build, {"activation_checkpointing_policy": {Stateful}})


@on_cpu_and_native
def test_an_encoder_with_a_padding_mask():
    def work():
        layer = seeded(nn.TransformerEncoderLayer, 8, 2, 16, dropout=0, batch_first=True)
        encoder = shard(nn.TransformerEncoder(layer, 2, nn.LayerNorm(8))).eval()
        inputs, mask = torch.arange(64.0).view(2, 4, 8).sin(), torch.arange(4) > torch.tensor([[1], [2]])
        with torch.no_grad():
            return encoder(inputs, src_key_padding_mask=mask), encoder(inputs)

    assert_like_one_process(2, work, init=True)


@hugging_face
def test_load_pretrained_reads_as_transformers_does(tmp_path):
    import transformers

    def work():
        llama().save_pretrained(tmp_path, max_shard_size=2000)
        save_file({name: p.data for name, p in llama().named_parameters()}, tmp_path / "model.safetensors")
        save_file({name: p.data for name, p in llama().named_parameters()}, tmp_path / "other.safetensors")
        for extra in ({}, {"transformers_weights": "other.safetensors"}):
            (config := tmp_path / "config.json").write_text(json.dumps(json.loads(config.read_text()) | extra))
            lockstep.load_pretrained(ours := llama(), tmp_path)
            theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
            torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)

    in_process(work)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_load_pretrained_refuses_weights_that_need_scales(tmp_path, dtype):
    net, narrow = nn.Sequential(nn.Linear(2, 2, bias=False)), {"0.weight": torch.ones(2, 2).to(dtype)}
    save_file(narrow | {"0.weight_scale_inv": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"0.weight in .* is quantised to .* no place for 0.weight_scale_inv"):
        lockstep.load_pretrained(net, tmp_path, strict=False)
    save_file(narrow, tmp_path / "model.safetensors")
    lockstep.load_pretrained(net, tmp_path)
    assert net[0].weight.tolist() == [[1, 1], [1, 1]]


QUANTISED = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "float storage": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32},
    "int8": {"load_in_8bit": True},
}


@pytest.mark.sample(1)
@imports("bitsandbytes")
@hugging_face
@on_cpu_and_native
@pytest.mark.parametrize("form", QUANTISED)
def test_qlora(form, tmp_path):
    import bitsandbytes
    import peft
    import transformers

    def build():
        config = transformers.BitsAndBytesConfig(**QUANTISED[form])
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config)
        return Language(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "up_proj"])).train())

    def work():
        (trainer := make_trainer("fsdp")).fit(task := seeded(build), loader())
        packed = task.net.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight
        stays_whole = form == "int8" or (packed.dtype == torch.uint8 and torch.__version__ < "2.13")
        assert is_reference() or local_tensor(packed).numel() * (1 if stays_whole else 2) == packed.numel()
        trainer.save_checkpoint("all.ckpt")
        task.net.save_pretrained("adapter", is_main_process=rank() == 0)
        trainer.strategy.barrier()
        merged = lockstep.unshard(task).net.merge_and_unload()
        assert isinstance(merged.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt)
        return load_file("adapter/adapter_model.safetensors")

    in_process(lambda: seeded(llama).save_pretrained(tmp_path))
    assert_like_one_process(2, work)


@pytest.mark.slow
@on_cpu_and_native
def test_layers_that_are_quantised_at_set_up_take_rank_zeros_scales():
    import bitsandbytes

    def build():
        net = Net()
        for block in net.blocks:
            block.down = bitsandbytes.nn.Linear4bit(13, 8, quant_type="nf4")
        return Task(net)

    assert_like_one_process(2, fit, "fsdp", build)
