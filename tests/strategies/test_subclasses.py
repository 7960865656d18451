"""Subclasses that were written for Lightning's strategies, with nothing changed but the base class."""

import functools

import lightning as L
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import wrap
from torch.nn.parallel import DistributedDataParallel

import lightning_lockstep as lockstep
from lightning_lockstep.comm import start_up
from lightning_lockstep.trees import leaves_of_type
from tests.support import platforms
from tests.support.platforms import everywhere
from tests.support.ranks import run_ranks
from tests.support.training import (
    QUIET,
    Block,
    Net,
    Task,
    assert_like_one_process,
    fit,
    is_reference,
    loader,
    make_trainer,
    placement,
    seeded,
    weights,
)

both = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


def fit_with(subclass, task=None, **options):
    task = task or seeded(Task)
    strategy = "auto" if is_reference() else subclass(**platforms.current().strategy_options() | options)
    trainer = L.Trainer(strategy=strategy, max_epochs=1, **placement(L.pytorch, **QUIET))
    trainer.fit(task, loader(18), loader(6))
    return weights(task), trainer


def counting_hook(calls, bucket):
    calls.append(bucket.index())
    return allreduce_hook(None, bucket)


@everywhere
def test_ddps_private_methods_take_effect():
    calls, buckets = [], []

    class Noting(lockstep.DDPStrategy):
        def _setup_model(self, model):
            calls.append("_setup_model")
            return super()._setup_model(model)

        def determine_ddp_device_ids(self):
            calls.append("determine_ddp_device_ids")

        def _register_ddp_hooks(self):
            assert self.model.device_ids is None
            self.model.register_comm_hook(buckets, counting_hook)

        def reduce(self, tensor, *args, **kwargs):
            return super().reduce(tensor, *args, **kwargs) * (1 + tensor.is_floating_point())

    def work():
        state, trainer = fit_with(Noting)
        if not is_reference():
            assert (set(calls), len(buckets)) == ({"_setup_model", "determine_ddp_device_ids"}, 3)
            usual = fit_with(lockstep.DDPStrategy)[1].callback_metrics["loss"]
            assert trainer.callback_metrics["loss"].item() == pytest.approx(2 * usual.item())
        return state

    assert_like_one_process(2, work)


@everywhere
def test_a_wrapper_of_ones_own_trains_alike_and_is_compressed():
    class Configuring(lockstep.DDPStrategy):
        def configure_ddp(self):
            self.model = DistributedDataParallel(self.model)

    class SettingUp(lockstep.fabric.DDPStrategy):
        def setup_module(self, module):
            return DistributedDataParallel(module)

    def work():
        if not is_reference():
            strategy = SettingUp(compression="fp16", **platforms.current().strategy_options())
            (fabric := L.Fabric(strategy=strategy, **placement(L.fabric))).launch()
            model = fabric.setup(Net())
            fabric.backward(model(torch.ones(1, 4, device=fabric.device)).sum())
            for stats in (strategy.comm_stats, fit_with(Configuring, compression="fp16")[1].strategy.comm_stats):
                assert 0 < stats.compressed_gradient_bytes < 0.6 * stats.dense_gradient_bytes
        return fit_with(Configuring)[0]

    assert_like_one_process(2, work)


@everywhere
def test_a_hook_can_be_registered_during_the_run():
    buckets = []

    class Hooking(Task):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2 and not is_reference():
                self.trainer.model.register_comm_hook(buckets, counting_hook)

    def work():
        state = fit("ddp", Hooking)
        assert len(buckets) == 4 or is_reference()
        return state

    assert_like_one_process(2, work)


@everywhere
@both
def test_state_dicts_are_whole_and_plain(kind):
    def work():
        trainer = make_trainer(kind)
        trainer.fit(seeded(Task), loader(12))
        state = trainer.strategy.lightning_module_state_dict()
        momenta = [
            each["momentum_buffer"] for each in trainer.strategy.optimizer_state(*trainer.optimizers)["state"].values()
        ]
        assert {type(tensor) for tensor in (*state.values(), *momenta)} == {torch.Tensor}
        return dict(state), momenta

    assert_like_one_process(2, work)


@pytest.mark.parametrize("base", [lockstep.fabric.DDPStrategy, lockstep.fabric.FSDPStrategy])
def test_fabric_saves_what_get_module_state_dict_returns(base):
    class HeadOnly(base):
        def get_module_state_dict(self, module):
            return {key: value for key, value in super().get_module_state_dict(module).items() if "head" in key}

    def work():
        (fabric := L.Fabric(strategy=HeadOnly(), **placement(L.fabric))).launch()
        fabric.save("head.ckpt", {"model": fabric.setup(Net())})
        return {key: tuple(value.shape) for key, value in torch.load("head.ckpt")["model"].items()}

    assert run_ranks(2, work)[0] == {"head.weight": (2, 8), "head.bias": (2,)}


def test_fsdps_attributes_count_when_the_model_is_set_up():
    class Setting(lockstep.FSDPStrategy):
        def _setup_model(self, model):
            assert (self.cpu_offload, self.mixed_precision) == (CPUOffload(False), None)
            assert self.sharding_strategy is ShardingStrategy.FULL_SHARD
            self.kwargs["auto_wrap_policy"] = {nn.LayerNorm}
            self.mixed_precision = MixedPrecision(param_dtype=torch.float64, cast_forward_inputs=True)
            return super()._setup_model(model)

    class Looking(Task):
        def on_train_batch_end(self, outputs, *args):
            assert outputs["loss"].dtype == torch.float64

    def work():
        fit_with(Setting, task := Looking())
        assert lockstep.sharded_modules(task) == [task, *(block.norm for block in task.net.blocks)]

    run_ranks(2, work)


@everywhere
def test_fsdp1s_wrap_and_summon_and_weight_averaging_with_configure_model():
    class Late(Task):
        def __init__(self):
            super().__init__(nn.Identity())

        def configure_model(self):
            if isinstance(self.net, nn.Identity):
                net = seeded(Net)
                net.head = net.head if is_reference() else wrap(net.head)
                self.net = net

    def work():
        task = Late()
        make_trainer("fsdp", callbacks=L.pytorch.callbacks.WeightAveraging()).fit(task, loader(18))
        assert is_reference() or task.net.head in lockstep.sharded_modules(task)
        with FullyShardedDataParallel.summon_full_params(task):
            assert {type(parameter) for parameter in task.parameters()} == {nn.Parameter}
            task.net.head.bias.data += 1
        return weights(task)

    assert_like_one_process(2, work)


def test_an_fsdp1_wrapper_of_ones_own_is_refused_by_name():
    class Wrapping(lockstep.FSDPStrategy):
        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    def work():
        with pytest.raises(ValueError, match="cannot train a FullyShardedDataParallel of your own"):
            fit_with(Wrapping, auto_wrap_policy={Block})

    run_ranks(2, work)


def test_user_code_that_runs_during_a_save_gets_whole_tensors_and_the_trainer_shards():
    def kinds_in(state):
        return {type(value) for value in leaves_of_type(state, torch.Tensor)}

    class Looking(L.Callback):
        def setup(self, trainer, task, stage):
            self.trainer = trainer

        def state_dict(self):
            strategy = self.trainer.strategy
            assert kinds_in(strategy.optimizer_state(strategy.optimizers[0])) == {torch.Tensor}
            assert kinds_in(strategy.lightning_module_state_dict()) == {torch.Tensor}
            return {}

        def on_save_checkpoint(self, trainer, task, checkpoint):
            self.state_dict()
            assert torch.Tensor not in kinds_in([checkpoint["state_dict"], checkpoint.get("optimizer_states")])

    def work():
        (trainer := make_trainer("fsdp", callbacks=Looking())).fit(Task(), loader(6))
        for weights_only in (False, True):
            trainer.save_checkpoint("saved.ckpt", weights_only=weights_only)

    run_ranks(2, work, init=False)


def test_an_override_that_poses_as_ours_and_an_edit_inside_kwargs_both_count():
    class Particular(lockstep.FSDPStrategy):
        def wrap_module(self, module):
            self.kwargs["ignored_modules"].append(module.net.stem)
            return super().wrap_module(module)

        def setup_environment(self):
            self.kwargs["ignored_modules"] = []
            super().setup_environment()

        @functools.wraps(lockstep.FSDPStrategy.lightning_module_state_dict)
        def lightning_module_state_dict(self):
            return {"only": super().lightning_module_state_dict()["net.head.bias"]}

    def work():
        _, trainer = fit_with(Particular, task := Task())
        trainer.save_checkpoint("saved.ckpt")
        return type(task.net.stem.weight), list(lockstep.load_checkpoint("saved.ckpt")["state_dict"])

    assert run_ranks(2, work, init=False) == [(nn.Parameter, ["only"])] * 2


def test_a_process_group_of_a_subclasss_own_gets_a_fresh_store():
    class Connecting(lockstep.DDPStrategy):
        def setup_distributed(self):
            torch.distributed.init_process_group("gloo")

    def work():
        stores = []
        start_up.fresh_store = lambda *args: stores.append(torch.distributed.HashStore()) or stores[0]
        fit_with(Connecting)
        return [store.num_keys() > 0 for store in stores]

    assert run_ranks(1, work, init=False) == [[True]]
