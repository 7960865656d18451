"""The private names of autograd, tensors, modules and DDP."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp.wrap import _Policy
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils import _pytree

BatchNorm = nn.modules.batchnorm._BatchNorm
InstanceNorm = nn.modules.instancenorm._InstanceNorm
UNSCALE_GRADIENTS = torch._amp_foreach_non_finite_check_and_unscale_
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
MAX_OF_EACH = torch._foreach_max
# An optimizer calls it between its update and its hooks.
BEFORE_POST_HOOKS = "_optimizer_step_code"
# `backward` and `grad` both call it, in `torch.autograd`, with the tensors that the pass starts from.
RUN_BACKWARD = "_engine_run_backward"
CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # not in torch 2.11
COPY_EACH = torch._foreach_copy_
# Muon's step calls it for each group, to list the parameters that it then updates, their gradients and their momenta.
MUON_LISTS_GROUP = "_init_group"
ZEROING = (Tensor.zero_, torch.zero_, torch._foreach_zero_)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, with types."""
    return cast(F, torch.compiler.disable(function))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def retains_graph() -> bool:
    """Of the current backward pass."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the current backward pass ends, in the order of these calls."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a sparse tensor, as they are. torch's public calls want them coalesced."""
    return tensor._indices(), tensor._values()


def without_subclass_hooks() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context


def named_in_profiler(name: str) -> AbstractContextManager[Any]:
    """`record_function` costs as much as a sync point, even while nothing records."""
    is_recording = torch._C._autograd._profiler_enabled()
    return torch.profiler.record_function(name) if is_recording else contextlib.nullcontext()


def in_autograd_function() -> bool:
    """Whether this is the `forward` of an autograd Function, such as a reentrant checkpoint, and not plain no-grad."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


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


def overloads_of(function: Callable[..., Any]) -> list[tuple[Any, Sequence[torch.Tag]]]:
    """The schema and the tags of each operator on tensors that a torch function, or one of `torch.ops`, may call."""
    operator: Any = function
    if not isinstance(operator, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        operator = getattr(torch.ops.aten, getattr(function, "__name__", ""), None)
    is_packet = isinstance(operator, torch._ops.OpOverloadPacket)
    found = [getattr(operator, name) for name in operator.overloads()] if is_packet else [operator]
    # TorchScript's operators on numbers and lists go by the same names.
    real = [o for o in found if isinstance(o, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(o.name())]
    return [(overload._schema, overload.tags) for overload in real]


def norms(tensors: Sequence[Tensor], order: float) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), order)


def scale_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(list(tensors), factor)


def orthogonalise(matrix: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    from torch.optim._muon import _zeropower_via_newtonschulz

    return _zeropower_via_newtonschulz(matrix, coefficients, steps, eps)


def adjusted_muon_rate(rate: float, rule: str | None, shape: torch.Size) -> float:
    from torch.optim._muon import _adjust_lr

    return _adjust_lr(rate, rule, shape)


def own_persistent_buffers(layers: Iterable[tuple[str, nn.Module]]) -> dict[str, Tensor]:
    """Those of some layers, each given with the prefix of its names. `buffers()` would cost a deep model 1 ms."""
    return {
        prefix + name: buffer
        for prefix, layer in layers
        if layer._buffers
        for name, buffer in layer._buffers.items()
        if buffer is not None and name not in layer._non_persistent_buffers_set
    }


def has_room_for_buffers(layers: Iterable[nn.Module]) -> bool:
    """Whether any has registered a buffer, even one that is None for now."""
    return any(layer._buffers for layer in layers)


def persistent_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in module.named_buffers():
        owner, _, attribute = name.rpartition(".")
        if attribute not in module.get_submodule(owner)._non_persistent_buffers_set:
            yield name, buffer


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `module.to` does, with any function."""
    module._apply(convert)


def ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Let the hooks that were registered on `source` run for `target`."""
    if source._backward_hooks and target._backward_hooks is not source._backward_hooks:
        target._backward_hooks = source._backward_hooks


def with_gradient_hooks(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of those that have any."""
    return [index for index, tensor in enumerate(tensors) if tensor._backward_hooks]


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensors: Iterable[Tensor]) -> bool:
    return any(tensor._post_accumulate_grad_hooks for tensor in tensors)


def run_accumulation_hooks(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        for hook in (tensor._post_accumulate_grad_hooks or {}).values():
            hook(tensor)


def has_other_users(tensor: Tensor) -> bool:
    """Whether any other tensor shares its memory. The tensor and its Python storage object count two."""
    return count_memory_users(tensor) > 2


def count_memory_users(tensor: Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def is_traced_by_compiler(tensor: Tensor) -> bool:
    """Whether it has no values, but stands for a tensor in a graph that is being compiled."""
    return type(tensor) is not Tensor and torch._subclasses.fake_tensor.is_fake(tensor)


def has_optimizer_in_reducer(parameter: Tensor) -> bool:
    """Whether torch's `_apply_optimizer_in_backward` is at work. DDP then steps after each bucket's averaging."""
    return hasattr(parameter, "_in_backward_optimizers")


def swap_memory(first: Any, second: torch.UntypedStorage) -> None:
    """Only if `CAN_SWAP_MEMORY`."""
    first._swap_data_ptr_(second)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def map_tensors(function: Callable[[Tensor], Tensor], value: T) -> T:
    """Replace the tensors in a module's inputs or outputs, in all the containers that FSDP2 looks into."""
    return cast(T, _pytree.tree_map_only(Tensor, function, value))


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def write_counts(tensors: Iterable[Tensor]) -> list[int]:
    """None of them may have been made in inference mode."""
    return [tensor._version for tensor in tensors]


def count_local_writes(sharded: Iterable[Any]) -> int:
    """To this rank's parts of some DTensors."""
    shards = [tensor._local_tensor for tensor in sharded]
    return sum([shard._version for shard in shards if not shard.is_inference()])


def keeping_write_count(tensor: Tensor) -> AbstractContextManager[None]:
    """For an operation that counts as a write, but changes no value."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def converted_attributes(attributes: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy of a module's `__dict__`, with each attribute of its own and each buffer converted."""
    buffers = {name: convert(buffer) for name, buffer in attributes["_buffers"].items()}
    own = {name: convert(value) for name, value in attributes.items() if name not in _OF_EVERY_MODULE}
    return attributes | own | {"_buffers": buffers}


def uncompiled(module: nn.Module) -> nn.Module:
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def run_wrap_policy(policy: object, root: nn.Module) -> dict[nn.Module, dict[str, Any]] | None:
    """The modules that one of torch's policy objects picks, each with its overrides. None for anything else."""
    return policy._run_policy(root, set(), {}) if isinstance(policy, _Policy) else None


def full_precision_classes(mixed_precision: Any) -> tuple[type[nn.Module], ...]:
    """The classes that FSDP1's `MixedPrecision` leaves alone."""
    return tuple(mixed_precision._module_classes_to_ignore)


def has_comm_hook(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    return bool(wrapper._comm_hooks)


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """torch's wrapper, opened where we must reach into it."""

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """All that torch does here is to refuse SyncBatchNorm on CPU."""

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        """torch does not list these, and the reducer takes no second hook."""
        super()._register_builtin_comm_hook(comm_hook_type)
        self._comm_hooks.append((cast(Any, comm_hook_type), None))

    def log_hook_name(self, name: str) -> None:
        assert self.logger is not None
        self.logger._set_comm_hook_name(name)

    def arm_reducer(self) -> None:
        """Make the next backward pass reduce, as a forward pass does."""
        self.reducer._rebuild_buckets()
        self.reducer.prepare_for_backward([])

    def reduced_parameters(self) -> list[nn.Parameter]:
        parameters: list[nn.Parameter] = self._build_params_for_reducer()[0]
        return parameters
