"""The strategies as Fabric calls them."""

import contextlib
import weakref
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_lockstep.adapters.base import Strategy
from lightning_lockstep.adapters.fabric_checkpoints import FabricCheckpoints
from lightning_lockstep.adapters.modules import Parallel, no_sync, parallel_parts
from lightning_lockstep.adapters.replicated import Replicated
from lightning_lockstep.adapters.sharded import Sharded
from lightning_lockstep.sharding import adopt_optimizer, clip_grad_norm_, clip_grad_value_, sharded_models


class _DDPSyncControl:
    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        if not enabled:
            return contextlib.nullcontext()
        if not isinstance(module, DistributedDataParallel):
            raise TypeError(
                "Blocking backward sync is only possible if the module passed to `no_backward_sync` is wrapped in "
                f"`DistributedDataParallel`. Got: {type(module).__name__}. Pass what `fabric.setup` returned."
            )
        return module.no_sync()


class _FSDPSyncControl:
    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        if enabled and not sharded_models(module):
            raise TypeError(
                "Blocking backward sync is only possible if the module passed to `no_backward_sync` is sharded. "
                f"Got: {type(module).__name__}. Pass what `fabric.setup` returned."
            )
        return no_sync(module) if enabled else contextlib.nullcontext()


class _Fabric(Strategy):
    _sync_control: type

    def _init_lockstep(self, **arguments: Any) -> None:
        super()._init_lockstep(**arguments)
        self._backward_sync_control = self._sync_control()
        self._parts: list[weakref.ref[Parallel]] = []

    def setup_module(self, module: nn.Module) -> Any:
        wrapped = self.wrap_module(module)
        self._parts += map(weakref.ref, parallel_parts(wrapped))
        return wrapped

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._all_reduce(tensor, group, reduce_op, super().all_reduce)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._sync_gradients(optimizer)
        return super().optimizer_step(optimizer, **kwargs)

    def _sync_gradients(self, optimizer: Optimizer) -> None:
        """Never step on gradients that only this rank has."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for part in filter(None, (reference() for reference in self._parts)):
            part.refuse_newcomers(parameters)
            unsynced = {id(parameter) for parameter in part.unsynced_parameters()}
            if unsynced and any(id(parameter) in unsynced for parameter in parameters):
                part.sync_gradients()

    def _parameters_to_clip(self, optimizer: Optimizer) -> list[Tensor]:
        self._sync_gradients(optimizer)
        self.precision.unscale_gradients(optimizer)
        return list(self.precision.main_params(optimizer))

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_value_(self._parameters_to_clip(optimizer), clip_val)


class FabricDDP(Replicated, _Fabric, FabricCheckpoints):
    _sync_control = _DDPSyncControl

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(optimizer, **kwargs)
        self._torch_hook.after_optimizer_step(optimizer)
        return output

    def clip_gradients_norm(self, module: nn.Module, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        self._sync_gradients(optimizer)
        return super().clip_gradients_norm(module, optimizer, *args, **kwargs)


class FabricFSDP(Sharded, _Fabric, FabricCheckpoints):
    _sync_control = _FSDPSyncControl

    def module_to_device(self, module: nn.Module) -> None:
        """Sharding moves a module, one unit at a time."""

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        return self._init_context(empty_init, self.precision.module_init_context())

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        adopt_optimizer(optimizer)
        return optimizer

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        # A rank that is still evaluating gets this rank's shards before they change.
        self._meet("an optimizer step")
        adopt_optimizer(optimizer)
        return super().optimizer_step(optimizer, **kwargs)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        adopt_optimizer(optimizer)
        return clip_grad_norm_(self._parameters_to_clip(optimizer), max_norm, norm_type, error_if_nonfinite)
