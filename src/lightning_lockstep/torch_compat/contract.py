"""Checks, at first use, that an untested version of torch has the private names that this folder relies on."""

import dis
import functools
import inspect
import pkgutil
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from packaging.version import Version

TESTED_VERSIONS = ("2.11", "2.13", "2.14")

_FSDP = "torch.distributed.fsdp._fully_shard"
# By module and class. A name is an attribute of the class, or one that its code sets.
TORCH_NAMES = {
    "torch": "_amp_foreach_non_finite_check_and_unscale_ _foreach_copy_ _foreach_max _foreach_mul_ _foreach_norm "
    "_foreach_zero_",
    "torch.optim:Optimizer": "_optimizer_step_code",
    "torch._C": "DisableTorchFunctionSubclass _current_graph_task_id _dispatch_has_kernel _is_fwd_grad_enabled "
    "_storage_Use_Count",
    "torch._C._autograd": "_get_current_graph_task_keep_graph _profiler_enabled",
    "torch._C:_functions.NllLossBackward0": "_input_metadata _saved_reduction _saved_total_weight",
    "torch._C:_functions.NllLoss2DBackward0": "_saved_reduction _saved_total_weight",
    "torch._C:_functions.MeanBackward0": "_saved_self_sym_numel",
    "torch._C:_functions.DivBackward0": "_saved_other",
    "torch._ops:OpOverload": "_overloadpacket _schema",
    "torch._functorch.config": "fake_tensor_allow_unsafe_data_ptr_access",
    "torch._subclasses.fake_tensor": "FakeTensor",
    "torch._subclasses.fake_tensor:FakeTensorMode": "dispatch",
    "torch.utils.flop_counter": "flop_registry",
    "torch._C._distributed_c10d": "_dump_fr_trace",
    "torch.optim._muon": "_adjust_lr _zeropower_via_newtonschulz",
    "torch.optim:Muon": "_init_group",
    "torch.distributed._composable_state": "_get_module_state _module_state_mapping",
    "torch:Tensor": "_backward_hooks _is_view _post_accumulate_grad_hooks _version",
    "torch.nn:Module": "_apply _buffers _forward_hooks _forward_hooks_always_called _forward_hooks_with_kwargs "
    "_forward_pre_hooks _forward_pre_hooks_with_kwargs _load_state_dict_post_hooks _load_state_dict_pre_hooks "
    "_non_persistent_buffers_set _parameters _state_dict_pre_hooks",
    "torch.nn.parallel:DistributedDataParallel": "_build_params_for_reducer _comm_hooks _passing_sync_batchnorm_handle",
    "torch.distributed:Logger": "_set_comm_hook_name",
    "torch.distributed:Reducer": "_rebuild_buckets prepare_for_backward",
    "torch.distributed:ProcessGroup": "_device_types _get_backend _get_sequence_number_for_group",
    "torch.distributed.distributed_c10d": "_abort_process_group _world",
    "torch.distributed.tensor:DTensor": "_local_tensor _spec",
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
def check_contract() -> None:
    version = Version(torch.__version__)
    if f"{version.major}.{version.minor}" in TESTED_VERSIONS:
        return
    fix = f"Install torch {', '.join(TESTED_VERSIONS[:-1])} or {TESTED_VERSIONS[-1]}, or a newer lightning-lockstep."
    if missing := missing_names(TORCH_NAMES):
        lacks = ", ".join(missing)
        raise RuntimeError(f"lightning-lockstep relies on private names that torch {version} lacks: {lacks}. {fix}")
    warnings.warn(
        f"lightning-lockstep relies on private parts of torch, and is untested with {version}. {fix}", stacklevel=2
    )
