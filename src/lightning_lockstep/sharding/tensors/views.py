"""Views of a gathered tensor, whose edits reach the shards."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.tensors.operators import operator_of


class WholeView(Tensor):
    """A view of a gathered tensor, as indexing gives. An edit such as `weight[0].zero_()` has to be written back."""

    origin: tuple[DTensor, Tensor]

    @classmethod
    def of(cls, result: Any, sharded: DTensor, whole: Tensor) -> Any:
        if type(result) is tuple:
            return tuple(cls.of(item, sharded, whole) for item in result)
        if type(result) is not Tensor or result.requires_grad or result.is_sparse:
            return result
        if result.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr():
            result = result.as_subclass(cls)
            result.origin = (sharded, whole)
        return result

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch_compat.without_subclass_hooks():
            plain_args, plain_kwargs = convert((args, kwargs or {}), cls, lambda t: t.as_subclass(Tensor))
        result = func(*plain_args, **plain_kwargs)
        for view in operator_of(func).written(args, kwargs or {}):
            if isinstance(view, cls):
                view.origin[0].detach().copy_(view.origin[1])
        return cls.of(result, *args[0].origin) if args and isinstance(args[0], cls) else result


def convert(value: Any, kind: type[Tensor], function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(convert(item, kind, function) for item in value)
    if type(value) is dict:
        return {key: convert(item, kind, function) for key, item in value.items()}
    return value
