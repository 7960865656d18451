"""The private names of torch that each feature relies on. On an untested torch, a feature checks its own first."""

import dis
import enum
import functools
import inspect
import pkgutil
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from packaging.version import Version

TESTED_VERSIONS = ("2.11", "2.13", "2.14")


class Feature(enum.Enum):
    EVERY_RUN = "lightning-lockstep"
    DDP = "lightning-lockstep's DDP"
    FSDP = "lightning-lockstep's FSDP"
    MUON = "Sharing Muon's work"
    PLANNER = "lightning-lockstep's planner"


# Each table goes by module and class. A name is an attribute of the class, or one that its code sets.
_EVERY_RUN = {
    "torch": "_foreach_mul_ _foreach_norm",
    "torch._C": "DisableTorchFunctionSubclass _current_graph_task_id",
    "torch._C._autograd": "_get_current_graph_task_keep_graph _profiler_enabled",
    "torch._C:_functions.NllLossBackward0": "_input_metadata _saved_reduction _saved_total_weight",
    "torch._C:_functions.NllLoss2DBackward0": "_saved_reduction _saved_total_weight",
    "torch._C:_functions.MeanBackward0": "_saved_self_sym_numel",
    "torch._C:_functions.DivBackward0": "_saved_other",
    "torch._C._distributed_c10d": "_dump_fr_trace",
    "torch.nn:Module": "_buffers _non_persistent_buffers_set",
    "torch.distributed:ProcessGroup": "_device_types _get_backend _get_sequence_number_for_group",
    "torch.distributed.distributed_c10d": "_abort_process_group _world",
}
_DDP = {
    "torch.nn.parallel:DistributedDataParallel": "_build_params_for_reducer _comm_hooks _passing_sync_batchnorm_handle",
    "torch.distributed:Logger": "_set_comm_hook_name",
    "torch.distributed:Reducer": "_rebuild_buckets prepare_for_backward",
}
_FSDP = "torch.distributed.fsdp._fully_shard"
_SHARDING = {
    "torch": "_amp_foreach_non_finite_check_and_unscale_ _foreach_copy_ _foreach_max _foreach_zero_",
    "torch._C": "_dispatch_has_kernel _is_fwd_grad_enabled _storage_Use_Count",
    "torch._ops:OpOverload": "_schema",
    "torch:Tensor": "_backward_hooks _is_view _post_accumulate_grad_hooks _version",
    "torch.nn:Module": "_apply _forward_hooks _forward_hooks_always_called _forward_hooks_with_kwargs "
    "_forward_pre_hooks _forward_pre_hooks_with_kwargs _load_state_dict_post_hooks _load_state_dict_pre_hooks "
    "_parameters _state_dict_pre_hooks",
    "torch.optim:Optimizer": "_optimizer_step_code",
    "torch.distributed.tensor:DTensor": "_local_tensor _spec",
    "torch.distributed._composable_state": "_get_module_state _module_state_mapping",
    f"{_FSDP}._fsdp_state:FSDPState": "_fsdp_param_group _lazy_init _pre_backward _root_post_backward_final_callback "
    "_state_ctx _training_state",
    f"{_FSDP}._fsdp_state:FSDPStateContext": "iter_forward_root post_backward_final_callback_queued",
    f"{_FSDP}._fsdp_param_group:FSDPCommContext": "all_gather_copy_in_stream all_gather_stream post_forward_order",
    f"{_FSDP}._fsdp_param_group:FSDPParamGroup": "_all_gather_result _backward_prefetch _orig_dtype "
    "_post_forward_indices _prefetch_unshard "
    "_record_post_forward _reduce_dtype _reshard_after_forward _to_sharded _to_unsharded _training_state "
    "_use_post_forward_mesh _wait_all_gather_streams_on_event _wait_for_post_backward all_reduce_grads comm_ctx "
    "device_handle fsdp_params gradient_divide_factor is_unsharded mp_policy post_backward post_forward reduce_grads "
    "reshard reshard_after_backward unshard unshard_in_backward wait_for_unshard",
    f"{_FSDP}._fsdp_param:ParamModuleInfo": "module param_name",
    f"{_FSDP}._fsdp_param:FSDPParam": "_module_info _setattr_on_modules _sharded_param_data _unsharded_param "
    "accumulate_unsharded_grad_if_needed all_gather_outputs alloc_all_gather_outputs device init_all_gather_outputs "
    "init_unsharded_param offload_to_cpu orig_dtype padded_sharded_param_size param_dtype reduce_dtype "
    "reset_sharded_param sharded_param to_accumulated_grad_if_needed to_unsharded unsharded_accumulated_grad",
}
_MUON = {
    "torch": "_foreach_copy_",
    "torch.optim._muon": "_adjust_lr _zeropower_via_newtonschulz",
    "torch.optim:Muon": "_init_group",
}
_PLANNER = {
    "torch._ops:OpOverload": "_overloadpacket _schema",
    "torch._functorch.config": "fake_tensor_allow_unsafe_data_ptr_access",
    "torch._subclasses.fake_tensor": "FakeTensor",
    "torch._subclasses.fake_tensor:FakeTensorMode": "dispatch",
    "torch.distributed._composable_state": "_module_state_mapping",
    "torch.utils.flop_counter": "flop_registry",
}
TORCH_NAMES = {
    Feature.EVERY_RUN: _EVERY_RUN,
    Feature.DDP: _DDP,
    Feature.FSDP: _SHARDING,
    Feature.MUON: _MUON,
    Feature.PLANNER: _PLANNER,
}


def missing_names(wanted: Mapping[str, str]) -> list[str]:
    missing = []
    for path, names in wanted.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            missing.append(path)
            continue
        missing += [f"{path}.{name}" for name in names.split() if not (hasattr(owner, name) or _sets(owner, name))]
    return missing


def _sets(owner: Any, name: str) -> bool:
    members = [owner, *(member for cls in getattr(owner, "__mro__", ()) for member in vars(cls).values())]
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    steps = [step for function in functions for step in dis.get_instructions(function)]
    return any(step.argval == name and step.opname in ("STORE_ATTR", "LOAD_CONST") for step in steps)


@functools.cache
def lacking(feature: Feature) -> list[str]:
    """The private names that `feature` needs and this torch does not have."""
    return [] if _is_tested() else missing_names(TORCH_NAMES[feature])


def require(feature: Feature) -> None:
    if missing := lacking(feature):
        raise RuntimeError(
            f"{feature.value} relies on private names that torch {torch.__version__} lacks: {', '.join(missing)}. "
            f"{_fix()}"
        )


def warn_if_untested() -> None:
    if not _is_tested():
        warnings.warn(
            f"lightning-lockstep relies on private parts of torch, and is untested with {torch.__version__}. {_fix()}",
            stacklevel=2,
        )


def _is_tested() -> bool:
    version = Version(torch.__version__)
    return f"{version.major}.{version.minor}" in TESTED_VERSIONS


def _fix() -> str:
    return f"Install torch {', '.join(TESTED_VERSIONS[:-1])} or {TESTED_VERSIONS[-1]}, or a newer lightning-lockstep."
