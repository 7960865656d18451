"""The strategies as Fabric calls them. They hand most calls on, to a run, a way to parallelise and checkpoints."""

import contextlib
import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, cast

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_lockstep.adapters import collectives
from lightning_lockstep.adapters.fabric_checkpoints import FabricCheckpoints
from lightning_lockstep.adapters.lightning_compat.contract import Namespace
from lightning_lockstep.adapters.modules import Parallel, no_sync, parallel_parts, sync_left_over_gradients, unwrap
from lightning_lockstep.adapters.processes import keep_users_threads
from lightning_lockstep.adapters.replicated import Replication, init_ddp
from lightning_lockstep.adapters.run import Run, Settings
from lightning_lockstep.adapters.sharded import Sharding, init_context, init_fsdp
from lightning_lockstep.checkpoint import saving
from lightning_lockstep.checkpoint.state.loaders import ResumableLoader, is_stateful
from lightning_lockstep.checkpoint.state.modules import load_module_state, whole_module_state
from lightning_lockstep.comm import CommStats
from lightning_lockstep.comm.backend import choose_backend
from lightning_lockstep.sharding.model import sharded_models
from lightning_lockstep.sharding.optimizers import adopt_optimizer, clip_grad_norm_, clip_grad_value_

if TYPE_CHECKING:
    from lightning.fabric.strategies.ddp import DDPStrategy as _Lightning
else:
    _Lightning = object  # each namespace module adds its own


class _SyncControl:
    def __init__(self, is_sharded: bool) -> None:
        self._is_sharded = is_sharded

    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        if not enabled:
            return contextlib.nullcontext()
        if self._is_sharded and sharded_models(module):
            return no_sync(module)
        if not self._is_sharded and isinstance(module, DistributedDataParallel):
            return cast(AbstractContextManager[Any], module.no_sync())
        wanted = "sharded" if self._is_sharded else "wrapped in `DistributedDataParallel`"
        raise TypeError(
            f"Blocking backward sync is only possible if the module passed to `no_backward_sync` is {wanted}. "
            f"Got: {type(module).__name__}. Pass what `fabric.setup` returned."
        )


class FabricStrategy(_Lightning):
    namespace: ClassVar[Namespace]

    def _assemble(self, settings: Settings, lightning_arguments: dict[str, Any]) -> None:
        super().__init__(**lightning_arguments)
        self.comm_stats, self._run = CommStats(), Run(settings)
        self._checkpoints = FabricCheckpoints(self, self._run)
        self._backward_sync_control: Any = _SyncControl(isinstance(self, FabricFSDP))
        self._parts: list[weakref.ref[Parallel]] = []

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

    def setup_environment(self) -> None:
        self._run.start(self, super().setup_environment)

    def wrap_module(self, module: nn.Module) -> nn.Module:
        raise NotImplementedError

    def setup_module(self, module: nn.Module) -> Any:
        wrapped = self.wrap_module(module)
        self._parts += map(weakref.ref, parallel_parts(wrapped))
        return wrapped

    def teardown(self) -> None:
        super().teardown()
        if self._run.started is not None:
            self._run.started.control.stop_watchdog()

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._sync_gradients(optimizer)
        output = super().optimizer_step(optimizer, **kwargs)
        self._checkpoints.after_optimizer_step(optimizer)
        return output

    def _sync_gradients(self, optimizer: Optimizer) -> None:
        sync_left_over_gradients(filter(None, (part() for part in self._parts)), optimizer, only_its_own=True)

    def _parameters_to_clip(self, optimizer: Optimizer) -> list[Tensor]:
        self._sync_gradients(optimizer)
        self.precision.unscale_gradients(optimizer)
        return list(self.precision.main_params(optimizer))

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_value_(self._parameters_to_clip(optimizer), clip_val)

    def barrier(self, name: str | None = None) -> None:
        collectives.barrier(self._run, name, super().barrier)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return collectives.broadcast(self._run, obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return collectives.all_gather(self._run, tensor, group, sync_grads, super().all_gather)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return collectives.all_reduce(self._run, tensor, group, reduce_op, super().all_reduce)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return collectives.decide(self._run, decision, all)

    def process_dataloader(self, dataloader: DataLoader[Any]) -> Any:
        loader = super().process_dataloader(dataloader)
        needs_state = self._run.settings.safeguards.exact_resume and not is_stateful(loader)
        return ResumableLoader(loader, self.root_device) if needs_state else loader

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """Whole tensors under the original keys. For a sharded module, every rank must call it."""
        return whole_module_state(unwrap(module))

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        load_module_state(unwrap(module), state_dict, strict)

    def save_checkpoint(
        self, path: saving.Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        self._checkpoints.save(path, state, storage_options, filter)

    def load_checkpoint(
        self, path: saving.Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return self._checkpoints.load(path, state, strict, weights_only)

    def remove_checkpoint(self, filepath: saving.Path) -> None:
        self._checkpoints.remove(filepath)

    def wait_for_saves(self) -> None:
        """Return when the saves that `async_save` began are on disk. If one failed, this raises on every rank."""
        saving.wait_for_saves()


class FabricDDP(FabricStrategy):
    __init__ = init_ddp
    _replication: Replication

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Replicate a module, and return what is to be called in its place. Override it to do more."""
        return self._replication.wrap(module, self._run, self.precision, self._ddp_kwargs)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(optimizer, **kwargs)
        self._replication.torch_hook.after_optimizer_step(optimizer, self._run.context)
        return output

    def clip_gradients_norm(self, module: nn.Module, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        self._sync_gradients(optimizer)
        return super().clip_gradients_norm(module, optimizer, *args, **kwargs)


class FabricFSDP(FabricStrategy):
    __init__ = init_fsdp
    _sharding: Sharding

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Shard a module in place, and return it. Override it to do more."""
        return self._sharding.wrap(module, self._run, self.precision)

    def setup_environment(self) -> None:
        self._sharding.check(self.precision, self.num_nodes, self.num_processes)
        super().setup_environment()
        self._sharding.add_mesh(self._run, self.num_processes)

    def module_to_device(self, module: nn.Module) -> None:
        """Sharding moves a module, one unit at a time."""

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        return init_context(empty_init, self.precision.module_init_context())

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        adopt_optimizer(optimizer)
        return optimizer

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        control = self._run.context.control
        if self._run.settings.safeguards.match_calls:
            control.sync("an optimizer step")  # a rank that is still evaluating gets the shards before they change
        adopt_optimizer(optimizer)
        output = super().optimizer_step(optimizer, **kwargs)
        control.forgive_edits()
        return output

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        adopt_optimizer(optimizer)
        parameters = self._parameters_to_clip(optimizer)
        return clip_grad_norm_(self._run.context, parameters, max_norm, norm_type, error_if_nonfinite)
