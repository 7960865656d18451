"""A unit's parameters in their two forms: this rank's shards, and the whole copies that FSDP2 gathers.

Note [Shards outside]
FSDP2 leaves the copies on a module for as long as it keeps them, so that `parameters()` yields temporaries, which an
optimizer, `zero_grad` or `requires_grad_` would act on in vain. Here a module holds them only while it computes.

Note [Edits to copies]
A step may edit weights in place, as a momentum encoder does, or freeze them. FSDP2 would throw that away with the copy.
We notice it by the copy's write count, or by a use of `.data`, which the count misses, and carry it over to the shard.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import TensorLayout, is_sharded
from lightning_lockstep.sharding.tensors.aliases import detach_aliases, note_alias
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.sharding.tensors.gathering import ParameterService
from lightning_lockstep.torch_compat import local_tensor

_DATA: Any = Tensor.data

# The service of each gathered copy's parameter, by the copy's id.
_originals: weakref.WeakValueDictionary[int, ParameterService] = weakref.WeakValueDictionary()


def parameter_of(tensor: Tensor) -> Tensor:
    """The sharded parameter of which this is the whole copy, or else the tensor itself."""
    service = _originals.get(id(tensor))
    return service.parameter if service is not None and service.copy is tensor else tensor


class _Copy(nn.Parameter):
    """A gathered copy that notices uses of its `.data`. See Note [Edits to copies]."""

    @property
    def data(self) -> Tensor:
        service = _originals.get(id(self))
        if service is not None:
            service.unit.weights.used_through_data.add(service)
        alias: Tensor = _DATA.__get__(self)
        note_alias(self, alias)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        detach_aliases(self)
        self.data.copy_(value)  # FSDP2 gathers into this very storage


class SplitParameter(NamedTuple):
    """How the gradient of a copy relates to the whole gradient, under tensor parallelism. See Note [Slices]."""

    whole_gradient: Callable[[Tensor], Tensor]
    own_gradient: Callable[[Tensor], Tensor]
    is_partial: bool = False


class Weights:
    """A unit's shards and their gathered copies, and which of the two its modules hold.

    `copies` is empty until the first gather. From then on they are the same objects, whose memory comes and goes.
    """

    def __init__(self, modules: Iterable[nn.Module], shards: Sequence[nn.Parameter]) -> None:
        self.shards = shards
        self.copies: list[nn.Parameter] = []
        self.nbytes: list[int] = []  # of each copy's memory
        self.services: list[ParameterService] = []
        self.indices: dict[ParameterService, int] = {}
        self.used_through_data: set[ParameterService] = set()
        self.places = _find_places(modules, shards)
        self.split: dict[ParameterService, SplitParameter] = {}
        # What a layer holds under a name in place of the copy of a split parameter.
        self.stand_ins: dict[tuple[nn.Module, str], Callable[[], nn.Parameter]] = {}
        self._hooked: set[ParameterService] = set()
        self._dtypes: list[torch.dtype] = []
        self._write_counts: list[int] = []
        self._required_grad: list[bool] = []

    def name(self, services: list[ParameterService]) -> None:
        """Give each shard the service that knows its name in the model."""
        self.services = services
        self.indices = {service: index for index, service in enumerate(services)}
        self._tell_services()

    def mark_split(self, service: ParameterService, split: SplitParameter) -> None:
        index = self.indices[service]
        self.split[service] = split
        self.stand_ins |= dict.fromkeys(self.places[index], functools.partial(self.shards.__getitem__, index))

    def whole_gradient(self, service: ParameterService, gradient: Tensor) -> Tensor:
        """The gradient of a whole parameter, from its copy's. All ranks that split it call this."""
        if is_sharded(gradient) and TensorLayout.of(service.parameter).is_sliced:  # by hand
            return DTensor.full_tensor(gradient)
        return self.split[service].whole_gradient(gradient) if service in self.split else gradient

    def find_copies(self) -> None:
        """Learn the copies from the modules, where FSDP2's first gather has put them."""
        if self.copies:
            return
        self.copies = self._shown()
        self.nbytes = [local_tensor(copy).untyped_storage().nbytes() for copy in self.copies]
        self._dtypes = [local_tensor(shard).dtype for shard in self.shards]
        for copy in self.copies:
            if type(copy) is nn.Parameter:
                copy.__class__ = _Copy
        self._tell_services()

    def show_shards(self) -> None:
        """Put the shards on the modules. See Note [Shards outside]."""
        self.find_copies()
        self._show(self.shards)

    def show_copies(self) -> None:
        """Put the copies on the modules, as trainable as their shards and with their gradient hooks."""
        self.find_copies()
        layer, name = self.places[0][0]
        if torch_compat.own_parameters(layer)[name] is not self.copies[0]:  # or FSDP2 has just done it
            self._show(self.copies)
            self.match_trainability()
        for (layer, name), stand_in in self.stand_ins.items():
            torch_compat.set_parameter(layer, name, stand_in())
        with torch_compat.without_subclass_hooks():
            for index in torch_compat.with_gradient_hooks(self.shards):
                self.share_gradient_hooks(self.services[index])

    def share_gradient_hooks(self, service: ParameterService) -> None:
        """Let the hooks of a parameter run for its copy. They see whole gradients."""
        copy = self.copies[self.indices[service]]
        if service not in self.split:
            torch_compat.share_gradient_hooks(service.parameter, copy)
        elif service not in self._hooked and copy.requires_grad:
            self._hooked.add(service)
            copy.register_hook(functools.partial(_through_hooks, service.parameter, self.split[service]))

    def match_trainability(self) -> None:
        with torch_compat.without_subclass_hooks():
            for shard, copy in zip(self.shards, self.copies, strict=True):
                if copy.requires_grad != shard.requires_grad:
                    copy.requires_grad_(shard.requires_grad)

    def has_accumulation_hooks(self) -> bool:
        """Whether the user has put a hook on a shard that runs once its gradient is accumulated."""
        with torch_compat.without_subclass_hooks():
            return torch_compat.has_accumulation_hooks(self.shards)

    @contextlib.contextmanager
    def showing_shards(self) -> Iterator[None]:
        """Put the shards on the modules inside the context, in place of whatever they hold."""
        shown = self._shown()
        self._show(self.shards)
        try:
            yield
        finally:
            self._show(shown)

    def check_in_place(self) -> None:
        """Raise if a module holds something else than a parameter's shard or copy, or if its dtype has changed."""
        for index, shown in enumerate(self._shown()):
            shard = self.shards[index]
            is_replaced = shown is not shard and not (self.copies and shown is self.copies[index])
            if is_replaced or (self.copies and local_tensor(shard).dtype != self._dtypes[index]):
                raise RuntimeError(
                    f"{self.services[index].name} was replaced or converted after the model was sharded, which "
                    "gathering would undo. Copy new values into it, with copy_ or load_state_dict, or change it before "
                    "set-up."
                )

    @property
    def is_watched(self) -> bool:
        return bool(self._write_counts)

    def watch_for_edits(self) -> None:
        self._write_counts = torch_compat.write_counts(self.copies)
        self._required_grad = [copy.requires_grad for copy in self.copies]

    def edited_copies(self) -> dict[str, Tensor]:
        """Those that may have been edited since `watch_for_edits`, by name."""
        counts = torch_compat.write_counts(self.copies)
        return {
            service.name: self.copies[index]
            for index, service in enumerate(self.services)
            if service in self.used_through_data or counts[index] != self._write_counts[index]
        }

    def carry_edit_over(self, index: int, rounded: Callable[[int], Tensor | None]) -> None:
        """Apply the edits so far of one copy to its shard. The copy goes on counting as edited."""
        service = self.services[index]
        copy = self.copies[index]
        if service in self.used_through_data or torch_compat.write_count(copy) != self._write_counts[index]:
            _write_back(service, copy.detach(), rounded(index))

    def overwrite_copy(self, index: int, whole: Tensor) -> None:
        """Give one copy the values that its shards have, which is no edit of it."""
        _DATA.__get__(self.copies[index]).copy_(whole)

    def carry_edits_over(self, rounded: Callable[[int], Tensor | None]) -> bool:
        """Apply the edits of the copies since `watch_for_edits` to the shards. See Note [Edits to copies].

        It returns whether any values may have changed. `rounded` gives a shard as it arrives, if it is quantised on the
        way.
        """
        counts = self._write_counts
        requires_grad = self._required_grad
        self.watch_for_edits()
        if requires_grad != self._required_grad:
            for shard, before, now in zip(self.shards, requires_grad, self._required_grad, strict=True):
                if before != now:
                    shard.requires_grad_(now)
        if counts == self._write_counts and not self.used_through_data:
            return False
        for index, service in enumerate(self.services):
            if service in self.used_through_data or counts[index] != self._write_counts[index]:
                _write_back(service, self.copies[index].detach(), rounded(index))
        self.used_through_data.clear()
        return True

    def _shown(self) -> list[Any]:
        return [torch_compat.own_parameters(layer).get(name) for (layer, name), *_ in self.places]

    def _show(self, parameters: Sequence[nn.Parameter]) -> None:
        for parameter, places in zip(parameters, self.places, strict=True):
            for layer, name in places:
                torch_compat.set_parameter(layer, name, parameter)

    def _tell_services(self) -> None:
        for service, copy in zip(self.services, self.copies, strict=False):
            service.copy = copy
            _originals[id(copy)] = service


def _find_places(modules: Iterable[nn.Module], shards: Sequence[Tensor]) -> list[list[tuple[nn.Module, str]]]:
    """For each shard, the layers that hold it and its name there. A tied weight has several places."""
    places: dict[int, list[tuple[nn.Module, str]]] = {id(shard): [] for shard in shards}
    for module in modules:
        for layer in module.modules():
            for name, parameter in torch_compat.own_parameters(layer).items():
                if id(parameter) in places:
                    places[id(parameter)].append((layer, name))
    return list(places.values())


def _through_hooks(parameter: Tensor, split: SplitParameter, gradient: Tensor) -> Tensor:
    with torch_compat.without_subclass_hooks():
        hooks = torch_compat.gradient_hooks(parameter)
    if not hooks:
        return gradient
    whole = split.whole_gradient(gradient)
    for hook in hooks:
        changed = hook(whole)
        whole = whole if changed is None else changed
    return split.own_gradient(whole)


def _write_back(service: ParameterService, copy: Tensor, rounded: Tensor | None) -> None:
    """Copy this rank's rows of an edited copy to the shard. If the copy has less precision, refuse the edit."""
    shard = local_tensor(service.parameter).data
    rows = TensorLayout.of(service.parameter).within_slice.own_part(local_tensor(copy))
    if rounded is not None:
        if not torch.equal(rows.flatten(), rounded[: rows.numel()]):
            raise RuntimeError(
                f"{service.name} was edited during a step, where it is a rounded copy of the real weight. Edit it in "
                "a hook such as on_train_batch_end, or leave weight_compression out."
            )
    elif rows.dtype == shard.dtype:
        shard.copy_(rows)
        edits.before_edit(is_common=False)  # a use of `.data` may be one rank's alone
    elif not torch.equal(rows, shard.to(rows)):
        raise RuntimeError(
            f"{service.name} was edited during a step, where it is a {rows.dtype} copy of the real weight. Edit it in "
            "a hook such as on_train_batch_end, or pass mixed_precision='autocast' to gather in full precision."
        )
