"""The strategies as the Trainer calls them."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import LBFGS, Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.adapters import lightning_compat
from lightning_lockstep.adapters.base import Strategy
from lightning_lockstep.adapters.lightning_compat import Patches
from lightning_lockstep.adapters.modules import Parallel, parallel_parts
from lightning_lockstep.adapters.replicated import Replicated
from lightning_lockstep.adapters.sharded import Sharded
from lightning_lockstep.adapters.trainer_checkpoints import TrainerCheckpoints
from lightning_lockstep.agreement import meet
from lightning_lockstep.comm import existing_world
from lightning_lockstep.replication import ReplicatedModule
from lightning_lockstep.sharding import (
    ShardedModel,
    adopt_optimizer,
    clip_grad_norm_,
    clip_grad_value_,
    sharded_modules,
)
from lightning_lockstep.sharding.layout import gather_whole

_CANNOT_BE_SHARDED = {
    "StochasticWeightAveraging": "Use the WeightAveraging callback, which averages shards.",
    "ModelPruning": "Prune under strategy='ddp', or prune a model loaded from the checkpoint.",
    "ServableModuleValidator": "Validate a model loaded from the checkpoint, on one device.",
}


class _Trainer(Strategy):
    model: Any
    lightning_module: Any
    _patches: Patches | None = None
    _parts: tuple[Parallel, ...] = ()
    _run_failed = _samples_alone = False

    def setup_environment(self) -> None:
        self._run_failed = False
        super().setup_environment()
        self._patches = Patches()
        if self.lightning_module is not None:
            lightning_compat.guard_loops(
                self.lightning_module.trainer, self._safeguards, self._patches, self._sync_buffers
            )

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self._parts = tuple(parallel_parts(self.model))
        assert self._patches is not None
        if self._safeguards.match_logs and self.world_size > 1:
            lightning_compat.guard_metrics(self.lightning_module, self._patches)

    @property
    def distributed_sampler_kwargs(self) -> Any:
        return {"num_replicas": 1, "rank": 0} if self._samples_alone else super().distributed_sampler_kwargs

    @contextlib.contextmanager
    def _sampling_alone(self) -> Iterator[None]:
        self._samples_alone = True
        try:
            yield
        finally:
            self._samples_alone = False

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._all_reduce(tensor, group, reduce_op, super().reduce)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def closure_then_sync() -> Any:
            loss = closure()
            self._sync_gradients(optimizer)
            if isinstance(optimizer, LBFGS) and isinstance(loss, Tensor):  # it chooses its steps by the loss
                return self.reduce(loss.detach().clone())
            return loss

        return super().optimizer_step(optimizer, closure_then_sync, model, **kwargs)

    def _sync_gradients(self, optimizer: Optimizer) -> None:
        """Never step on gradients that only this rank has."""
        for part in self._parts:
            part.refuse_newcomers(parameter for group in optimizer.param_groups for parameter in group["params"])
            if part.unsynced_parameters():
                part.sync_gradients()

    def _skip_backward(self) -> None:
        """The ranks have agreed to drop the forward pass that they just made."""

    def on_exception(self, exception: BaseException) -> None:
        self._run_failed = True
        self._announce(exception)
        super().on_exception(exception)

    def teardown(self) -> None:
        if self._patches is not None:
            self._patches.undo()
            self._patches = None
            if not self._run_failed and existing_world() is not None:
                self._finish_run()
        self._parts = ()
        super().teardown()

    def _finish_run(self) -> None:
        # No rank may report success while another can still fail.
        self._meet("ending the run")
        self._sync_buffers()

    def _sync_buffers(self) -> None:
        if self._safeguards.sync_buffers:
            for part in self._parts:
                part.sync_buffers()


class TrainerDDP(Replicated, _Trainer, TrainerCheckpoints):
    def _setup_model(self, model: nn.Module) -> Any:
        return self.wrap_module(model)

    def setup(self, trainer: Any) -> None:
        if trainer.state.fn != "fit":
            self._check_module(self.model)
        super().setup(trainer)

    def _wrapper_defaults(self, module: nn.Module) -> dict[str, Any]:
        # A loop of the user's own may keep one backward pass's gradients while it runs another.
        return {"gradient_as_bucket_view": module.automatic_optimization}

    def _prepare_model_for_loading(self) -> None:
        """A whole model takes a checkpoint as it is."""

    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        if isinstance(self.model, ReplicatedModule):
            self.model.before_backward(closure_loss)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        output = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._torch_hook.after_optimizer_step(optimizer)
        return output

    def teardown(self) -> None:
        wrapper = self.model
        super().teardown()
        if isinstance(wrapper, ReplicatedModule):
            wrapper.close()


class TrainerFSDP(Sharded, _Trainer, TrainerCheckpoints):
    _is_sharded = False

    def setup_environment(self) -> None:
        trainer = self.lightning_module.trainer
        for callback in trainer.callbacks:
            for cls in type(callback).__mro__:
                if cls.__name__ in _CANNOT_BE_SHARDED:
                    raise ValueError(
                        f"{cls.__name__} cannot work on a sharded model. {_CANNOT_BE_SHARDED[cls.__name__]}"
                    )
        super().setup_environment()
        assert self._mesh is not None and self._patches is not None
        lightning_compat.set_device_mesh(self.lightning_module, self._mesh.whole)
        self._is_sharded = False
        # Weight averaging copies the model in `setup`. Later, it copies shards.
        self._late_setups: list[Callable[[], None]] = []
        for callback in trainer.callbacks:
            if any(cls.__name__ == "WeightAveraging" for cls in type(callback).__mro__):
                self._patches.wrap(callback, "setup", self._postpone)
        self._patches.wrap(self.precision_plugin, "clip_grad_by_norm", partial(self._clip, clip_grad_norm_))
        self._patches.wrap(self.precision_plugin, "clip_grad_by_value", partial(self._clip, clip_grad_value_))

    def setup(self, trainer: Any) -> None:
        self._prepare_model_for_loading()
        with lightning_compat.model_already_set_up(self):
            super().setup(trainer)
        for optimizer in self.optimizers:
            adopt_optimizer(optimizer)

    def _prepare_model_for_loading(self) -> None:
        """Shard, once a run: before a checkpoint is loaded if there is one, so that no rank needs all of it."""
        if self._is_sharded or self._patches is None:
            return
        self._is_sharded = True
        module = self.lightning_module
        if module not in sharded_modules(module):
            self._convert_batchnorm(module)
            self.precision_plugin.convert_module(module)
        self.model = self.wrap_module(module)
        lightning_compat.set_device(self.namespace, module, self.root_device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*WeightAveraging doesn't support sharding")
            for late_setup in self._late_setups:
                late_setup()
        self._late_setups = []

    def _convert_batchnorm(self, module: nn.Module) -> None:
        layer_sync = lightning_compat.layer_sync(self)
        if layer_sync is None:
            return
        if any(isinstance(m, torch_compat.BatchNorm) for unit in sharded_modules(module) for m in unit.modules()):
            unconverted = [m for m in module.modules() if isinstance(m, torch_compat.BatchNorm)]
            if all(isinstance(m, nn.SyncBatchNorm) for m in unconverted):
                return
            raise ValueError(
                "sync_batchnorm=True cannot convert layers that are already sharded. Call "
                "torch.nn.SyncBatchNorm.convert_sync_batchnorm on the model before you shard it."
            )
        layer_sync.apply(module)

    def _skip_backward(self) -> None:
        for part in self._parts:
            assert isinstance(part, ShardedModel)
            part.forget_pass()

    def _splits_root(self, module: nn.Module) -> bool:
        return not getattr(module, "automatic_optimization", True)

    def _postpone(self, setup: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._late_setups.append(partial(setup, *args, **kwargs))

    def _clip(self, clip: Callable[..., Any], stock: Any, optimizer: Optimizer, limit: float) -> None:
        clip(self.precision_plugin.main_params(optimizer), limit)

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return self._init_context(empty_init, self.precision_plugin.tensor_init_context())

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self._parts:
                stack.enter_context(part.no_sync())
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self.lightning_module.automatic_optimization:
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
        with precision:
            return lightning_compat.call_as_forward(self.model, self.lightning_module, step, args, kwargs)

    def teardown(self) -> None:
        self._skip_backward()
        returns_weights = self._start_method != "popen" and self._patches is not None and not self._run_failed
        with lightning_compat.model_stays_in_place(self):
            super().teardown()
        if returns_weights and self.lightning_module.trainer.state.fn == "fit":
            # The launcher hands `state_dict()` to the parent process. This process ends right after.
            self.lightning_module.register_state_dict_post_hook(partial(_gather_state, self.local_rank == 0))


def _gather_state(keep: bool, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    meet("returning the weights to the parent process")
    for name, value in state.items():
        if isinstance(value, DTensor):
            whole = gather_whole(value)
            state[name] = whole.cpu() if keep else None
