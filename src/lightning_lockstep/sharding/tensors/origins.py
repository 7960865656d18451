"""Where a sharded tensor comes from, so that one rank can read it whole without the others.

Note [Origins]
The other ranks send their rows when they are asked, but they must be told of which tensor.

- A parameter has a service, and its gradient is found through it.
- What one rank has just computed from those, such as `p.grad.abs()`, the others do not have. It has a *recipe*, which
  is followed once more on whole operands. An edit of any shard ends that.
- What all ranks have made and kept, such as a moving average or an optimizer's state, has a *key*: a hash of the
  operation, of its operands' keys and of the number of sync points so far.

Any other tensor can only be gathered by all ranks together.

Note [Stamps]
Rows of two ranks belong together if they have one *stamp*: a hash of the key, the dtype and the edits so far. An edit
counts with the number of sync points before it, and with the stamps of its operands. The ranks compare stamps in each
gather on demand, and after they have written copies into weights. Tensors with one stamp go by their order.

For a parameter or a gradient, only the edits since the last sync point count. There all ranks have the same model.
"""

import functools
import hashlib
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.sharding.tensors.aliases import is_detached
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import leaves_of_type, map_type

if TYPE_CHECKING:
    from lightning_lockstep.sharding.tensors.gathering import ParameterService

_ORIGIN = "_lockstep_origin"
# On a gradient: the origin of its parameter.
_OWNER = "_lockstep_owner"
_MOST_OPERATIONS = 32  # in a recipe


class Origin:
    """What is known of one sharded tensor. Its aliases share it. See Note [Origins]."""

    def __init__(self, name: str, key: int) -> None:
        self.name = name  # of the parameter that it was made from
        self.key = key
        self.made_at = _moment()
        self._edits = 0  # a hash
        self._edited_at = -1
        self.recipe: Recipe | None = None
        # The user has moved it to the CPU, or what it was made from. It would lie there on one device too.
        self.was_moved_to_cpu = False
        # Set for a parameter and for its gradient. Any other tensor is known by its `values`.
        self.service: weakref.ref[ParameterService] | None = None
        self.is_gradient = False
        self.values: DTensor | None = None
        self._family = _Family()

    @property
    def is_weight(self) -> bool:
        return self.service is not None and not self.is_gradient

    @property
    def is_new_copy(self) -> bool:
        """Whether it was computed since the last sync point, perhaps by this rank alone."""
        return self.service is None and self.made_at == _moment()

    @property
    def edits(self) -> int:
        """A hash of the edits that count. See Note [Stamps]."""
        return self._edits if self.service is None or self._edited_at == _moment() else 0

    def stamp(self, tensor: Tensor) -> int:
        """The stamp of a tensor that has this origin. Python hashes whole numbers alike in all processes."""
        return hash((self.key, self.is_gradient, self.edits, _number_of(local_tensor(tensor).dtype)))

    def note_edit(self, operands: int = 0) -> None:
        """Count an edit, whose operands had that stamp."""
        moment = _moment()
        self._edits = hash((self.edits, moment, operands))
        self._edited_at = moment

    def register(self) -> None:
        """Let `with_key` find it."""
        self._family = _families.setdefault(self.key, self._family)
        self._family[:] = [*(member for member in self._family if member() is not None), weakref.ref(self)]

    def tensor(self) -> DTensor | None:
        """A tensor with its values. None if its parameter is gone or whole, or has another gradient by now."""
        if self.service is None:
            return self.values
        service = self.service()
        if service is None or not isinstance(service.parameter, DTensor):
            return None
        if not self.is_gradient:
            return service.parameter
        with torch_compat.without_subclass_hooks():
            gradient = service.parameter.grad
        return gradient if isinstance(gradient, DTensor) and origin_of(gradient) is self else None

    def write_count(self) -> int | None:
        tensor = self.tensor()
        return None if tensor is None else torch_compat.write_count(local_tensor(tensor))


class _Family(list[weakref.ref[Origin]]):
    """The origins that have one key, the oldest first. They keep it alive."""


_families: weakref.WeakValueDictionary[int, _Family] = weakref.WeakValueDictionary()


class Operand:
    """A sharded tensor as it was at one moment. It does not keep the tensor alive."""

    def __init__(self, origin: Origin, device: torch.device) -> None:
        self.origin = weakref.ref(origin)
        self.device = device
        self._write_count = origin.write_count()
        self.recipe = valid_recipe(origin)

    @property
    def is_unchanged(self) -> bool:
        origin = self.origin()
        return origin is not None and self._write_count is not None and origin.write_count() == self._write_count


class Recipe(NamedTuple):
    """The call that made a tensor, with an `Operand` for each sharded argument."""

    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    operations: int  # with those that made its operands
    # The operands that have no recipe of their own, also those of the earlier operations.
    sources: list[Operand]
    edit_count: int
    write_count: int  # of the result


def origin_of(tensor: Tensor) -> Origin | None:
    attributes = vars(tensor)
    origin: Origin | None = attributes.get(_ORIGIN)
    if origin is None and _OWNER in attributes:
        origin = attributes[_ORIGIN] = _of_gradient(attributes[_OWNER])
    return None if origin is None or is_detached(tensor) else origin


def stamp_of(tensors: Iterable[Tensor]) -> int:
    """One stamp for sharded tensors, in any order. See Note [Stamps]."""
    origins = ((origin_of(tensor), tensor) for tensor in tensors)
    return hash(sum(origin.stamp(tensor) for origin, tensor in origins if origin is not None))


@functools.cache
def _number_of(dtype: torch.dtype) -> int:
    return zlib.crc32(str(dtype).encode())


def note_stepped(tensors: Iterable[object]) -> None:
    """Count an optimizer's step as an edit of its parameters and its state. It may have gone past our tensor type."""
    for tensor in tensors:
        origin: Origin | None = vars(tensor).get(_ORIGIN) if isinstance(tensor, Tensor) else None
        if origin is not None:
            origin.note_edit()


def with_key(key: int) -> list[Origin]:
    """This rank's living origins that have the key, the oldest first."""
    members = (member() for member in _families.get(key, ()))
    return [origin for origin in members if origin is not None]


def valid_recipe(origin: Origin) -> Recipe | None:
    """The origin's recipe, if it would still give the tensor's values."""
    recipe = origin.recipe
    if recipe is None or recipe.edit_count != edits.count or recipe.write_count != origin.write_count():
        return None
    return recipe if all(source.is_unchanged for source in recipe.sources) else None


def note_parameter(service: "ParameterService") -> None:
    origin = Origin(service.name, _key(service.name))
    origin.service = weakref.ref(service)
    origin.register()
    vars(service.parameter)[_ORIGIN] = origin


def note_gradient(gradient: Tensor, parameter: Tensor) -> None:
    """Note whose gradient it is. Its origin is made on demand, as most gradients are read only to be cleared."""
    owner: Origin | None = vars(parameter).get(_ORIGIN)
    attributes = vars(gradient)
    if owner is not None and owner.service is not None and _OWNER not in attributes:
        attributes[_OWNER] = owner
        attributes.pop(_ORIGIN, None)


def _of_gradient(owner: Origin) -> Origin:
    origin = Origin(f"the gradient of {owner.name}", owner.key)
    origin.service = owner.service
    origin.is_gradient = True
    return origin


def share_origin(alias: Tensor, tensor: Tensor) -> None:
    """Note that `alias` has the memory of `tensor`."""
    origin = origin_of(tensor)
    if origin is not None:
        vars(alias)[_ORIGIN] = origin


def note_kept(tensor: DTensor, how: str, operands: Sequence[Tensor]) -> Origin | None:
    """Give a key to a new tensor, which was made from the sharded `operands` in the way that `how` names."""
    parents = [origin for origin in map(origin_of, operands) if origin is not None]
    if not parents:
        return None
    origin = Origin(parents[0].name, _key(how, [stamp_of([operand]) for operand in operands]))
    origin.was_moved_to_cpu = tensor.is_cpu and any(parent.was_moved_to_cpu for parent in parents)
    origin.values = torch_compat.wrap_like(tensor, local_tensor(tensor))  # the tensor itself would make a cycle
    origin.register()
    vars(tensor)[_ORIGIN] = origin
    return origin


def note_computed(result: object, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Give a key and a recipe to the result of a function that writes nothing and draws nothing."""
    if not isinstance(result, DTensor) or origin_of(result) is not None:
        return
    tensors = leaves_of_type((args, kwargs), DTensor)
    numbers = [value for value in (*args, *kwargs.values()) if isinstance(value, int | float)]
    origin = note_kept(result, f"{function.__name__}{numbers}", tensors)
    if origin is not None and result.is_cpu:
        origin.was_moved_to_cpu |= function is Tensor.cpu or not all(tensor.is_cpu for tensor in tensors)
    operands = {}
    for tensor in tensors:
        parent = origin_of(tensor)
        if parent is None:
            return
        operands[id(tensor)] = Operand(parent, local_tensor(tensor).device)
    operations = 1 + sum(operand.recipe.operations for operand in operands.values() if operand.recipe)
    if origin is None or operations > _MOST_OPERATIONS or function is torch.empty_like:
        return
    origin.recipe = Recipe(
        function,
        map_type((args, kwargs), DTensor, lambda tensor: operands[id(tensor)]),
        operations,
        [source for each in operands.values() for source in (each.recipe.sources if each.recipe else [each])],
        edits.count,
        torch_compat.write_count(local_tensor(result)),
    )


def _key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr((_moment(), parts)).encode(), digest_size=8).digest(), "little")


def _moment() -> int:
    return ParallelContext.latest.control.sync_points if ParallelContext.latest is not None else 0
