"""The strategies as the Trainer calls them. They hand most calls on, to a run, a way to parallelise and checkpoints."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_lockstep.checkpoint import saving
from lightning_lockstep.checkpoint.state.modules import whole_state
from lightning_lockstep.comm import CommStats
from lightning_lockstep.comm.backend import choose_backend
from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies import collectives
from lightning_lockstep.strategies import lightning_compat as lightning_setup
from lightning_lockstep.strategies.contract import Namespace
from lightning_lockstep.strategies.models import Parallel, parallel_parts, sync_left_over_gradients
from lightning_lockstep.strategies.options import Settings
from lightning_lockstep.strategies.planning.choosing import Training, explain_out_of_memory
from lightning_lockstep.strategies.processes import prepare_launch
from lightning_lockstep.strategies.run import Run
from lightning_lockstep.strategies.trainer.batches import EvenBatches
from lightning_lockstep.strategies.trainer.checkpoints import TrainerCheckpoints
from lightning_lockstep.strategies.trainer.evaluation import ExactEvaluation, SyncedBuffers
from lightning_lockstep.strategies.trainer.logs import Logs
from lightning_lockstep.strategies.trainer.metrics import Metrics
from lightning_lockstep.strategies.trainer.samplers import Samplers
from lightning_lockstep.strategies.trainer.steps import Steps

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy as _Lightning
else:
    _Lightning = object  # each namespace module adds its own

log = logging.getLogger(__name__)


class TrainerStrategy(_Lightning):
    namespace: ClassVar[Namespace]

    def _assemble(self, settings: Settings, lightning_arguments: dict[str, Any]) -> None:
        super().__init__(**lightning_arguments)
        self.comm_stats, self._run = CommStats(), Run(settings)
        self._checkpoints = TrainerCheckpoints(self, self._run)
        self._installed: Patches | None = None
        self._parts: list[Parallel] = []
        self._is_failing = self._has_begun_training = False

    def __repr__(self) -> str:
        return self.namespace.describe(self)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Lightning's would take over its "ddp" names. `lockstep.register` does that, when asked."""

    def _get_process_group_backend(self) -> str:
        return choose_backend(self._process_group_backend, self.root_device)

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        prepare_launch(lightning_setup.starts_scripts(self))

    @property
    def _module(self) -> "LightningModule":
        assert self.lightning_module is not None
        return self.lightning_module

    def setup_environment(self) -> None:
        context, on = (
            self._run.start(self, super().setup_environment, lambda: self._parts, lambda: self.optimizers),
            self._run.settings.safeguards,
        )
        self._installed = installed = Patches()
        if self.lightning_module is None:
            return
        trainer, install = self._module.trainer, installed.enter_context
        numerics, self._has_begun_training = self._run.numerics, False
        assert numerics is not None
        install(Samplers(trainer, context, numerics.audit))
        if self.world_size > 1:
            logs = (
                install(Logs(trainer, context, lightning_setup.overrides(self, TrainerStrategy, "reduce")))
                if on.match_logs
                else None
            )
            install(SyncedBuffers(trainer, context, self._sync_buffers))
            if on.match_calls:
                install(ExactEvaluation(trainer, context))
            batches = install(EvenBatches(trainer, context)) if on.even_batches else None
            if logs or batches or on.skip_together or on.weigh_losses:
                install(Steps(trainer, context, batches, logs, numerics, self._forget_forward_pass))

    def setup(self, trainer: "Trainer") -> None:
        super().setup(trainer)
        assert self.model is not None and self._installed is not None
        if not self._module.automatic_optimization:
            self._installed.wrap(self.precision_plugin, "clip_gradients", self._clip_after_averaging)
        # `on_exception` would not do: under "fork" and "spawn" it runs in the parent process.
        self._installed.wrap(trainer.fit_loop, "run", self._explaining_memory)
        self._parts = parallel_parts(self.model)
        self._checkpoints.setup(trainer, self._installed)
        if self._run.settings.safeguards.match_logs and self.world_size > 1:
            self._installed.enter_context(Metrics(trainer, self._run.context))

    def _explaining_memory(self, fit: Callable[[], None]) -> None:
        try:
            return fit()
        except (RuntimeError, MemoryError) as error:
            if (batch := self._run.batch) is not None and (module := self._module).training:
                accumulation = module.trainer.accumulate_grad_batches
                training = Training(
                    module, self.precision_plugin, lambda: batch, accumulation=accumulation, is_on_device=True
                )
                explain_out_of_memory(error, training, self._run)
            raise

    def on_exception(self, exception: BaseException) -> None:
        self._is_failing = True
        self._run.report(exception)
        super().on_exception(exception)

    def teardown(self) -> None:
        is_failing, self._is_failing = self._is_failing, False
        try:
            with contextlib.ExitStack() as steps:  # last to first, and each whatever became of the others
                steps.callback(self._run.end)
                steps.callback(self._release_model, super().teardown)
                steps.callback(self._checkpoints.teardown, is_failing)
                steps.callback(self._end_together)
        except Exception:
            if not is_failing:
                raise
            log.exception("Cleaning up after an exception failed too.")  # the first one is the user's to see
        finally:
            self._parts, self._run.is_alone = [], False

    def _end_together(self) -> None:
        installed, self._installed = self._installed, None
        if installed is not None:
            installed.close()
            if not self._has_failed:
                # No rank may report success while another can still fail.
                self._run.context.announce("ending the run")
                self._sync_buffers()

    def _release_model(self, lightnings_teardown: Callable[[], None]) -> None:
        raise NotImplementedError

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

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        with self._run.backward(closure_loss, args, kwargs, self._module.trainer.accumulate_grad_batches):
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    def _clip_after_averaging(self, clip: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        sync_left_over_gradients(self._parts, optimizer, only_its_own=True)
        clip(optimizer, *args, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        def closure_then_sync() -> Any:
            loss = closure()
            sync_left_over_gradients(self._parts, optimizer)
            self._run.before_update(optimizer)
            if isinstance(optimizer, LBFGS) and isinstance(loss, Tensor) and self._run.numerics is not None:
                return self.reduce(self._run.numerics.weighed(loss))  # it chooses its steps by the loss
            return loss

        output = super().optimizer_step(optimizer, closure_then_sync, model, **kwargs)
        self._checkpoints.after_optimizer_step(optimizer, self._module)
        return output

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        collectives.barrier(self._run, name, super().barrier)
        if name == "post_setup":  # Lightning's, after the `setup` hooks
            self._run.undo_reseeding()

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
        if not self._has_begun_training:  # only now has a checkpoint's random state been restored
            self._has_begun_training = True
            self._run.compare_seeds()
        self._run.note_batch(batch)

    def on_train_end(self) -> None:
        super().on_train_end()
        if self._checkpoints.position is not None:
            self._checkpoints.position.on_train_end()
        self._run.check_drift()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Whole tensors under the original keys. For a sharded model, every rank must call it."""
        state = self._checkpoints.module_state()
        return state if lightning_setup.is_called_to_save() else whole_state(state)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """With whole tensors. For a sharded model, every rank must call it."""
        state = super().optimizer_state(optimizer)
        return state if lightning_setup.is_called_to_save() else whole_state(state)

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
