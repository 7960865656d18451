"""Gathered copies of sharded tensors, and views of them, that stay one with the shards."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.data import get_worker_info

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.tensors.devices import device_for
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.sharding.tensors.gathering import is_at_hand, on_demand
from lightning_lockstep.sharding.tensors.operators import operator_of
from lightning_lockstep.trees import leaves_of_type, map_type


class GatheredCopy:
    """A sharded tensor and a whole copy of it. `whole` has the values that `sharded` had at the last gather."""

    def __init__(self, sharded: Tensor, whole: Tensor) -> None:
        self.sharded = sharded
        self.whole = whole
        self._edits = edits.count

    def refresh(self) -> None:
        """Gather again if the values may have changed since, or a write would put old ones back.

        All ranks count the same edits, so they decide alike. A loader's worker cannot gather, and keeps what it has.
        """
        if get_worker_info() is not None:
            return
        with torch.no_grad():
            if not isinstance(self.sharded, DTensor):  # its model was unsharded
                self.whole.data.copy_(self.sharded)
            elif self._edits != edits.count or is_at_hand(self.sharded):
                self.whole.data.copy_(on_demand(self.sharded))
        self._edits = edits.count

    def write_back(self) -> None:
        if isinstance(self.sharded, DTensor):
            self.sharded.__torch_function__(Tensor.copy_, (), (self.sharded, self.whole.detach()))
        else:
            self.sharded.data.copy_(self.whole.detach())
        self._edits = edits.count

    def add_view(self, tensor: Tensor) -> None:
        """Turn a plain tensor that has the memory of `whole` into a `WholeView`, in place."""
        tensor.__class__ = WholeView
        vars(tensor)["origin"] = self


def call_on_gathered(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function on gathered copies of its sharded arguments.

    It declares no write to them. If it makes one anyway, or returns a view, that leads back to the shards.
    """
    copies: list[tuple[GatheredCopy, int]] = []
    operands = leaves_of_type((args, kwargs), Tensor)

    def gathered(tensor: DTensor) -> Tensor:
        with torch_compat.outside_transforms():  # a transform's wrapper would have no storage
            copy = GatheredCopy(tensor, on_demand(tensor).to(device_for(tensor, func, operands)))
        copies.append((copy, torch_compat.write_count(copy.whole)))
        return copy.whole

    args, kwargs = map_type((args, kwargs), DTensor, gathered)
    result = func(*args, **kwargs)
    for copy, write_count in copies:
        if torch_compat.write_count(copy.whole) != write_count:
            copy.write_back()
    return _with_views(result, [copy for copy, _ in copies])


class WholeView(Tensor):
    """A view of a gathered tensor, as indexing gives. An edit such as `weight[0].zero_()` has to be written back."""

    origin: GatheredCopy

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        views = leaves_of_type((args, kwargs), cls)
        with torch_compat.without_subclass_hooks():
            origins = list(dict.fromkeys(view.origin for view in views))
            if operator_of(func).reads_values:
                for origin in origins:
                    origin.refresh()
            before = list(map(torch_compat.write_count, views))
            if len(types) == 1:
                result = func(*args, **kwargs)
            else:
                plain_args, plain_kwargs = map_type((args, kwargs), cls, lambda view: view.as_subclass(Tensor))
        if len(types) > 1:  # the other types have their say
            result = func(*plain_args, **plain_kwargs)
        with torch_compat.without_subclass_hooks():
            written = set(map(id, operator_of(func).written(args, kwargs)))
            for view, write_count in zip(views, before, strict=True):
                if id(view) in written or torch_compat.write_count(view) != write_count:
                    view.origin.write_back()
            return _with_views(result, origins)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def _with_views(result: object, origins: list[GatheredCopy]) -> object:
    """Turn each tensor in `result` that has the memory of one of `origins` into a `WholeView`, in place."""
    by_address = {origin.whole.untyped_storage().data_ptr(): origin for origin in origins}

    def as_view(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or torch_compat.is_of_transform(tensor):
            return tensor
        origin = by_address.get(tensor.untyped_storage().data_ptr())
        if origin is not None:
            origin.add_view(tensor)
        return tensor

    if isinstance(result, np.ndarray) and isinstance(result.base, Tensor):
        result.flags.writeable = result.base.untyped_storage().data_ptr() not in by_address  # we cannot see its writes
    map_type(result, Tensor, as_view)
    return result
