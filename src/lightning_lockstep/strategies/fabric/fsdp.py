"""What Fabric's FSDP strategy adds to `FabricStrategy`."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_lockstep.control import Hooks, Phase
from lightning_lockstep.patches import Patches
from lightning_lockstep.planner.first_batch import largest_of_first_batches
from lightning_lockstep.sharding.clipping import clip_grad_norm_
from lightning_lockstep.sharding.optimizers import adopt_optimizer
from lightning_lockstep.strategies.fabric.strategy import FabricStrategy
from lightning_lockstep.strategies.fsdp import ShardedStrategy
from lightning_lockstep.strategies.options import with_positions
from lightning_lockstep.strategies.planning.choosing import Training


class FabricFSDP(ShardedStrategy, FabricStrategy):
    __init__ = with_positions(
        ShardedStrategy.__init__,
        "accelerator parallel_devices cluster_environment precision process_group_backend timeout cpu_offload "
        "mixed_precision auto_wrap_policy activation_checkpointing activation_checkpointing_policy sharding_strategy "
        "state_dict_type device_mesh",
    )
    _coming_optimizers: Sequence[Optimizer] = ()
    _first_loader: DataLoader[Any] | None = None

    @property
    def _fsdp_kwargs(self) -> dict[str, Any]:
        """Fabric's name for `kwargs`."""
        return self.kwargs

    @_fsdp_kwargs.setter
    def _fsdp_kwargs(self, value: dict[str, Any]) -> None:
        self.kwargs = value

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Shard a module in place, and return it. Override it to do more."""
        return self._sharding.wrap(module)

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *args: Any, **kwargs: Any
    ) -> Any:
        with Patches() as patches:
            patches.set(self, "_coming_optimizers", optimizers)
            return super().setup_module_and_optimizers(module, optimizers, *args, **kwargs)

    def setup_module(self, module: nn.Module) -> Any:
        self._sharding.plan(Training(module, self.precision, self._read_batch, self._coming_optimizers))
        return super().setup_module(module)

    def _note_loader(self, loader: DataLoader[Any]) -> None:
        if self._sharding.plans and self._first_loader is None:
            self._run.patches.set(self, "_first_loader", loader)

    def _read_batch(self) -> object:
        if self._first_loader is None:
            raise LookupError("setup_dataloaders was not called before the model's set-up")
        return largest_of_first_batches(self._first_loader)

    def setup_environment(self) -> None:
        options = self._sharding.read_options()
        self._sharding.check(options)
        super().setup_environment()
        self._sharding.divide_ranks(options)

    def module_sharded_context(self) -> AbstractContextManager[None]:
        return self._sharding.wrapping()

    def module_to_device(self, module: nn.Module) -> None:
        """Sharding moves a module, one unit at a time."""

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with self._sharding.building(empty_init, self.precision.module_init_context()), self.module_sharded_context():
            yield

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        adopt_optimizer(optimizer)
        return super().setup_optimizer(optimizer)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        adopt_optimizer(optimizer)  # it may have been set up before its model, and adoption replaces its `step`
        return super().optimizer_step(optimizer, **kwargs)

    def _update(self, optimizer: Any, **kwargs: Any) -> Any:
        if not self._run.options.safeguards.match_calls:
            return super()._update(optimizer, **kwargs)
        control = self._run.context.control
        control.sync("an optimizer step")  # a rank that is still evaluating gets the shards before they change
        control.enter(Phase.UPDATE, Hooks.ANYWHERE if kwargs.get("closure") else Hooks.NONE)
        try:
            return super()._update(optimizer, **kwargs)
        finally:
            control.enter(Phase.USER_CODE)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        parameters = self._parameters_to_clip(optimizer)
        return clip_grad_norm_(self._run.context, parameters, max_norm, norm_type, error_if_nonfinite)
