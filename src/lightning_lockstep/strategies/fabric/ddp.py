"""What Fabric's DDP strategy adds to `FabricStrategy`."""

import functools
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_lockstep.strategies import ddp
from lightning_lockstep.strategies.ddp import ReplicatedStrategy
from lightning_lockstep.strategies.fabric.strategy import FabricStrategy
from lightning_lockstep.strategies.models import (
    dividing_muons_work,
)
from lightning_lockstep.strategies.options import with_positions


class FabricDDP(ReplicatedStrategy, FabricStrategy):
    __init__ = with_positions(
        ReplicatedStrategy.__init__,
        "accelerator parallel_devices cluster_environment checkpoint_io precision process_group_backend timeout "
        "start_method",
    )

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Replicate a module, and return what is to be called in its place. Override it to do more."""
        options = {"device_ids": self._determine_ddp_device_ids(), **self._ddp_kwargs}
        wrapper = ddp.replicate(module, self._run, self.precision, options)
        ddp.register_torch_hook(wrapper, self._read_torch_hook(), self._run.context)
        return wrapper

    def setup_module(self, module: nn.Module) -> Any:
        self._prepare_blocks(module)
        return super().setup_module(module)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A subclass's `setup_module` may build torch's wrapper itself, and Fabric calls nothing of ours after it."""
        super().__init_subclass__(**kwargs)
        own = vars(cls).get("setup_module")
        if own is not None:

            @functools.wraps(own)
            def setup_module(self: FabricDDP, module: nn.Module) -> Any:
                self._prepare_blocks(module)
                model = own(self, module)
                ddp.compress_in_own_wrappers(model, self._run, self.precision)
                return model

            cls.setup_module = setup_module  # type: ignore[method-assign]

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        with dividing_muons_work(self._live_models(), optimizer):
            output = super().optimizer_step(optimizer, **kwargs)
        self._read_torch_hook().after_optimizer_step(optimizer, self._run.context)
        return output

    def clip_gradients_norm(self, module: nn.Module, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        self._sync_gradients(optimizer)
        return super().clip_gradients_norm(module, optimizer, *args, **kwargs)
