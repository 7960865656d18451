"""The strategies as the Trainer calls them. They hand most calls on, to a run, a way to parallelise and checkpoints."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import LBFGS, Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.adapters import collectives
from lightning_lockstep.adapters.lightning_compat import setup as lightning_setup
from lightning_lockstep.adapters.lightning_compat.batches import EvenBatches
from lightning_lockstep.adapters.lightning_compat.contract import Namespace
from lightning_lockstep.adapters.lightning_compat.evaluation import ExactEvaluation, SyncedBuffers
from lightning_lockstep.adapters.lightning_compat.logs import Logs
from lightning_lockstep.adapters.lightning_compat.metrics import Metrics
from lightning_lockstep.adapters.lightning_compat.patches import Patches
from lightning_lockstep.adapters.lightning_compat.samplers import Samplers
from lightning_lockstep.adapters.lightning_compat.steps import Steps
from lightning_lockstep.adapters.modules import Parallel, parallel_parts, sync_left_over_gradients
from lightning_lockstep.adapters.processes import keep_users_threads
from lightning_lockstep.adapters.replicated import Replication, init_ddp
from lightning_lockstep.adapters.run import Run, Settings
from lightning_lockstep.adapters.sharded import Sharding, init_context, init_fsdp
from lightning_lockstep.adapters.trainer_checkpoints import TrainerCheckpoints
from lightning_lockstep.checkpoint import saving
from lightning_lockstep.comm import CommStats
from lightning_lockstep.comm.backend import choose_backend
from lightning_lockstep.replication.wrapper import ReplicatedModule
from lightning_lockstep.sharding.model import sharded_models, sharded_modules
from lightning_lockstep.sharding.optimizers import adopt_optimizer, clip_grad_norm_, clip_grad_value_
from lightning_lockstep.sharding.tensors.layout import gather_whole

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy as _Lightning
else:
    _Lightning = object  # each namespace module adds its own

_CANNOT_BE_SHARDED = {
    "StochasticWeightAveraging": "Use the WeightAveraging callback, which averages shards.",
    "ModelPruning": "Prune under strategy='ddp', or prune a model loaded from the checkpoint.",
    "ServableModuleValidator": "Validate a model loaded from the checkpoint, on one device.",
}


class TrainerStrategy(_Lightning):
    namespace: ClassVar[Namespace]

    def _assemble(self, settings: Settings, lightning_arguments: dict[str, Any]) -> None:
        super().__init__(**lightning_arguments)
        self.comm_stats, self._run = CommStats(), Run(settings)
        self._checkpoints = TrainerCheckpoints(self, self._run)
        self._installed: Patches | None = None
        self._parts: list[Parallel] = []

    def __repr__(self) -> str:
        return self.namespace.describe(self)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Lightning's would take over its "ddp" names. `lockstep.register` does that, when asked."""

    def _get_process_group_backend(self) -> str:
        return choose_backend(self._process_group_backend, self.root_device)

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        keep_users_threads()

    @property
    def _module(self) -> "LightningModule":
        assert self.lightning_module is not None
        return self.lightning_module

    def setup_environment(self) -> None:
        context, on = self._run.start(self, super().setup_environment), self._run.settings.safeguards
        self._installed = installed = Patches()
        if self.lightning_module is None:
            return
        trainer, install = self._module.trainer, installed.enter_context
        install(Samplers(trainer, context))
        if self.world_size > 1:
            logs = install(Logs(trainer, context)) if on.match_logs else None
            install(SyncedBuffers(trainer, context, self._sync_buffers))
            if on.match_calls:
                install(ExactEvaluation(trainer, context))
            batches = install(EvenBatches(trainer, context)) if on.even_batches else None
            if logs or batches or on.skip_together:
                install(Steps(trainer, context, batches, logs, self._forget_forward_pass))

    def setup(self, trainer: "Trainer") -> None:
        super().setup(trainer)
        assert self.model is not None and self._installed is not None
        self._parts = parallel_parts(self.model)
        self._checkpoints.setup(trainer)
        if self._run.settings.safeguards.match_logs and self.world_size > 1:
            self._installed.enter_context(Metrics(trainer, self._run.context))

    def on_exception(self, exception: BaseException) -> None:
        if self._run.started is not None:
            self._run.started.control.report_exception(exception)
        super().on_exception(exception)

    def teardown(self) -> None:
        installed, self._installed = self._installed, None
        try:
            if installed is not None:
                installed.close()
                if not self._has_failed:
                    # No rank may report success while another can still fail.
                    self._run.context.announce("ending the run")
                    self._sync_buffers()
            self._checkpoints.teardown()
        finally:
            self._parts, self._run.is_alone = [], False
        super().teardown()
        if self._run.started is not None:
            self._run.started.control.stop_watchdog()

    @property
    def _has_failed(self) -> bool:
        return not self._run.is_connected or self._run.context.world.health.saw_exception

    def _sync_buffers(self) -> None:
        for part in self._parts if self._run.settings.safeguards.sync_buffers else ():
            part.sync_buffers()

    def _forget_forward_pass(self) -> None:
        """The ranks have agreed to drop the one that they just made."""

    def _prepare_model_for_loading(self) -> None:
        """A whole model takes a checkpoint as it is."""

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def closure_then_sync() -> Any:
            loss = closure()
            sync_left_over_gradients(self._parts, optimizer)
            if isinstance(optimizer, LBFGS) and isinstance(loss, Tensor):  # it chooses its steps by the loss
                return self.reduce(loss.detach().clone())
            return loss

        output = super().optimizer_step(optimizer, closure_then_sync, model, **kwargs)
        self._checkpoints.after_optimizer_step(optimizer, self._module)
        return output

    def barrier(self, name: str | None = None) -> None:
        collectives.barrier(self._run, name, super().barrier)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return collectives.broadcast(self._run, obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return collectives.all_gather(self._run, tensor, group, sync_grads, super().all_gather)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return collectives.all_reduce(self._run, tensor, group, reduce_op, super().reduce)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return collectives.decide(self._run, decision, all)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._checkpoints.position is not None:
            self._checkpoints.position.on_train_start()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self._checkpoints.position is not None:
            self._checkpoints.position.on_train_batch_start()

    def on_train_end(self) -> None:
        super().on_train_end()
        if self._checkpoints.position is not None:
            self._checkpoints.position.on_train_end()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._checkpoints.module_state()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._checkpoints.name_parameters(super().optimizer_state(optimizer), optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: saving.Path, storage_options: Any = None) -> None:
        self._checkpoints.save(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: saving.Path) -> None:
        self._checkpoints.remove(filepath)

    def wait_for_saves(self) -> None:
        """Return when the saves that `async_save` began are on disk. If one failed, this raises on every rank."""
        saving.wait_for_saves()

    def load_checkpoint(self, checkpoint_path: saving.Path, weights_only: bool | None = None) -> dict[str, Any]:
        return self._checkpoints.load(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._prepare_model_for_loading()
        self._checkpoints.restore_module(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpoints.restore_training(checkpoint)


class TrainerDDP(TrainerStrategy):
    __init__ = init_ddp
    _replication: Replication

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Replicate a module, and return what is to be called in its place. Override it to do more."""
        # A loop of the user's own may keep one backward pass's gradients while it runs another.
        options = {"gradient_as_bucket_view": module.automatic_optimization} | self._ddp_kwargs
        return self._replication.wrap(module, self._run, self.precision_plugin, options)

    def _setup_model(self, model: nn.Module) -> Any:
        return self.wrap_module(model)

    def setup(self, trainer: "Trainer") -> None:
        if trainer.state.fn != "fit" and self.model is not None:
            self._replication.check(self.model, self._run.context, self._ddp_kwargs)
        super().setup(trainer)

    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        if isinstance(self.model, ReplicatedModule):
            self.model.before_backward(closure_loss)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        output = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._replication.torch_hook.after_optimizer_step(optimizer, self._run.context)
        return output

    def teardown(self) -> None:
        wrapper = self.model
        super().teardown()
        if isinstance(wrapper, ReplicatedModule):
            wrapper.usage.close()


class TrainerFSDP(TrainerStrategy):
    __init__ = init_fsdp
    _sharding: Sharding
    # What waits for the model to be sharded. None once it is.
    _late_setups: list[Callable[[], None]] | None = None

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Shard a module in place, and return it. Override it to do more."""
        split_root = not getattr(module, "automatic_optimization", True)
        return self._sharding.wrap(module, self._run, self.precision_plugin, split_root)

    def setup_environment(self) -> None:
        trainer: Any = self._module.trainer
        kinds = [(callback, cls.__name__) for callback in trainer.callbacks for cls in type(callback).__mro__]
        for name in (name for _, name in kinds if name in _CANNOT_BE_SHARDED):
            raise ValueError(f"{name} cannot work on a sharded model. {_CANNOT_BE_SHARDED[name]}")
        self._sharding.check(self.precision_plugin, self.num_nodes, self.num_processes)
        super().setup_environment()
        lightning_setup.set_device_mesh(self._module, self._sharding.add_mesh(self._run, self.num_processes).whole)
        assert self._installed is not None
        late_setups = self._late_setups = []
        # Weight averaging copies the model in `setup`. Later, it copies shards.
        for callback in (callback for callback, name in kinds if name == "WeightAveraging"):
            self._installed.wrap(callback, "setup", _postpone, late_setups)
        clip_by_norm = partial(clip_grad_norm_, self._run.context)
        self._installed.wrap(self.precision_plugin, "clip_grad_by_norm", self._clip, clip_by_norm)
        self._installed.wrap(self.precision_plugin, "clip_grad_by_value", self._clip, clip_grad_value_)

    def setup(self, trainer: "Trainer") -> None:
        self._prepare_model_for_loading()
        with lightning_setup.model_already_set_up(self):
            super().setup(trainer)
        for optimizer in self.optimizers:
            adopt_optimizer(optimizer)

    def _prepare_model_for_loading(self) -> None:
        """Shard, once a run: before a checkpoint is loaded if there is one, so that no rank needs all of it."""
        module, late_setups, self._late_setups = self._module, self._late_setups, None
        if late_setups is None:
            return
        if module not in sharded_modules(module):
            self._convert_batchnorm(module)
            self.precision_plugin.convert_module(module)
        self.model = self.wrap_module(module)
        lightning_setup.set_device(self.namespace, module, self.root_device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*WeightAveraging doesn't support sharding")
            for late_setup in late_setups:
                late_setup()

    def _convert_batchnorm(self, module: nn.Module) -> None:
        if self._layer_sync is None:
            return
        if not any(isinstance(m, torch_compat.BatchNorm) for unit in sharded_modules(module) for m in unit.modules()):
            self._layer_sync.apply(module)
        elif not all(
            isinstance(m, nn.SyncBatchNorm) for m in module.modules() if isinstance(m, torch_compat.BatchNorm)
        ):
            raise ValueError(
                "sync_batchnorm=True cannot convert layers that are already sharded. Call "
                "torch.nn.SyncBatchNorm.convert_sync_batchnorm on the model before you shard it."
            )

    def _forget_forward_pass(self) -> None:
        for model in sharded_models(self._module) if self._parts else ():
            model.forget_pass()

    def _clip(self, clip: Callable[..., Any], stock: Any, optimizer: Optimizer, limit: float) -> None:
        clip(self.precision_plugin.main_params(optimizer), limit)

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return init_context(empty_init, self.precision_plugin.tensor_init_context())

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self._parts:
                stack.enter_context(part.no_sync())
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._module.automatic_optimization:
            # The step runs backward passes and optimizers itself, which cannot happen inside the root's forward pass.
            return super().training_step(*args, **kwargs)
        return self._as_forward("training_step", self.precision_plugin.train_step_context(), args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward("validation_step", self.precision_plugin.val_step_context(), args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward("test_step", self.precision_plugin.test_step_context(), args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_forward("predict_step", self.precision_plugin.predict_step_context(), args, kwargs)

    def _as_forward(self, step: str, precision: AbstractContextManager[Any], args: Any, kwargs: Any) -> Any:
        """Run a step as the root's forward pass, so that the root's parameters are gathered once for all of it."""
        assert self.model is not None
        with precision:
            return lightning_setup.call_as_forward(self.model, self._module, step, args, kwargs)

    def teardown(self) -> None:
        self._forget_forward_pass()
        self._late_setups = None
        returns_weights = self._start_method != "popen" and self._installed is not None and not self._has_failed
        with lightning_setup.model_stays_in_place(self):
            super().teardown()
        if returns_weights and self._module.trainer.state.fn == "fit":
            # The launcher hands `state_dict()` to the parent process. This process ends right after.
            self._module.register_state_dict_post_hook(partial(_gather_state, self._run, self.local_rank == 0))


def _postpone(queue: list[Callable[[], None]], setup: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    queue.append(partial(setup, *args, **kwargs))


def _gather_state(run: Run, keep: bool, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    run.context.control.sync("returning the weights to the parent process")
    for name, value in state.items():
        if isinstance(value, DTensor):
            whole = gather_whole(value)
            state[name] = whole.cpu() if keep else None
