"""The private names with which operators on the meta device are recorded."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

__all__ = [
    "asks_if_data_can_be_assigned",
    "copies_to_device",
    "has_own_functions",
    "operator_name",
    "own_buffers",
    "swap_contents",
    "without_function_hooks",
    "written_arguments",
]


def operator_name(operator: Any) -> str:
    """The name without its namespace and overload, such as `add_`."""
    return str(operator._schema.name).rpartition("::")[2]


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call changes in place."""
    arguments = operator._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | dict(kwargs)
    names = [each.name for each in arguments if each.alias_info is not None and each.alias_info.is_write]
    if values.get("training") and "running_mean" not in names:  # batch norm's schema does not declare these
        names += ["running_mean", "running_var"]
    leaves = _pytree.tree_leaves([values.get(name) for name in names])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def copies_to_device(operator: Any) -> bool:
    """Whether it is the operator behind `Tensor.to`."""
    return operator is torch.ops.aten._to_copy.default


def asks_if_data_can_be_assigned(function: Any) -> bool:
    """Whether it is the function by which `Module.to` chooses between `parameter.data = ...` and a new parameter."""
    return function is torch._has_compatible_shallow_copy_type


def own_buffers(layer: nn.Module) -> list[Tensor]:
    """The layer may be one whose `__init__` has not run."""
    return [buffer for buffer in vars(layer).get("_buffers", {}).values() if buffer is not None]


def has_own_functions(cls: type[Tensor]) -> bool:
    """Whether a subclass of `nn.Parameter` intercepts torch's functions."""
    return cls.__torch_function__ is not torch._C._disabled_torch_function_impl


def without_function_hooks() -> AbstractContextManager[Any]:
    """Inside, neither a subclass nor a mode sees torch's functions. So `torch.device(...)` has no effect."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Like `torch.utils.swap_tensors`, but attributes stay, and a tensor may have views."""
    torch._C._swap_tensor_impl(first, second)
