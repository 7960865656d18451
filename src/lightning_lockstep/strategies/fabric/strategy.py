"""The strategies as Fabric calls them. They hand most calls on, to a run, a way to parallelise and checkpoints."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_lockstep.checkpoint import saving
from lightning_lockstep.checkpoint.state.modules import load_module_state, module_state, whole_state
from lightning_lockstep.comm import CommStats
from lightning_lockstep.comm.backend import choose_backend
from lightning_lockstep.data.position import ResumableLoader, is_stateful
from lightning_lockstep.patches import Patches
from lightning_lockstep.planner.first_batch import largest_of_first_batches
from lightning_lockstep.planner.step import Arguments
from lightning_lockstep.sharding.clipping import clip_grad_norm_, clip_grad_value_
from lightning_lockstep.sharding.compilation import compile_blocks
from lightning_lockstep.sharding.model import ShardedModel, sharded_models
from lightning_lockstep.sharding.optimizers import adopt_optimizer
from lightning_lockstep.strategies import collectives
from lightning_lockstep.strategies import ddp as replicated
from lightning_lockstep.strategies import lightning_compat as lightning_setup
from lightning_lockstep.strategies.contract import Namespace
from lightning_lockstep.strategies.fabric.checkpoints import FabricCheckpoints
from lightning_lockstep.strategies.fsdp import (
    MIXED_PRECISION_CONFIG,
    PLAN,
    STATE_DICT_TYPE,
    Sharding,
    init_context,
    init_fsdp,
)
from lightning_lockstep.strategies.models import (
    Parallel,
    no_sync,
    parallel_parts,
    sharing_muons_work,
    sync_left_over_gradients,
    unwrap,
)
from lightning_lockstep.strategies.options import Settings, with_positions
from lightning_lockstep.strategies.planning.choosing import Training, explain_out_of_memory
from lightning_lockstep.strategies.processes import prepare_launch
from lightning_lockstep.strategies.run import Run
from lightning_lockstep.strategies.trainer.samplers import split_fabrics_loaders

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
    _call: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # the arguments of this step's last forward pass

    def _assemble(self, settings: Settings, lightning_arguments: dict[str, Any]) -> None:
        super().__init__(**lightning_arguments)
        self.comm_stats, self._run = CommStats(), Run(settings)
        self._checkpoints = FabricCheckpoints(self, self._run)
        self._backward_sync_control: Any = _SyncControl(isinstance(self, FabricFSDP))
        self._parts: list[weakref.ref[Parallel]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []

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
        if self._start_method == "popen":  # other ranks end with their function
            lightning_setup.after_launched_function(self._launcher, self._end_run)

    def _end_run(self, exception: BaseException | None) -> None:
        try:
            if exception is not None:
                self._run.report(exception)
            # The writer has logged its error, which must not hide the one that ends the run.
            with contextlib.suppress(Exception) if exception else contextlib.nullcontext():
                saving.finish_saving()
        finally:
            self._run.end()

    def setup_environment(self) -> None:
        context = self._run.start(self, super().setup_environment, self._live_parts, self._live_optimizers)
        self._run.undo_reseeding()
        # Fabric refuses a bare `loss.backward()` under a strategy that it sees override this method.
        self._run.patches.wrap(self, "backward", self._backward)
        self._run.patches.wrap(self.precision, "convert_input", self._before_forward)
        self._run.patches.wrap(self.precision, "forward_context", self._forward_context)
        if (fabric := lightning_setup.calling_fabric(self)) is not None and self._run.numerics is not None:
            split_fabrics_loaders(fabric, context, self._run.numerics.audit, self._run.patches, self._note_loader)

    def wrap_module(self, module: nn.Module) -> nn.Module:
        raise NotImplementedError

    def setup_module(self, module: nn.Module) -> Any:
        wrapped = self.wrap_module(module)
        self._parts += map(weakref.ref, parallel_parts(wrapped))
        self._run.compare_seeds()
        return wrapped

    def teardown(self) -> None:
        super().teardown()
        self._end_run(sys.exc_info()[1])

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._optimizers.append(weakref.ref(optimizer))
        return optimizer

    def _live_optimizers(self) -> list[Optimizer]:
        return list(dict.fromkeys(each for reference in self._optimizers if (each := reference()) is not None))

    def _before_forward(self, convert_input: Callable[[Any], Any], data: Any) -> Any:
        self._run.take_own_seed()
        if torch.is_grad_enabled() and type(data) is tuple and list(map(type, data)) == [tuple, dict]:
            self._call = data
        return convert_input(data)

    @contextlib.contextmanager
    def _forward_context(self, stock: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        with self._explaining_memory(), stock():
            yield

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if len(parts := self._live_parts()) == 1 and self._call is not None:  # or we cannot tell whose call it was
                module = parts[0].root if isinstance(parts[0], ShardedModel) else parts[0].module
                call = Arguments(args=self._call[0], kwargs=self._call[1])
                explain_out_of_memory(
                    error, Training(module, self.precision, lambda: call, self._live_optimizers()), self._run
                )
            raise

    def _note_loader(self, loader: Any) -> None:
        """Only the planner has a use for it."""

    def _backward(self, stock: Callable[..., None], tensor: Tensor, module: Any, *args: Any, **kwargs: Any) -> None:
        with self._explaining_memory(), self._run.backward(tensor, args, kwargs):
            stock(tensor, module, *args, **kwargs)

    def _before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._sync_gradients(optimizer)
        self._run.before_update(optimizer)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        self._before_optimizer_step(optimizer)
        with self._explaining_memory():
            output = super().optimizer_step(optimizer, **kwargs)
        self._call = None
        self._checkpoints.after_optimizer_step(optimizer)
        return output

    def _sync_gradients(self, optimizer: Optimizer) -> None:
        sync_left_over_gradients(self._live_parts(), optimizer, only_its_own=True)

    def _live_parts(self) -> list[Parallel]:
        parts = (reference() for reference in self._parts)
        return [part for part in parts if part is not None and not (isinstance(part, ShardedModel) and part.has_ended)]

    def _parameters_to_clip(self, optimizer: Optimizer) -> list[Tensor]:
        self._sync_gradients(optimizer)
        self.precision.unscale_gradients(optimizer)
        return list(self.precision.main_params(optimizer))

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_value_(self._parameters_to_clip(optimizer), clip_val)

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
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
        return ResumableLoader(loader, self.root_device, self._run.note_batch) if needs_state else loader

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """Whole tensors under the original keys. For a sharded module, every rank must call it."""
        return whole_state(module_state(unwrap(module)))

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        load_module_state(unwrap(module), state_dict, strict)

    def save_checkpoint(
        self, path: saving.Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        is_own = lightning_setup.overrides(self, FabricStrategy, "get_module_state_dict")
        self._checkpoints.save(path, state, storage_options, filter, self.get_module_state_dict if is_own else None)

    def load_checkpoint(
        self, path: saving.Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        rest = self._checkpoints.load(path, state, strict, weights_only)
        if self._live_parts():  # at another world size the ranks may have got one random state
            self._run.compare_seeds()
        return rest

    def remove_checkpoint(self, filepath: saving.Path) -> None:
        self._checkpoints.remove(filepath)

    def wait_for_saves(self) -> None:
        """Return when the saves that `async_save` began are on disk. If one failed, this raises on every rank."""
        saving.wait_for_saves()


class FabricDDP(FabricStrategy):
    __init__ = with_positions(
        replicated.init_ddp,
        "accelerator parallel_devices cluster_environment checkpoint_io precision process_group_backend timeout "
        "start_method",
    )
    __getstate__ = replicated.picklable_state
    _compile_units: bool | dict[str, Any]

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Replicate a module, and return what is to be called in its place. Override it to do more."""
        options = {"device_ids": self._determine_ddp_device_ids(), **self._ddp_kwargs}
        wrapper = replicated.replicate(module, self._run, self.precision, options)
        replicated.register_torch_hook(wrapper, replicated.torch_hook_of(self), self._run.context)
        return wrapper

    def setup_module(self, module: nn.Module) -> Any:
        compile_blocks(module, self._compile_units)
        return super().setup_module(module)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A subclass's `setup_module` may build torch's wrapper itself, and Fabric calls nothing of ours after it."""
        super().__init_subclass__(**kwargs)
        if (own := vars(cls).get("setup_module")) is not None:

            @functools.wraps(own)
            def setup_module(self: FabricDDP, module: nn.Module) -> Any:
                compile_blocks(module, self._compile_units)
                model = own(self, module)
                replicated.compress_in_own_wrappers(model, self._run, self.precision)
                return model

            cls.setup_module = setup_module  # type: ignore[method-assign]

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        with sharing_muons_work(self._live_parts(), optimizer):
            output = super().optimizer_step(optimizer, **kwargs)
        replicated.torch_hook_of(self).after_optimizer_step(optimizer, self._run.context)
        return output

    def clip_gradients_norm(self, module: nn.Module, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        self._sync_gradients(optimizer)
        return super().clip_gradients_norm(module, optimizer, *args, **kwargs)


class FabricFSDP(FabricStrategy):
    __init__ = with_positions(
        init_fsdp,
        "accelerator parallel_devices cluster_environment precision process_group_backend timeout cpu_offload "
        "mixed_precision auto_wrap_policy activation_checkpointing activation_checkpointing_policy sharding_strategy "
        "state_dict_type device_mesh",
    )
    _sharding: Sharding
    _state_dict_type, mixed_precision_config, plan = STATE_DICT_TYPE, MIXED_PRECISION_CONFIG, PLAN
    _coming_optimizers: Sequence[Optimizer] = ()
    _first_loader: Any = None
    _fsdp_kwargs = property(lambda self: self.kwargs, lambda self, value: setattr(self, "kwargs", value))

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

    def _note_loader(self, loader: Any) -> None:
        if self._sharding.plans and self._first_loader is None:
            self._run.patches.set(self, "_first_loader", loader)

    def _read_batch(self) -> Any:
        if self._first_loader is None:
            raise LookupError("setup_dataloaders was not called before the model's set-up")
        return largest_of_first_batches(self._first_loader)

    def setup_environment(self) -> None:
        self._sharding.check()
        super().setup_environment()
        self._sharding.add_mesh()

    def module_sharded_context(self) -> AbstractContextManager[None]:
        return self._sharding.wrapping()

    def module_to_device(self, module: nn.Module) -> None:
        """Sharding moves a module, one unit at a time."""

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with init_context(empty_init, self.precision.module_init_context()), self.module_sharded_context():
            yield

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        adopt_optimizer(optimizer)
        return super().setup_optimizer(optimizer)

    def _before_optimizer_step(self, optimizer: Optimizer) -> None:
        adopt_optimizer(optimizer)
        super()._before_optimizer_step(optimizer)
        if self._run.settings.safeguards.match_calls:
            # A rank that is still evaluating gets the shards before they change.
            self._run.context.control.sync("an optimizer step")

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(optimizer, **kwargs)
        self._run.context.control.forgive_edits()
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
