"""`init_module(empty_init=True)` gives a model the very values that one device builds from the same seed."""

import contextlib
import copy
import pickle
import random
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import wrap
from torch.distributed.tensor import DTensor
from torch.nn.init import orthogonal_

import lightning_lockstep as lockstep
from lightning_lockstep.planner.meter import Meter
from lightning_lockstep.sharding.setup.meta.building import building_on_meta
from lightning_lockstep.sharding.setup.meta.history import MetaView, values_of
from lightning_lockstep.sharding.setup.weight_files import SavedTensor
from lightning_lockstep.torch_compat import local_tensor
from tests.support.libraries import hugging_face
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import device, in_process, launch, run_ranks, world_size
from tests.support.training import (
    QUIET,
    Block,
    Net,
    Task,
    assert_like_one_process,
    is_reference,
    loader,
    make_fabric,
    make_trainer,
    seeded,
    shard,
    weights,
)

CPU = torch.device("cpu")


class Elaborate(Net):
    def __init__(self):
        super().__init__()
        self.apply(self.initialise)
        nn.init.zeros_(self.head.weight)
        orthogonal_(self.stem.weight, gain=2)
        for depth, block in enumerate(self.blocks, 1):
            block.down.weight.data.div_(depth)
            block.up.bias.data[[0, 3]] = 0.25
            block.down.bias.data = torch.tensor([0.5 * depth] * 8)
        self.twin = copy.deepcopy(self.blocks[0])
        self.again = nn.Linear(4, 8)
        self.again.weight = self.stem.weight
        self.transposed = nn.Parameter(self.stem.weight.detach().T * 3)
        self.temperature = nn.Parameter(torch.tensor(0.07).log())
        self.norm = nn.BatchNorm1d(2)
        angles = torch.outer(torch.arange(5.0), 100 ** -torch.linspace(0, 1, 3))
        self.register_buffer("cosines", angles.cos(), persistent=False)
        self.register_buffer("order", torch.randperm(7, generator=torch.Generator(device()).manual_seed(3)))
        self.mask = torch.ones(3, 3, dtype=torch.bool).tril()
        self.tables = {"noise": [torch.full((2,), torch.arange(4).sum().item())]}

    def initialise(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=1.5)

    def _init_weights(self, module):
        raise AssertionError("The program never calls this.")


@everywhere
def test_all_that_init_writes_is_replayed():
    def work():
        fabric = make_fabric("fsdp")
        with device():
            plain = seeded(Elaborate)
        expected = [plain.state_dict(), plain.cosines, plain.mask, plain.tables, torch.rand(3, device=device())]
        expected = fabric.broadcast(pickle.loads(pickle.dumps(fabric.to_device(expected))))
        with fabric.init_module(empty_init=True):
            net = seeded(Elaborate)
        assert all(parameter.is_meta for parameter in net.parameters())
        fabric.setup(net)
        found = [weights(net), net.cosines, net.mask, net.tables]
        torch.testing.assert_close(found, expected[:-1], atol=0, rtol=0, check_device=False)
        if fabric.is_global_zero:
            torch.testing.assert_close(torch.rand(3, device=device()), expected[-1], check_device=False)
        assert type(net.temperature) is nn.Parameter and type(net.mask) is torch.Tensor
        assert net.mask.device == device()

    run_ranks(3, work, init=False)


@on_cpu_and_native
@pytest.mark.sample(2)
@pytest.mark.parametrize("arguments", [{}, {"precision": "64-true"}, {"options": {"memory_limit": "1GB"}}], ids=str)
def test_the_trainer_starts_from_one_devices_values_with_later_edits(arguments):
    def work():
        trainer = make_trainer("fsdp", limit_train_batches=1, **arguments)
        with trainer.init_module(empty_init=not is_reference()):
            task = seeded(lambda: Task(Elaborate()))
        nn.init.trunc_normal_(task.net.head.weight)
        task.net.head.bias.data.fill_(2)
        task.net.extra = nn.Parameter(task.net.head.bias.detach() + 1)
        task.teacher = copy.deepcopy(task.net.blocks).requires_grad_(False)
        start = {}
        task.on_fit_start = lambda: start.update(weights(task))
        trainer.fit(task, loader())
        return start

    assert_like_one_process(2, work, atol=0)


@on_cpu_and_native
@pytest.mark.parametrize("calls_it", [False, True])
def test_an_assigned_reset_parameters_runs_once_and_gets_the_numbers_of_empty_init_on_one_device(calls_it):
    def reset(layer):
        nn.init.normal_(layer.weight, std=0.1)
        nn.init.zeros_(layer.bias)

    def work():
        fabric = make_fabric("fsdp")
        with fabric.init_module(empty_init=True):
            net = seeded(Net)
        for layer in net.modules():
            if isinstance(layer, nn.Linear | nn.LayerNorm):
                layer.reset_parameters = partial(reset, layer)
                if calls_it or is_reference():
                    layer.reset_parameters()
        fabric.setup(net)
        return weights(net)

    assert_like_one_process(2, work, atol=0)


@on_cpu_and_native
@pytest.mark.sample(2)
@pytest.mark.parametrize("how", ["wrap", "fully_shard inside", "fully_shard after"])
def test_parts_that_the_program_shards_itself_keep_their_record(how):
    def work():
        fabric = make_fabric("fsdp")
        mesh = None if is_reference() else init_device_mesh("cpu", (world_size(),))

        def shard_blocks(net, when):
            for block in net.blocks if how == when and not is_reference() else ():
                wrap(block) if how == "wrap" else fully_shard(block, mesh=mesh)

        torch.manual_seed(0)
        with fabric.init_module(empty_init=not is_reference()):
            net = Elaborate()
            shard_blocks(net, "wrap")
            shard_blocks(net, "fully_shard inside")
        shard_blocks(net, "fully_shard after")
        fabric.setup(net)
        return weights(net)

    assert_like_one_process(2, work, atol=0)


@on_cpu_and_native
def test_what_was_not_recorded_is_left_to_reset_parameters_and_a_mixture_is_refused():
    class Late(Net):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.empty(3))

        def reset_parameters(self):
            self.gain.fill_(2)
            self.table.copy_(torch.arange(2))

    def work():
        fabric = make_fabric("fsdp")
        with fabric.init_module(empty_init=True):
            net, mixed = seeded(Late), Net()
            nn.init.ones_(net.head.bias)
        net.register_buffer("table", torch.zeros(2, device="meta"))
        fabric.setup(net)
        state = weights(net)
        assert [state[name].tolist() for name in ("gain", "table", "head.bias")] == [[2, 2, 2], [0, 1], [1, 1]]
        mixed.head.bias.data.add_(torch.ones(2, device="meta"))
        with pytest.raises(RuntimeError, match=r"The values of head\.bias are lost"):
            fabric.setup(mixed)

    run_ranks(2, work, init=False)


def test_a_large_input_that_has_changed_since_is_refused_on_every_rank():
    def work():
        fabric = make_fabric("fsdp")
        table = torch.ones(2**20 + 1, 1)
        with fabric.init_module(empty_init=True):
            layer = nn.Embedding(*table.shape)
            layer.weight.data.copy_(table)
        table.zero_()
        fabric.setup(layer)

    assert all("was changed after its values went" in outcome.error for outcome in launch(2, work, init=False))


@hugging_face
@on_cpu_and_native
def test_transformers_models_start_as_on_one_device():
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    builders = [
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=24, pad_token_id=1, **sizes)),
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
    ]

    def work():
        fabric = make_fabric("fsdp")
        found = []
        for build in builders:
            with fabric.init_module(empty_init=not is_reference()):
                model = seeded(build)
            fabric.setup(model)
            assert "init_weights" not in vars(model)
            found += [weights(model), dict(model.named_buffers())]
        return found

    assert_like_one_process(2, work, atol=0)


def random_program(seed):
    """Make tensors and edit them, through views too, in a way that only `seed` decides."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    tensors = [torch.randn(4, 4)]
    edits = [
        lambda a, b: tensors.append(torch.rand_like(a) + b),
        lambda a, b: tensors.append(a.T),
        lambda a, b: tensors.append(torch.cat([a[:1], b[1:]]).double().float()),
        lambda a, b: tensors.append(torch.empty(4, 4).copy_(b.sigmoid().bernoulli())),
        lambda a, b: tensors.append(nn.init.eye_(torch.empty(4, 4))),
        lambda a, b: tensors.append(torch.as_tensor([[choices.random()] * 4] * 4)),
        lambda a, b: a.uniform_(),
        lambda a, b: a[choices.randrange(4)].normal_(),
        lambda a, b: a.data.mul_(b.tanh()),
        lambda a, b: a.copy_(b.flip(0)),
        lambda a, b: a.masked_fill_(b > 0, 2),
        lambda a, b: a.__setitem__((choices.randrange(4), [0, 2]), choices.random()),
        lambda a, b: a.__setitem__(([[0], [3]], [1, 2]), choices.random()),
        lambda a, b: a.add_(b[b > 0].sum()),
        lambda a, b: a.add_(torch.distributions.Beta(2.0, 3.0).sample()),
        lambda a, b: a.__setitem__((1, 1), choices.random()),
        lambda a, b: nn.init.dirac_(a.unsqueeze(2)),
        lambda a, b: nn.init.sparse_(a, 0.5),
        lambda a, b: a.add_(torch.rand(4, device="cpu").to(a.device)),
        lambda a, b: torch.manual_seed(choices.randrange(2)),
    ]
    for _ in range(25):
        choices.choice(edits)(choices.choice(tensors), choices.choice(tensors))
    return tensors


def test_random_programs_are_replayed_exactly_in_any_order():
    def work():
        for seed in range(30):
            expected = random_program(seed)
            state = torch.get_rng_state()
            with building_on_meta(CPU):
                recorded = random_program(seed)
            found = [values_of(MetaView.of(tensor)) for tensor in reversed(recorded)]
            torch.testing.assert_close(found[::-1], expected, atol=0, rtol=0)
            assert torch.equal(torch.get_rng_state(), state)

    in_process(work)


def probed():
    """It finds a size by a forward pass, which moves the batch norm's statistics."""
    stem = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Dropout(), nn.BatchNorm1d(3), nn.Flatten())
    return stem.append(nn.Linear(stem(torch.randn(2, 2, 5)).size(1), 1))


def lazy():
    layer = nn.LazyLinear(2)
    layer(torch.ones(1, 3))
    return layer


def test_torchs_own_layers_are_replayed_exactly():
    builders = [
        probed,
        lazy,
        lambda: nn.Transformer(4, 2, 2, 2, 6, batch_first=True),
        lambda: nn.LSTM(3, 4, 2, bidirectional=True).double(),
        lambda: nn.Embedding(5, 3, padding_idx=1),
        lambda: nn.Embedding.from_pretrained(torch.eye(3).roll(1, 0)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 4)),
        lambda: nn.utils.parametrizations.orthogonal(nn.Linear(3, 3)),
    ]

    def work():
        for build in builders:
            expected = seeded(build).state_dict()
            with building_on_meta(CPU):
                recorded = seeded(build)
            found = {name: values_of(MetaView.of(tensor)) for name, tensor in recorded.state_dict().items()}
            torch.testing.assert_close(found, expected, atol=0, rtol=0)

    in_process(work)


def test_no_rank_holds_the_whole_model():
    class Gained(nn.Linear):
        """Its gain has no record, so the initialisers run as well."""

        def __init__(self):
            super().__init__(128, 128)
            self.gain = nn.Parameter(torch.empty(2))

        def reset_parameters(self):
            super().reset_parameters()
            if hasattr(self, "gain"):
                nn.init.ones_(self.gain)

    class RealMeter(Meter):
        """It counts a sharded tensor's own part, and no meta tensor."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(isinstance(arg, DTensor) for arg in args):
                return NotImplemented
            return super().__torch_dispatch__(func, types, args, kwargs)

        def _count(self, inputs, outputs):
            super()._count(inputs, [tensor for tensor in outputs if not tensor.is_meta])

    def work():
        fabric = make_fabric("fsdp")
        with RealMeter() as meter:
            with fabric.init_module(empty_init=True):
                model = nn.Sequential(*(nn.Sequential(Gained()) for _ in range(24)))
            fabric.setup(model)
        whole = sum(4 * parameter.numel() for parameter in model.parameters())
        assert 0.5 * whole <= meter.read().rise <= 0.75 * whole

    run_ranks(2, work, init=False)


def test_replay_holds_only_what_one_tensor_needs():
    def work():
        with building_on_meta(CPU):
            layers = [nn.Linear(64, 64) for _ in range(20)]
            total = sum(layer.weight.detach() for layer in layers)
        with Meter() as meter:
            values_of(MetaView.of(total))
        assert total.nbytes <= meter.read().rise <= 5 * total.nbytes

    in_process(work)


def test_a_recorded_model_is_pickled_with_its_values_and_can_be_estimated():
    def work():
        with building_on_meta(CPU):
            block = seeded(Block)
        copied = pickle.loads(pickle.dumps(block))
        assert {type(parameter) for parameter in copied.parameters()} == {nn.Parameter}
        assert all(parameter.is_meta for parameter in block.parameters())
        torch.testing.assert_close(copied.state_dict(), seeded(Block).state_dict(), atol=0, rtol=0)
        example = torch.ones(2, 8)
        assert str(lockstep.estimate(block, 2, example=example)) == str(lockstep.estimate(copied, 2, example=example))

    in_process(work)


class Reporting(Task):
    def __init__(self):
        super().__init__()
        nn.init.constant_(self.net.head.bias, -4.6)

    def on_train_start(self):
        self.report("start")

    def on_train_end(self):
        self.report("trained")

    def on_validation_start(self):
        self.report("validated")

    def report(self, name):
        bias = self.net.head.bias.tolist()
        if self.global_rank == 0:
            torch.save(bias, name)


@pytest.mark.slow
def test_spawned_ranks_get_the_recorded_values_and_then_the_trained_ones():
    def work():
        strategy = lockstep.FSDPStrategy(start_method="spawn")
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **QUIET)
        with trainer.init_module(empty_init=True):
            task = Reporting()
        trainer.fit(task, loader())
        trainer.validate(task, loader())
        assert torch.load("start") == pytest.approx([-4.6, -4.6])
        assert torch.load("validated") == torch.load("trained") != torch.load("start")

    in_process(work)


def assign(parameter, data):
    parameter.data = data
    return parameter


def real(*values):
    return torch.from_numpy(np.array(values, dtype="f"))


def set_items(tensor, index, values):
    tensor[index] = values
    return tensor


def test_real_and_recorded_tensors_mix():
    programs = [
        lambda: real(0, 0).copy_(torch.rand(2)),
        lambda: real(1, 2).add_(torch.arange(2)),
        lambda: set_items(real(1, 2, 3), slice(0, None, 2), torch.rand(2)),
        lambda: set_items(real(1, 2, 3), torch.arange(3) > 0, 7),
        lambda: torch.add(torch.rand(2), 1, out=real(0, 0)),
        lambda: real(1, 2) * torch.rand(2),
        lambda: torch.cat([torch.rand(2), real(1, 2)]),
        lambda: torch.rand(2).mul_(real(1, 2)),
        lambda: assign(nn.Parameter(torch.rand(2)), real(1, 2)),
        lambda: assign(nn.Parameter(real(1, 2)), torch.rand(2)),
        lambda: torch.tensor(np.cumprod(torch.rand(3).numpy())),
        lambda: torch.tensor([torch.rand(()), torch.ones(())]),
        lambda: torch.arange(3).repeat_interleave(torch.tensor([1, 2, 3])),
        lambda: torch.empty(4).cauchy_(),
    ]

    def work():
        outside = torch.ones(2, device="meta")
        with building_on_meta(CPU):
            recorded = [seeded(program) for program in programs]
            with pytest.raises(RuntimeError, match="A real tensor is to get the values of one"):
                real(0, 0).add_(outside)
            with pytest.raises(ValueError, match="read-only"):
                torch.ones(2).numpy()[0] = 2
        found = [tensor.cpu() for tensor in recorded]
        torch.testing.assert_close(found, [seeded(program) for program in programs], atol=0, rtol=0)

    in_process(work)


@pytest.mark.parametrize("is_inside", [False, True])
def test_moving_a_recorded_model_to_a_device_keeps_its_parameters_and_their_ties(is_inside):
    def work():
        with building_on_meta(CPU):
            net = seeded(Elaborate)
            net.head.register_buffer("order", net.order, persistent=False)
            parameters = list(net.parameters())
            if is_inside:
                net.to("cpu")
        net.to("cpu")
        assert net.again.weight is net.stem.weight and net.head.order is net.order
        assert list(map(id, net.parameters())) == list(map(id, parameters))
        assert all(type(parameter) is nn.Parameter and parameter.requires_grad for parameter in parameters)
        torch.testing.assert_close(net.state_dict(), seeded(Elaborate).state_dict(), atol=0, rtol=0)

    in_process(work)


def edit_loaded(net):
    nn.init.zeros_(net.head.weight)
    net.head.bias.data[0] = 3
    net.norms = nn.Parameter(net.stem.weight.detach().norm(dim=1))
    net.twin = copy.deepcopy(net.blocks[0])
    net.blocks[1].bfloat16().float()
    net.stem.bias.data = real(*range(8))
    net.scale = net.stem.weight.detach().sum()


@on_cpu_and_native
def test_what_follows_load_pretrained_sees_its_values_and_is_kept(tmp_path):
    save_file(seeded(Net).state_dict(), tmp_path / "model.safetensors")

    def work():
        found = []
        for building in (building_on_meta(CPU), torch.device("meta")):
            with contextlib.nullcontext() if is_reference() else building:
                net = Net()
                lockstep.load_pretrained(net, tmp_path)
                edit_loaded(net)
            found += [weights(shard(net)), net.scale]
        return found

    assert_like_one_process(2, work, atol=0, init=True)


def test_a_loaded_tensor_that_is_only_copied_cast_or_sharded_is_read_by_rows(tmp_path, monkeypatch):
    saved = Net().state_dict()
    save_file(saved, tmp_path / "model.safetensors")
    read, sizes = SavedTensor.read, []
    monkeypatch.setattr(SavedTensor, "read", lambda saved, box: sizes.append(box.numel) or read(saved, box))

    def work():
        with building_on_meta(CPU):
            net = Net()
        lockstep.load_pretrained(net, tmp_path)
        net = copy.deepcopy(net).double()
        net.stem.reset_parameters = lambda: nn.init.zeros_(net.stem.weight)
        fully_shard(net.blocks[0], mesh=init_device_mesh("cpu", (2,)))
        torch.testing.assert_close(weights(shard(net)), dict(saved), atol=0, rtol=0, check_dtype=False)
        assert sum(sizes) == sum(local_tensor(parameter).numel() for parameter in net.parameters())

    run_ranks(2, work)


@hugging_face
def test_peft_derives_its_values_from_the_pretrained_weights(tmp_path):
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=30, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
    )

    def adapted(**options):
        model = transformers.LlamaForCausalLM(config)
        lockstep.load_pretrained(model, tmp_path)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))

    def work():
        transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
        for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}, {"trainable_token_indices": [1, 2]}):
            with building_on_meta(CPU):
                model = seeded(partial(adapted, **options))
            torch.testing.assert_close(weights(shard(model)), weights(seeded(partial(adapted, **options))))

    run_ranks(1, work)


def test_values_from_outside_the_record_are_refused():
    def work():
        with building_on_meta(CPU):
            copied, assigned, extended = Net(), Net(), Net()
        copied.head.bias.data.copy_(torch.ones(2, device="meta"))
        assigned.head.bias.data = torch.ones(2, device="meta")
        for net in (copied, assigned):
            with pytest.raises(RuntimeError, match=r"The values of head\.bias are lost"):
                shard(net)
        extended.head = nn.Linear(8, 3, device="meta")
        with pytest.raises(RuntimeError, match=r"head\.weight was made on the meta device outside"):
            shard(extended)

    run_ranks(1, work)


class WithLeftovers(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(4.0))
        self.shift = self.table[1:3]
        self.row = self.head.weight.detach()[0]
        prior = torch.tensor([1.0, 2.0])
        self.adjust = lambda outputs: outputs.mul_(prior.add_(1))

    def forward(self, inputs):
        self.table += 1
        return self.adjust(super().forward(inputs).add_(self.shift))


@on_cpu_and_native
def test_views_of_buffers_and_tensors_in_closures_get_their_values():
    def work():
        with contextlib.nullcontext() if is_reference() else building_on_meta(CPU):
            net, other = seeded(WithLeftovers), Net()
        shard(net)
        if not is_reference():
            other.head.bias.data.zero_()
            assert all(parameter.is_meta for parameter in other.double().parameters())
            with pytest.raises(RuntimeError, match=r"was taken from head\.weight on the meta device"):
                torch.ones(8).add_(net.row)
        return [net(torch.ones(1, 4)).detach() for _ in range(2)]

    assert_like_one_process(2, work, init=True)


def test_a_reset_parameters_that_never_ran_is_named_once():
    class Uncalled(Net):
        def reset_parameters(self):
            nn.init.zeros_(self.head.weight)

    class Called(Net):
        def reset_parameters(self):
            nn.init.ones_(self.head.weight)

    def work():
        with building_on_meta(CPU):
            nets = nn.Sequential(Uncalled(), Uncalled(), Called())
        nets[2].reset_parameters()
        shard(nets)

    first, second = launch(2, work)
    assert not first.error
    assert first.output.count("has not called reset_parameters() of Uncalled, so") == 1
    assert "reset_parameters" not in second.output
