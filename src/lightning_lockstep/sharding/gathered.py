"""The whole copies of a unit's parameters, which user code sees while the unit runs.

Note [Edits to copies]
A step may edit weights in place, as a momentum encoder does, or freeze them. FSDP2 would throw that away with the copy.
We notice it by the copy's write count, or by a use of `.data`, which the count misses, and carry it over to the shard.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.tensors.aliases import detach_aliases, note_alias
from lightning_lockstep.sharding.tensors.gathering import ParameterService
from lightning_lockstep.sharding.tensors.layout import own_part
from lightning_lockstep.torch_compat import local_tensor

_DATA: Any = Tensor.data


_originals: weakref.WeakValueDictionary[int, ParameterService] = weakref.WeakValueDictionary()


def parameter_of(tensor: Tensor) -> Tensor:
    """The sharded parameter of which this is the whole copy, or else the tensor itself."""
    service = _originals.get(id(tensor))
    return service.parameter if service is not None and service.copy is tensor else tensor


class _Copy(nn.Parameter):
    data_was_used = False

    @property
    def data(self) -> Any:
        self.data_was_used = True
        note_alias(self, alias := _DATA.__get__(self))
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        detach_aliases(self)
        self.data.copy_(value)  # FSDP2 gathers into this very storage


class Copies:
    def __init__(self) -> None:
        self._noted: list[tuple[ParameterService, Any, int, bool]] = []

    def note(self, services: Sequence[ParameterService], copies: Sequence[Tensor]) -> None:
        """The copies are on the modules now. They also get the gradient hooks that were put on the shards."""
        self._noted = []
        for service, copy in zip(services, copies, strict=True):
            if type(copy) is nn.Parameter:
                copy.__class__ = _Copy
            if service.copy is not copy:
                service.copy, _originals[id(copy)] = copy, service
            torch_compat.share_gradient_hooks(service.parameter, copy)
            self._noted.append((service, copy, torch_compat.write_count(copy), copy.requires_grad))

    def carry_over(self) -> bool:
        """See Note [Edits to copies]. Returns whether there may have been any."""
        has_written = False
        for index, (service, copy, write_count, required_grad) in enumerate(self._noted):
            if copy.requires_grad != required_grad:
                service.parameter.requires_grad_(copy.requires_grad)
            if vars(copy).pop("data_was_used", False) or torch_compat.write_count(copy) != write_count:
                _write_back(service, copy.detach(), service.unit.all_gather.rounded(index))
                has_written = True
        return has_written


def _write_back(service: ParameterService, copy: Tensor, rounded: Tensor | None) -> None:
    shard, rows = local_tensor(service.parameter).data, own_part(service.parameter, copy)
    if rounded is not None:
        if not torch.equal(rows.flatten(), rounded[: rows.numel()]):
            raise RuntimeError(
                f"{service.name} was edited during a step, where it is a rounded copy of the real weight. Edit it in "
                "a hook such as on_train_batch_end, or leave weight_compression out."
            )
    elif rows.dtype == shard.dtype:
        shard.copy_(rows)
        service.unit.model.context.job.before_edit(is_shared=False)  # a use of `.data` may be one rank's alone
    elif not torch.equal(rows, shard.to(rows)):
        raise RuntimeError(
            f"{service.name} was edited during a step, where it is a {rows.dtype} copy of the real weight. Edit it in "
            "a hook such as on_train_batch_end, or pass mixed_precision='autocast' to gather in full precision."
        )
