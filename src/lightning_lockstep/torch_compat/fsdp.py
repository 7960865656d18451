"""The private state of FSDP2."""

import contextlib
import functools
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _get_module_state, _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import Shard
from torch.nn.modules.module import _WrappedHook

_MARKS = (STATE_KEY, REGISTRY_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params")
_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_HOOK_OPTIONS = {
    "_forward_pre_hooks_with_kwargs": "_forward_pre_hooks",
    "_forward_hooks_with_kwargs": "_forward_hooks",
    "_forward_hooks_always_called": "_forward_hooks",
}


class SpareMemory:
    """The gathered weights that were freed last, for the next unit to gather into. New ones fragment the CPU's heap."""

    def __init__(self) -> None:
        self._storages: list[Any] = []

    def take_from(self, tensors: Sequence[Tensor]) -> None:
        if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):  # not in torch 2.11
            self._storages = [torch.UntypedStorage(0) for _ in tensors]
            for spare, tensor in zip(self._storages, tensors, strict=True):
                spare._swap_data_ptr_(tensor.untyped_storage())

    def give_to(self, tensors: Sequence[Tensor]) -> None:
        by_size = defaultdict(list)
        while self._storages:
            spare = self._storages.pop()
            by_size[spare.nbytes()].append(spare)
        for tensor in tensors:
            if by_size[tensor.nbytes]:
                tensor.untyped_storage().resize_(0)
                by_size[tensor.nbytes].pop()._swap_data_ptr_(tensor.untyped_storage())


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to it. Its class does not tell, as we may have given it its own back."""
    return isinstance(_get_module_state(module), FSDPState)


def forget_fully_sharded(module: nn.Module) -> None:
    _module_state_mapping.pop(module, None)


class _Controls(FSDPModule):
    """The methods that `fully_shard` gives a module, whatever its class is now. They cannot recurse."""

    state: Any

    def _get_fsdp_state(self) -> Any:
        return self.state


class FsdpUnit:
    """FSDP2's state of one module that `fully_shard` was applied to."""

    def __init__(self, module: nn.Module) -> None:
        self._state = cast(Any, _get_module_state(module))
        self.controls: Any = object.__new__(_Controls)
        self.controls.state = self._state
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
    def is_offloaded(self) -> bool:
        return bool(self._params[0].offload_to_cpu and self._params[0].device.type != "cpu")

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
        return casts or self.has_accumulation_hooks

    @property
    def has_accumulation_hooks(self) -> bool:
        return any(param.sharded_param._post_accumulate_grad_hooks for param in self._params)

    def around(self, *, gather: Any, finish_gather: Any, leave: Any, note_order: Any, reduce: Any) -> None:
        """Route these steps through functions that take the original step as their first argument."""
        group = self._group
        group.unshard = functools.partial(gather, group.unshard)
        group.wait_for_unshard = functools.partial(finish_gather, group.wait_for_unshard)
        group.post_forward = functools.partial(leave, group.post_forward)
        group._record_post_forward = functools.partial(note_order, group._record_post_forward)
        group.post_backward = functools.partial(reduce, group.post_backward)

    def fetch_two_ahead_in_backward(self) -> None:
        """FSDP2 fetches the unit that ran before this one. Its public setter would fix the order for good."""
        group = self._group

        def fetch() -> None:
            position = group._post_forward_indices[-1] if group._post_forward_indices and self.awaits_backward else 0
            type(group)._backward_prefetch(group)
            if position > 1:
                group._prefetch_unshard(group.comm_ctx.post_forward_order[position - 2], "backward")

        group._backward_prefetch = fetch

    def around_end_of_backward(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """The same for the step that ends a backward pass which began at this unit, and reduces what is left."""
        finish = self._state._root_post_backward_final_callback
        self._state._root_post_backward_final_callback = functools.partial(wrapper, finish)

    def gather_after_current_stream(self) -> None:
        """FSDP2 makes its gathers wait for the computing stream only at the start of a forward pass."""
        if hasattr(self._group.comm_ctx, "all_gather_copy_in_stream"):
            self._group.comm_ctx.all_gather_copy_in_stream.wait_stream(self._group.device_handle.current_stream())

    @contextlib.contextmanager
    def on_gather_stream(self, input: Tensor) -> Iterator[None]:
        """For work on `input`, which the current stream has made."""
        if input.is_cpu:
            yield
            return
        stream = self._group.comm_ctx.all_gather_stream
        stream.wait_stream(self._group.device_handle.current_stream())
        input.record_stream(stream)
        with self._group.device_handle.stream(stream):
            yield

    def wait_for_gather(self) -> None:
        """Make the current stream wait for a gather that is not yet used, and the host for copies of its shards."""
        if self.is_offloaded and hasattr(self._group.comm_ctx, "all_gather_copy_in_stream"):
            self._group.comm_ctx.all_gather_copy_in_stream.synchronize()
        fetched = self._group._all_gather_result
        if fetched is not None and fetched.all_gather_event is not None:
            self._group.device_handle.current_stream().wait_event(fetched.all_gather_event)

    def wait_for_reduction(self) -> None:
        """Make the current stream wait for the one that fills this unit's gradients."""
        self._group._wait_for_post_backward()

    def finish_backward(self) -> None:
        """Reduce whatever gradients the units of this root hold, as the end of a backward pass does."""
        self._state._root_post_backward_final_callback()

    def gather_before_backward_of(self, tensors: list[Tensor]) -> None:
        """As FSDP2 does for the tensors that it finds in a unit's output."""
        for tensor in tensors:
            tensor.register_hook(self._state._pre_backward)

    def keep_gathered_after_forward(self) -> None:
        self.controls.set_reshard_after_forward(False, recurse=False)

    @contextlib.contextmanager
    def staying_gathered(self) -> Iterator[None]:
        self._group.reshard = lambda: None
        try:
            yield
        finally:
            del self._group.reshard

    @property
    def awaits_backward(self) -> bool:
        return bool(self._group._training_state == TrainingState.PRE_BACKWARD)

    @property
    def backward_is_unfinished(self) -> bool:
        return bool(self._state._state_ctx.post_backward_final_callback_queued)

    @property
    def gathered_parameters(self) -> list[nn.Parameter]:
        return [param._unsharded_param for param in self._params]

    def replaced_parameter(self) -> int | None:
        """The index of a parameter whose place on its module holds something else, or that has run in another dtype."""
        for index, param in enumerate(self._params):
            if param.all_gather_outputs and param._sharded_param_data.dtype != param.orig_dtype:
                return index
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
        if (fetched := self._group._all_gather_result) is not None:
            self.wait_for_gather()
            self._group._all_gather_result = None
            # The buffer's memory goes back to the stream that made it, while another may still be filling it.
            self._group._wait_all_gather_streams_on_event(fetched.all_gather_event)
        self._group._to_sharded()

    def forget_pass(self) -> None:
        """Leave a pass that an exception, or a skipped backward, has cut short."""
        self._state._training_state = TrainingState.IDLE
        self._state._state_ctx.iter_forward_root = None
        self._state._state_ctx.post_backward_final_callback_queued = False
        if self._group is not None:
            self._group._training_state = TrainingState.IDLE
            self._group._post_forward_indices.clear()
            getattr(self._group.comm_ctx, "post_forward_order", []).clear()  # made by the first forward pass

    @contextlib.contextmanager
    def ignoring_module_parameters(self) -> Iterator[None]:
        """FSDP2 takes over whatever is on the modules at its first forward pass, and after `load_state_dict`."""
        # Since torch 2.14 a forward pass also looks at the gathered weights, even where there never were any.
        placeholders = {"reset_sharded_param": lambda: None, "_unsharded_param": torch.empty(0)}
        placeholders["_setattr_on_modules"] = lambda parameter: None  # `state_dict` would put the shards back
        with contextlib.ExitStack() as stack:
            for param in self._params:
                for name in placeholders.keys() - vars(param).keys():
                    setattr(param, name, placeholders[name])
                    stack.callback(delattr, param, name)
            yield

    def adopt_module_parameters(self) -> None:
        """Take over the DTensors that are on the modules now."""
        for param in self._params:
            param.reset_sharded_param()

    def gather_inputs(self, device: str | None = None) -> list[Tensor]:
        """What this rank contributes to the unit's all-gather: flat, padded and cast."""
        return [param._sharded_param_data.to(device or param.device, param.param_dtype) for param in self._params]

    def gathered_rows(self, ranks: int) -> list[Tensor]:
        """The gathered weights with their padding, a row for each rank's shard."""
        return [param.all_gather_outputs[0].view(ranks, -1) for param in self._params]

    def gather_with(
        self, all_gather: Callable[[list[Tensor], list[Tensor]], None], ranks: int, spare: SpareMemory
    ) -> None:
        """Gather straight into the weights, without FSDP2's buffer in between."""
        shards, outputs = self.gather_inputs(), []
        for param, shard in zip(self._params, shards, strict=True):
            param.init_all_gather_outputs([shard.numel()], [shard.dtype], ranks, param.device)
            outputs.append(param.all_gather_outputs[0])
        spare.give_to(outputs)
        for param in self._params:
            param.alloc_all_gather_outputs()
        all_gather(outputs, shards)
        for param in self._params:
            param.init_unsharded_param()
        self._group._to_unsharded()
        self._group._to_sharded = functools.partial(self._free_into, spare, outputs)

    def _free_into(self, spare: SpareMemory, gathered: list[Tensor]) -> None:
        del self._group._to_sharded  # back to FSDP2's own
        spare.take_from(gathered)
        self._group._to_sharded()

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

    def count_writes(self) -> int:
        shards = (param.sharded_param._local_tensor for param in self._params)
        return sum(shard._version for shard in shards if not shard.is_inference())

    def padded_numels(self) -> list[int]:
        return [param.padded_sharded_param_size.numel() for param in self._params]

    def has_gradients(self) -> list[bool]:
        """Which parameters hold a gradient that has not been reduced yet."""
        return [
            param.unsharded_accumulated_grad is not None or param._unsharded_param.grad is not None
            for param in self._params
        ]

    def whole_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Each with its sharded parameter."""
        ran = [param for param in self._params if hasattr(param, "_unsharded_param")]
        found = ((p, grad) for p in ran for grad in (p.unsharded_accumulated_grad, p._unsharded_param.grad))
        return [(param.sharded_param, gradient) for param, gradient in found if gradient is not None]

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


def original_class(module: nn.Module) -> type[nn.Module]:
    return next(cls for cls in type(module).__mro__ if issubclass(cls, nn.Module) and not issubclass(cls, FSDPModule))


def keep_class_name(module: nn.Module) -> None:
    """`fully_shard` gives a module a class of its own, under another name. Libraries save by that name."""
    for name in ("__name__", "__qualname__", "__module__"):
        setattr(type(module), name, getattr(original_class(module), name))


def attributes_without_fsdp(module: nn.Module, is_ours: Callable[[Any], bool]) -> dict[str, Any]:
    """The module's `__dict__` without FSDP2's state and hooks, and without the values and hooks that are ours."""

    def is_foreign(value: Any) -> bool:
        function = getattr(value, "hook", value) if isinstance(value, _WrappedHook) else value
        is_fsdps = inspect.isroutine(function) and str(function.__module__).startswith("torch.distributed.fsdp")
        return is_fsdps or is_ours(function)

    attributes = {name: value for name, value in vars(module).items() if name not in _MARKS and not is_foreign(value)}
    for name in _HOOKS:
        attributes[name] = OrderedDict((key, hook) for key, hook in attributes[name].items() if not is_foreign(hook))
    for name, hooks in _HOOK_OPTIONS.items():
        attributes[name] = OrderedDict(item for item in attributes[name].items() if item[0] in attributes[hooks])
    return attributes
