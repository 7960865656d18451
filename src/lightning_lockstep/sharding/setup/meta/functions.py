"""Makes torch's functions work on a recorded tensor as on a real one, where its operators alone would not."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.control.places import callers_named, is_called_from
from lightning_lockstep.sharding.setup.meta.history import Contents, MetaView, history_of, is_recordable
from lightning_lockstep.trees import leaves, map_type

# On the meta device these drop their data before any operator sees it.
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_MOVES = (Tensor.to, Tensor.cpu, Tensor.cuda)
_TO_NUMPY = (Tensor.numpy, Tensor.__array__)


def call_without_shortcuts(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a torch function so that all of its work reaches the operators. torch skips some on the meta device."""
    if function == Tensor.is_meta.__get__ and is_called_from("torch.nn.init"):  # type: ignore[attr-defined]
        return False  # or `trunc_normal_`, `orthogonal_` and others would return at once
    if function == Tensor.data.__set__ and isinstance(args[1], Tensor):  # type: ignore[attr-defined]
        return _assign_data(*args)
    if torch_compat.asks_if_data_can_be_assigned(function) and _is_recorded(args[0]) and _is_real(args[1]):
        return True  # or `Module.to` would make a new parameter for each place of a tied one
    if function in _TO_NUMPY and _is_recorded(args[0]):
        array = function(args[0].cpu(), *args[1:], **kwargs)
        array.flags.writeable = False  # it is a copy, so a write would not reach the tensor
        return array
    if function in _INDEXING and args[0].device.type == "meta":
        args = (args[0], _without_lists(args[1]), *args[2:])
    if function in _FROM_DATA:
        args = tuple(map_type(each, Tensor, _with_values) if isinstance(each, list | tuple) else each for each in args)
    result = function(*args, **kwargs)
    if function in _FROM_DATA and is_recordable(result) and not isinstance(args[-1] if args else None, Tensor):
        with torch.no_grad():
            result.copy_(function(*args, **kwargs | {"device": "cpu"}))
    if function in _MOVES and _is_moved_buffer(args[0], result) and callers_named(function.__name__):
        _assign_data(args[0], result)  # for `Module.to`, so that layers which share a buffer still do
        return args[0]
    return result


def _is_moved_buffer(tensor: Tensor, result: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter) or not _is_recorded(tensor) or not _is_real(result):
        return False
    return result.dtype == tensor.dtype and not tensor.requires_grad


def _is_recorded(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and history_of(tensor) is not None


def _is_real(tensor: Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.device.type != "meta"


def _with_values(tensor: Tensor) -> Tensor:
    return tensor.cpu() if _is_recorded(tensor) else tensor


def _assign_data(tensor: Tensor, data: Tensor) -> None:
    """Do `tensor.data = data`, which torch refuses between the meta device and a real one."""
    if _is_recorded(tensor) and _is_real(data):
        torch_compat.move_contents(data.detach().requires_grad_(tensor.requires_grad), tensor, type(tensor))
        return
    if _is_real(tensor) and _is_recorded(data):
        data = data.to(tensor.device)
    elif _is_recorded(tensor) and is_recordable(data) and MetaView.of(data).history.contents is Contents.UNRECORDED:
        data = data.detach().clone()
        MetaView.of(data).history.contents = Contents.LOST
    tensor.data = data


def _without_lists(index: Any) -> Any:
    """Turn an index's lists of numbers into real tensors. torch would make meta tensors of them."""
    if isinstance(index, tuple):
        return tuple(_as_real_tensor(each) for each in index)
    is_flat = isinstance(index, list | range) and all(isinstance(each, int) for each in index)
    return _as_real_tensor(index) if is_flat else index  # torch reads a nested list as a tuple


def _as_real_tensor(index: Any) -> Any:
    numbers = [leaf for _, leaf in leaves(list(index))] if isinstance(index, list | range) else []
    is_numbers = len(numbers) > 0 and all(isinstance(each, int) for each in numbers)
    return torch.tensor(index, device="cpu") if is_numbers else index
