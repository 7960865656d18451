"""Every private name of torch that we touch. tests/test_torch_compat.py holds a contract for each."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp.wrap import _Policy
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

BatchNorm = nn.modules.batchnorm._BatchNorm
InstanceNorm = nn.modules.instancenorm._InstanceNorm
UNSCALE_GRADIENTS = torch._amp_foreach_non_finite_check_and_unscale_


F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, with types."""
    return cast(F, torch.compiler.disable(function))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the current backward pass ends, in the order of these calls."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def without_subclass_hooks() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context


def named_in_profiler(name: str) -> AbstractContextManager[Any]:
    """`record_function` costs as much as a meeting, even while nothing records."""
    is_recording = torch._C._autograd._profiler_enabled()
    return torch.profiler.record_function(name) if is_recording else contextlib.nullcontext()


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, at a fraction of the cost of `to_local`; any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def wrap_like(sharded: DTensor, local: Tensor) -> DTensor:
    if local.dtype == sharded._local_tensor.dtype:
        return DTensor(local, sharded._spec, requires_grad=False)
    return wrap_local(local, sharded.device_mesh, sharded.placements, sharded.shape, sharded.stride())


def wrap_local(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size, stride: tuple[int, ...]
) -> DTensor:
    """`DTensor.from_local`, except that an offloaded shard stays where it is."""
    spec = DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(shape, stride, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def norms(tensors: Sequence[Tensor], order: float) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), order)


def scale_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(list(tensors), factor)


def persistent_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in module.named_buffers():
        owner, _, attribute = name.rpartition(".")
        if attribute not in module.get_submodule(owner)._non_persistent_buffers_set:
            yield name, buffer


def ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def share_gradient_hooks(source: Tensor, target: Tensor, after_accumulation: bool = False) -> None:
    """Let the hooks that were registered on `source` run for `target`."""
    if source._backward_hooks and target._backward_hooks is not source._backward_hooks:
        target._backward_hooks = source._backward_hooks
    if after_accumulation and source._post_accumulate_grad_hooks:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def write_count(tensor: Tensor) -> int:
    return tensor._version


def hide_fsdp_from_generate(module: nn.Module) -> None:
    """Hugging Face's `generate` sees this flag and keeps ranks in step by collectives of its own, outside meetings."""
    for inner in module.modules():
        if hasattr(type(inner), "generate"):
            vars(inner).pop("_is_fsdp_managed_module", None)


def uncompiled(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def run_wrap_policy(policy: object, root: nn.Module) -> dict[nn.Module, dict[str, Any]] | None:
    """The modules that one of torch's policy objects picks, each with its overrides. None for anything else."""
    return policy._run_policy(root, set(), {}) if isinstance(policy, _Policy) else None


def full_precision_classes(mixed_precision: Any) -> tuple[type[nn.Module], ...]:
    """The classes that FSDP1's `MixedPrecision` leaves alone."""
    return tuple(mixed_precision._module_classes_to_ignore)


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """torch's wrapper, opened where we must reach into it."""

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """All that torch does here is to refuse SyncBatchNorm on CPU."""

    def arm_reducer(self) -> None:
        """Make the next backward pass reduce, as a forward pass does."""
        self.reducer._rebuild_buckets()
        self.reducer.prepare_for_backward([])

    def reduced_parameters(self) -> list[nn.Parameter]:
        parameters: list[nn.Parameter] = self._build_params_for_reducer()[0]
        return parameters


class FsdpUnit:
    """FSDP2's state of one module that `fully_shard` was applied to."""

    def __init__(self, module: nn.Module) -> None:
        assert isinstance(module, FSDPModule)
        self._state: Any = module._get_fsdp_state()
        self._group: Any = self._state._fsdp_param_group
        self._params: list[Any] = self._group.fsdp_params if self._group else []

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The sharded parameters, in the order in which the collectives lay them out."""
        return [param.sharded_param for param in self._params]

    @property
    def is_gathered(self) -> bool:
        return bool(self._group and self._group.is_unsharded)

    @property
    def needs_gather(self) -> bool:
        group = self._group
        waived = not group.unshard_in_backward and group._training_state == TrainingState.PRE_BACKWARD
        return not (group.is_unsharded or waived) and group._all_gather_result is None

    @functools.cached_property
    def is_ordinary(self) -> bool:
        """Ordinary tensors, cut by rows over one group, with nothing special asked of FSDP2."""
        group = self._group
        return not group._use_post_forward_mesh and all(
            type(param._sharded_param_data) is Tensor and param.sharded_param.placements == (Shard(0),)
            for param in self._params
        )

    @property
    def was_ever_gathered(self) -> bool:
        return hasattr(self._params[0], "_unsharded_param")

    @property
    def reshards_after_forward(self) -> bool:
        return bool(self._group and self._group._reshard_after_forward)

    @property
    def sync_settings(self) -> tuple[bool, bool, bool]:
        """Whether a backward pass reduce-scatters, all-reduces and reshards. torch has setters, but no getters."""
        return self._group.reduce_grads, self._group.all_reduce_grads, self._group.reshard_after_backward

    @property
    def touches_reduced_gradients(self) -> bool:
        """Whether FSDP2 casts a reduced gradient, or calls a hook on it, right after the collective."""
        policy = self._group.mp_policy
        casts = (policy.reduce_dtype or policy.param_dtype) not in (None, self._group._orig_dtype)
        return casts or any(param.sharded_param._post_accumulate_grad_hooks for param in self._params)

    def around(self, *, gather: Any, finish_gather: Any, reduce: Any) -> None:
        """Route three steps through functions that take the original step as their first argument."""
        for name, wrapper in (("unshard", gather), ("wait_for_unshard", finish_gather), ("post_backward", reduce)):
            setattr(self._group, name, functools.partial(wrapper, getattr(self._group, name)))

    def after_backward(self, callback: Callable[[], None]) -> None:
        """Call back when a backward pass that began at this unit has reduced the gradients of all units."""
        finish = self._state._root_post_backward_final_callback

        def finish_and_call_back() -> None:
            finish()
            callback()

        self._state._root_post_backward_final_callback = finish_and_call_back

    def finish_backward(self) -> None:
        """Reduce whatever gradients the units of this root hold, as the end of a backward pass does."""
        self._state._root_post_backward_final_callback()

    def gather_before_backward_of(self, tensors: list[Tensor]) -> None:
        """As FSDP2 does for the tensors that it finds in a unit's output."""
        for tensor in tensors:
            tensor.register_hook(self._state._pre_backward)

    def keep_gathered_after_forward(self) -> None:
        self._group.post_forward_mesh_info = None

    @property
    def awaits_backward(self) -> bool:
        return bool(self._group._training_state == TrainingState.PRE_BACKWARD)

    @property
    def gathered_parameters(self) -> list[nn.Parameter]:
        return [param._unsharded_param for param in self._params]

    def replaced_parameter(self) -> int | None:
        """The index of a parameter whose place on its module holds something else."""
        for index, param in enumerate(self._params):
            if param._module_info.module._parameters.get(param._module_info.param_name) is not param.sharded_param:
                return index
        return None

    def start_as_root(self) -> None:
        """FSDP2 would take the first unit to run for the root."""
        self._state._lazy_init()

    def show_shards(self) -> None:
        """Put the shards on the modules, but keep the gathered weights."""
        for param in self._params:
            param._setattr_on_modules(param.sharded_param)

    def show_gathered(self) -> None:
        for param in self._params:
            param.to_unsharded()

    def free_gathered(self) -> None:
        """Drop the gathered weights, and any that were fetched ahead."""
        if self._group is None:
            return
        fetched, self._group._all_gather_result = self._group._all_gather_result, None
        if fetched is not None and fetched.all_gather_event is not None:
            self._group.device_handle.current_stream().wait_event(fetched.all_gather_event)
        self._group._to_sharded()

    def forget_pass(self) -> None:
        """Leave a pass that an exception, or a skipped backward, has cut short."""
        self._state._training_state = TrainingState.IDLE
        self._state._state_ctx.iter_forward_root = None
        self._state._state_ctx.post_backward_final_callback_queued = False
        if self._group is not None:
            self._group._training_state = TrainingState.IDLE
            self._group._post_forward_indices.clear()
            self._group.comm_ctx.post_forward_order.clear()

    @contextlib.contextmanager
    def ignoring_module_parameters(self) -> Iterator[None]:
        """FSDP2 takes over whatever is on the modules at its first forward pass, and after `load_state_dict`."""
        fresh = [param for param in self._params if "reset_sharded_param" not in vars(param)]
        for param in fresh:
            param.reset_sharded_param = lambda: None
        try:
            yield
        finally:
            for param in fresh:
                del param.reset_sharded_param

    def adopt_module_parameters(self) -> None:
        """Take over the DTensors that are on the modules now."""
        for param in self._params:
            param.reset_sharded_param()

    def gather_inputs(self) -> list[Tensor]:
        """What this rank contributes to the unit's all-gather: flat, padded and cast."""
        return [param._sharded_param_data.to(param.device, param.param_dtype) for param in self._params]

    def gather_with(self, all_gather: Callable[[list[Tensor], list[Tensor]], None], ranks: int) -> None:
        """Gather straight into the weights, without FSDP2's buffer in between."""
        shards, outputs = self.gather_inputs(), []
        for param, shard in zip(self._params, shards, strict=True):
            param.init_all_gather_outputs([shard.numel()], [shard.dtype], ranks, param.device)
            param.alloc_all_gather_outputs()
            outputs.append(param.all_gather_outputs[0])
        all_gather(outputs, shards)
        for param in self._params:
            param.init_unsharded_param()
        self._group._to_unsharded()

    @property
    def reduces_plainly(self) -> bool:
        """Whether a reduction is a mean in the parameters' own dtype, on which no hook waits."""
        plain = self._group.gradient_divide_factor is None and not self.touches_reduced_gradients
        return plain and not getattr(self._group, "reduce_scatter_unused_params", False)

    def take_gradients(self) -> list[Tensor]:
        """The whole gradients that are there, flat. FSDP2 then finds nothing to reduce."""
        gradients = []
        for param in self._params:
            param.accumulate_unsharded_grad_if_needed()
            held = param.unsharded_accumulated_grad
            if (gradient := param._unsharded_param.grad if held is None else held) is not None:
                gradients.append(gradient.detach().reshape(-1))
            param.unsharded_accumulated_grad = param._unsharded_param.grad = None
        return gradients

    def padded_numels(self) -> list[int]:
        return [param.padded_sharded_param_size.numel() for param in self._params]

    def has_gradients(self) -> list[bool]:
        """Which parameters hold a gradient that has not been reduced yet."""
        return [
            param.unsharded_accumulated_grad is not None or param._unsharded_param.grad is not None
            for param in self._params
        ]

    def drop_gradient(self, index: int) -> None:
        self._params[index].unsharded_accumulated_grad = self._params[index]._unsharded_param.grad = None

    def prepare_gradients(self, wanted: Sequence[bool]) -> None:
        """Give each wanted parameter a gradient, all of one dtype.

        FSDP2 fixes its dtypes at the first forward pass, and leaves them unset for a unit that was frozen then.
        """
        params = [param for param, is_wanted in zip(self._params, wanted, strict=True) if is_wanted]
        if not params:
            return
        if len({param.orig_dtype for param in params}) > 1:
            raise RuntimeError(
                "Parameters of another dtype were unfrozen in a sharded unit, and a unit trains one dtype only. "
                "Unfreeze them before the model is set up, or give their module a unit of its own in auto_wrap_policy."
            )
        self._group._orig_dtype, self._group._reduce_dtype = params[0].orig_dtype, params[0].reduce_dtype
        dtype = params[0]._unsharded_param.dtype
        if any(param.unsharded_accumulated_grad is not None for param in params):
            dtype = params[0].reduce_dtype
            for param in params:
                param.accumulate_unsharded_grad_if_needed()
                param.to_accumulated_grad_if_needed()
        for param in params:
            if param.unsharded_accumulated_grad is None and param._unsharded_param.grad is None:
                param.unsharded_accumulated_grad = torch.zeros_like(param._unsharded_param, dtype=dtype)


def copy_without_fsdp(module: nn.Module, memo: dict[int, Any], ours: type) -> nn.Module:
    """Deep-copy a sharded unit as its original class, without FSDP2's state and without anything of type `ours`."""
    original_class = next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule))
    copied: Any = object.__new__(original_class)
    memo[id(module)] = copied
    foreign = (ours, type(FsdpUnit(module)._state))

    def is_foreign(value: object) -> bool:
        return isinstance(getattr(value, "__self__", value), foreign)

    state = getattr(module, "__getstate__", vars(module).copy)()
    state = {name: value for name, value in state.items() if not is_foreign(value)}
    for name in (STATE_KEY, REGISTRY_KEY):
        state.pop(name, None)
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        state[name] = OrderedDict((key, hook) for key, hook in state[name].items() if not is_foreign(hook))
    copied.__setstate__(copy.deepcopy(state, memo))
    for layer in copied.modules():
        for hooks in (layer._state_dict_pre_hooks, layer._load_state_dict_pre_hooks, layer._load_state_dict_post_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "hook", hook).__module__.startswith("torch.distributed.fsdp"):
                    del hooks[key]
    return cast(nn.Module, copied)
