"""What the Trainer's DDP strategy adds to `TrainerStrategy`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lockstep.replication.batchnorm.calls import norm_calls
from lightning_lockstep.replication.wrapper import ReplicatedModule
from lightning_lockstep.sharding.plain import make_plain
from lightning_lockstep.strategies import ddp
from lightning_lockstep.strategies.ddp import ReplicatedStrategy
from lightning_lockstep.strategies.models import dividing_muons_work
from lightning_lockstep.strategies.trainer.strategy import TrainerStrategy

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrainerDDP(ReplicatedStrategy, TrainerStrategy):
    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Replicate a module, and return what is to be called in its place. Override it to do more."""
        # A loop of the user's own may keep one backward pass's gradients while it runs another.
        options: dict[str, Any] = {"gradient_as_bucket_view": self._module.automatic_optimization}
        options |= {"device_ids": self.determine_ddp_device_ids(), **self._ddp_kwargs}
        return ddp.replicate(module, self._run, self.precision_plugin, options)

    def _setup_model(self, model: nn.Module) -> Any:
        return self.wrap_module(model)

    def _register_ddp_hooks(self) -> None:
        """Lightning's does so only on CUDA."""
        assert self.model is not None
        ddp.register_torch_hook(self.model, self._torch_hook, self._run.context)

    def _enable_model_averaging(self) -> None:
        """`optimizer_step` sees to it."""

    def setup(self, trainer: "Trainer") -> None:
        self._torch_hook = self._read_torch_hook()
        if trainer.state.fn != "fit" and self.model is not None:
            ddp.check_replicable(self.model, self._run.context, self._ddp_kwargs)
        super().setup(trainer)
        for block in self._prepare_blocks(self._module):
            self._run.patches.callback(make_plain, block)
        self._change_layers(trainer)
        if trainer.state.fn == "fit" and self.model is not None:  # an own `configure_ddp` may have left these out
            if not self._has_own("_register_ddp_hooks"):
                self._register_ddp_hooks()
            ddp.compress_in_own_wrappers(self.model, self._run, self.precision_plugin)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with norm_calls(self._run.context).in_step("training_step"):
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with norm_calls(self._run.context).in_step("validation_step"):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with norm_calls(self._run.context).in_step("test_step"):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with norm_calls(self._run.context).in_step("predict_step"):
            return super().predict_step(*args, **kwargs)

    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        if isinstance(self.model, ReplicatedModule):
            self.model.before_backward(closure_loss)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        with dividing_muons_work(self._models, optimizer):
            output = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._torch_hook.after_optimizer_step(optimizer, self._run.context)
        return output

    def _release_model(self, lightnings_teardown: Callable[[], None]) -> None:
        for model in self._models:
            model.usage.close()
        vars(self).pop("_torch_hook", None)
        lightnings_teardown()
