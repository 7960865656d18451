"""Models that start on the meta device."""

import sys
from functools import partial

import pytest
import torch
from torch import nn
from torchmetrics import MaxMetric
from torchmetrics.classification import BinaryPrecisionRecallCurve

import lightning_lockstep as lockstep
from tests.support.libraries import hugging_face
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import device, launch, rank, run_ranks
from tests.support.training import (
    Net,
    Task,
    assert_like_one_process,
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
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))


class Initialised(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.3)


@on_cpu_and_native
def test_initialising_gives_the_weights_that_building_would():
    class Late(Task):
        def configure_model(self):
            with torch.device("cpu" if is_reference() else "meta"):
                self.net = seeded(Initialised)

    def work():
        task = Late()
        make_trainer("fsdp").fit(task, loader())
        fabric = make_fabric("fsdp")
        with fabric.init_module(empty_init=not is_reference()):
            net = seeded(Initialised)
        assert net.stem.weight.is_meta != is_reference()
        model, optimizer = fabric.setup(net, sgd(net.parameters()))
        fabric.backward(model(torch.ones(1, 4)).mean())
        optimizer.step()
        return weights(task), weights(net)

    assert_like_one_process(3, work)


@everywhere
def test_real_tensors_survive_and_param_init_fn_is_used():
    def work():
        with torch.device("meta"):
            net = Net()
        net.blocks[0].up.bias = nn.Parameter(torch.arange(13.0))
        net.register_buffer("table", torch.arange(3), persistent=False)

        def fill(module):
            for parameter in module.parameters(recurse=False):
                nn.init.constant_(parameter, 7)

        state = weights(shard(net, param_init_fn=fill))
        assert state.pop("blocks.0.up.bias").tolist() == list(range(13))
        assert net.table.tolist() == [0, 1, 2]
        assert all(value.eq(7).all() for value in state.values())

    run_ranks(2, work)


@everywhere
def test_rank_zero_alone_may_hold_the_weights():
    def work():
        with torch.device("meta" if rank() else "cpu"):
            net = seeded(Net)
        return weights(shard(net))

    assert_like_one_process(2, work, atol=0, init=True)


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_what_cannot_be_recovered_is_named_on_every_rank(dtype):
    def work():
        with torch.device("meta"):
            net = Net()
            net.blocks[1].register_buffer("mask", torch.ones(3, dtype=dtype), persistent=False)
        shard(net)

    assert all("Nothing gives values to blocks.1.mask," in outcome.error for outcome in launch(2, work))


@hugging_face
def test_an_old_transformers_that_leaves_buffers_without_values_is_named():
    def work():
        sys.modules["transformers"].__version__ = "4.57.6"
        with torch.device("meta"):
            model = llama()
            model.register_buffer("table", torch.ones(3), persistent=False)
        with pytest.raises(RuntimeError, match=r"Nothing gives values to table.* Transformers 4\.57\.6 neither saves"):
            shard(model)

    run_ranks(1, work)


@hugging_face
def test_lora_on_a_meta_model_starts_as_the_pretrained_one_and_renamed_weights_are_an_error(tmp_path):
    import peft

    def work():
        plain, tokens = seeded(llama), torch.arange(12).view(2, 6)
        plain.save_pretrained(tmp_path)
        with torch.device("meta"):
            model = llama()
        lockstep.load_pretrained(model, tmp_path)
        adapted = shard(peft.get_peft_model(model, peft.LoraConfig(r=2)))
        torch.testing.assert_close(adapted(tokens).logits, plain(tokens).logits)
        plain.model.last = plain.model.norm
        del plain.model.norm
        with pytest.raises(ValueError, match=r"lacks model\.last\.weight .* has model\.norm\.weight.*strict=False"):
            lockstep.load_pretrained(plain, tmp_path)
        lockstep.load_pretrained(plain, tmp_path, strict=False)

    run_ranks(1, work)


@hugging_face
def test_pretrained_weights_stream_into_shards_and_rotary_tables_are_rebuilt(tmp_path):
    def work():
        plain, tokens = seeded(llama), torch.arange(12).view(2, 6)
        if rank() == 0:
            plain.save_pretrained(tmp_path, max_shard_size="8KB")
        torch.distributed.barrier()
        with torch.device("meta"):
            model = llama()
        lockstep.load_pretrained(model, tmp_path)
        shard(nn.Sequential(model))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        torch.testing.assert_close(model(tokens).logits, type(plain).from_pretrained(tmp_path)(tokens).logits)
        with pytest.raises(ValueError, match="holds no tensor of this Net"):
            lockstep.load_pretrained(Net(), tmp_path)
        with pytest.raises(FileNotFoundError, match="snapshot_download"):
            lockstep.load_pretrained(model, "some/name")

    run_ranks(3, work)


@everywhere
def test_a_model_from_the_meta_device_knows_its_device_and_an_unrecorded_metric_is_refused():
    def work():
        trainer = make_trainer("fsdp")
        with trainer.init_module(empty_init=True):
            task, measured = Task(), Task()
            task.best = MaxMetric()
            task.curve = BinaryPrecisionRecallCurve(thresholds=3)
        with torch.device("meta"):
            measured.best = MaxMetric()
        trainer.validate(task, loader(6))
        assert task.device == task.best.device == task.curve.device == device()
        assert task.curve.thresholds.tolist() == [0, 0.5, 1]
        for value in (-3.0, -5.0):
            task.best.reset()
            task.best.update(value - rank())
            assert task.best.compute().item() == value
        with pytest.raises(ValueError, match="The metric best was built on the meta device"):
            trainer.validate(measured, loader(6))

    run_ranks(2, work)


def constant(module):
    if isinstance(module, nn.Linear):
        nn.init.constant_(module.weight, 0.02)


class WithHelper(Net):
    def __init__(self, calls_it=False):
        super().__init__()
        if calls_it:
            self.initialise()

    def initialise(self):
        self.apply(self._init_weights)

    def _init_weights(self, module):
        constant(module)


class WithUncountedHelper(Net):
    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.fill_(0.02)


class Resetting(WithUncountedHelper):
    def __init__(self):
        super().__init__()
        self.reset_parameters()

    def reset_parameters(self):
        self.apply(self._init_weights)
        self.head.weight.data.mul_(3)


def applied_from_outside():
    net = WithHelper()
    return net.apply(net._init_weights)


def with_assigned_reset(calls_it):
    net = WithHelper()
    net.head.reset_parameters = lambda: (constant(net.head), nn.init.zeros_(net.head.bias))
    if calls_it or is_reference():
        net.head.reset_parameters()
    return net


@on_cpu_and_native
def test_a_bare_meta_device_runs_only_the_initialisers_that_the_program_runs():
    builders = [WithHelper, partial(WithHelper, calls_it=True), applied_from_outside, Resetting]
    builders += [partial(with_assigned_reset, calls_it) for calls_it in (False, True)]

    def work():
        found = []
        for build in builders:
            with torch.device("cpu" if is_reference() else "meta"):
                net = seeded(build)
            found.append(weights(shard(net)))
        return found

    assert_like_one_process(2, work, atol=0, init=True)


class Zeroed(WithHelper):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight)


class ZeroedAfterTheHelper(WithHelper):
    def __init__(self):
        super().__init__(calls_it=True)
        nn.init.zeros_(self.head.weight)


@on_cpu_and_native
@pytest.mark.parametrize("build", [Zeroed, ZeroedAfterTheHelper])
def test_a_bare_meta_device_stops_where_a_write_is_lost_unless_a_checkpoint_replaces_it(build):
    def work():
        with torch.device("meta"):
            net = build()
        shard(net)
        torch.manual_seed(0)
        plain, inputs = build(), torch.ones(1, 4)
        net.load_state_dict({"head.bias": plain.head.bias}, strict=False)
        with pytest.raises(RuntimeError, match=r"The program wrote to head\.weight.*init_module\(empty_init=True\)"):
            net(inputs)
        net.load_state_dict(plain.state_dict())
        torch.testing.assert_close(net(inputs), plain(inputs))
        assert not any(type(hook).__name__ == "_Check" for hook in net._forward_pre_hooks.values())

    run_ranks(2, work)
