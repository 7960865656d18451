"""Keeps a parameter and its gathered copy one weight, for code that reaches both while their unit runs.

Note [One weight]
While a unit runs, its layers' attributes lead to the gathered copies. A list or an optimizer leads to the parameters,
which hold the shards. The root runs for a whole step, so code meets both. Before a parameter is read or written, it
therefore gets the edits of its copy. After it is written, the copy is gathered anew.

Inside `summon_full_params`, an operation on a parameter is made on the whole one that stands in for it.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import TensorLayout
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.sharding.tensors.gathering import ParameterService, service_of
from lightning_lockstep.sharding.tensors.whole import gather_whole
from lightning_lockstep.torch_compat import local_tensor

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit

_EDIT_ADVICE = "Each rank holds some rows of a sharded weight, so every rank must make the same edits."


class References:
    """What one unit does when its parameters are used by other ways than its layers. See Note [One weight]."""

    def __init__(self, unit: "Unit") -> None:
        self._unit = unit

    @property
    def _uses_copies(self) -> bool:
        unit = self._unit
        return unit.is_running and unit.weights.is_watched and unit.fsdp.is_gathered

    @property
    def _gathers_plainly(self) -> bool:
        """Whether a copy has its shards' values, apart from a cast."""
        return self._unit.is_ordinary and not self._unit.all_gather.quantises

    def exact_copy(self, service: ParameterService) -> Tensor | None:
        """The parameter's gathered copy, if it is in use and has the parameter's very values."""
        copy = service.copy
        if copy is None or service in self._unit.weights.split or not (self._uses_copies and self._gathers_plainly):
            return None
        return copy if copy.dtype == local_tensor(service.parameter).dtype else None

    def update_shard(self, service: ParameterService) -> None:
        """Give a parameter the edits that its copy has had so far."""
        if self._uses_copies:
            weights = self._unit.weights
            weights.carry_edit_over(weights.indices[service], self._unit.all_gather.rounded)

    def announce_edit(self, service: ParameterService) -> None:
        """Wait for the other ranks before an edit in a pass without gradients, in which they need not be in step.

        A rank without a batch then runs a stand-in, and edits its rows too.
        """
        model = self._unit.model
        if model.calls.running and not model.calls.running[0].has_gradients:
            model.context.announce(f"editing {service.name}", _EDIT_ADVICE)

    def update_copy(self, service: ParameterService) -> None:
        """Give a copy that is in use the new values of its parameter. Every rank calls it."""
        unit = self._unit
        if not self._uses_copies:
            return
        if self._gathers_plainly:
            unit.model.context.announce(f"gathering {service.name} after an edit", _EDIT_ADVICE)
            gathered = TensorLayout.of(service.parameter).slice_box.view(gather_whole(service.parameter))
            unit.weights.overwrite_copy(unit.weights.indices[service], gathered)
        else:
            unit.free_gathered()
            unit.resume()

    def update_settings(self, service: ParameterService) -> None:
        """Make a copy that is in use as trainable as its parameter, and give it the same gradient hooks."""
        if service.copy is not None and self._uses_copies:
            service.copy.requires_grad_(service.parameter.requires_grad)
            self._unit.weights.share_gradient_hooks(service)


@torch_compat.never_compiled
def as_seen_by_user(tensor: Tensor) -> Tensor:
    """The parameter for a gathered copy, and any other tensor as it is.

    A model may ask its parameters where and in which dtype it computes. If they would mislead it, it gets the copy.
    """
    parameter = parameter_of(tensor)
    if parameter is tensor:
        return tensor
    shard = local_tensor(parameter)
    has_right_dtype = shard.dtype == tensor.dtype or torch.is_autocast_enabled(tensor.device.type)
    return parameter if shard.device == tensor.device and has_right_dtype else tensor


@contextlib.contextmanager
def attributes_leading_to(parameter: Tensor) -> Iterator[None]:
    """Inside, a running unit's attributes give this parameter and not its copy, so that `p is layer.weight` holds.

    Python finds an instance's attribute before it asks `nn.Module`, whose tables therefore keep the copy.
    """
    # An outer loop over the parameters may have set the attribute already, and will take it away itself.
    free = [(layer, name) for layer, name in _places_of(parameter) if name not in vars(layer)]
    for layer, name in free:
        vars(layer)[name] = parameter
    try:
        yield
    finally:
        for layer, name in free:
            vars(layer).pop(name, None)


@contextlib.contextmanager
def showing_parameters(layer: nn.Module) -> Iterator[None]:
    """Inside, the layer holds its own parameters in place of gathered copies."""
    own = torch_compat.own_parameters(layer)
    copies = {name: each for name, each in own.items() if each is not None and parameter_of(each) is not each}
    for name, copy in copies.items():
        service = service_of(parameter_of(copy))
        assert service is not None
        service.unit.references.update_shard(service)
        own[name] = service.parameter  # type: ignore[assignment]
    try:
        yield
    finally:
        own.update(copies)


@torch_compat.never_compiled
def _places_of(parameter: Tensor) -> list[tuple[nn.Module, str]]:
    service = service_of(parameter)
    assert service is not None
    weights = service.unit.weights
    return weights.places[weights.indices[service]]
