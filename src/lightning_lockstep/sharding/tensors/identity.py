"""Gives a parameter other contents, and keeps the object.

Note [Same object]
Lists, optimizers, weak references and sets of ids all refer to a parameter's Python object. So sharding, allocating and
unsharding move the new contents into that object, and its attributes and hooks stay on it.

DTensor has slots, and Python cannot add slots to a living object. A sharded parameter therefore gets the class
`ShardedParameter`, which has DTensor's members and no slots. Its `__class__` names DTensor's subclass, as a proxy's
does, so `isinstance` and torch's dispatcher take it for a DTensor.
"""

import functools
from collections.abc import Callable

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.tensors.readers import readers
from lightning_lockstep.sharding.tensors.sharded import WHOLE_CLASS, ShardedParameter, ShardedTensor
from lightning_lockstep.torch_compat import local_tensor


def can_keep_object(tensor: Tensor) -> bool:
    """Whether it can become a plain tensor in place. What the user's own `fully_shard` has made cannot."""
    return not issubclass(type(tensor), DTensor)


def users_attributes(tensor: Tensor) -> dict[str, object]:
    """The attributes of a tensor that are neither its contents, nor FSDP2's, nor ours."""
    internal = {*torch_compat.content_attributes(tensor), torch_compat.PARAMETER_MARK, "__class__"}
    return {
        name: value
        for name, value in vars(tensor).items()
        if name not in internal and not name.startswith(("_lockstep", "_fsdp"))
    }


def whole_class(tensor: Tensor) -> type:
    """The class that a sharded parameter had when it was whole, if that was a subclass of `nn.Parameter`."""
    kind: type = vars(tensor).get(WHOLE_CLASS, nn.Parameter)
    return kind


def become(tensor: Tensor, source: Tensor) -> None:
    """Move the contents of `source` into `tensor`. `source` must not be used again. See Note [Same object]."""
    with torch_compat.without_subclass_hooks():
        if isinstance(source, DTensor):
            kind, attributes = _as_sharded(tensor)
        else:
            kind, attributes = _as_whole(tensor, source)
        attributes = vars(source) | attributes | torch_compat.content_attributes(source)
        had_plain_values = not torch_compat.content_attributes(tensor)
        former = torch_compat.move_contents(source, tensor, kind)
        vars(tensor).clear()
        for name, value in attributes.items():
            if name in torch_compat.content_attributes(source):
                setattr(tensor, name, value)  # it may be a slot
            else:
                vars(tensor)[name] = value
        if had_plain_values:  # a graph, such as that of `parameter.clone()`, may keep them alive
            former.data = former.detach().new_empty(0)


def _as_sharded(tensor: Tensor) -> tuple[type, dict[str, object]]:
    """The class and the attributes that `tensor` has as a sharded one."""
    if isinstance(tensor, DTensor):
        return type(tensor), dict(vars(tensor))
    attributes = users_attributes(tensor)
    if type(tensor) is not nn.Parameter and nn.Parameter in type(tensor).__mro__:
        attributes[WHOLE_CLASS] = type(tensor)
        attributes["__class__"] = _apparent_class(type(tensor))
    return ShardedParameter, attributes


def _as_whole(tensor: Tensor, source: Tensor) -> tuple[type, dict[str, object]]:
    """The class and the attributes that `tensor` has with the contents of `source`."""
    if type(source) not in (Tensor, nn.Parameter):
        return type(source), users_attributes(tensor)
    if isinstance(tensor, DTensor):
        return whole_class(tensor), users_attributes(tensor)
    return type(tensor), dict(vars(tensor))


@functools.cache
def _apparent_class(kind: type) -> type:
    """A class for `isinstance` alone, by which a sharded parameter still counts as one of the user's `kind`."""
    return type(kind.__name__, (ShardedTensor, kind), {})


def swap_tensors(original: Callable[[Tensor, Tensor], None], first: Tensor, second: Tensor) -> None:
    """Stand in for `torch.utils.swap_tensors`, by which `Module.to` puts a converted DTensor into its parameter.

    torch's own would refuse a parameter with a weak reference, and take the attributes off any other.
    """
    if type(first) is not ShardedParameter or not isinstance(second, DTensor):
        original(first, second)
        return
    old = local_tensor(first)
    new = local_tensor(second)
    if new.dtype != old.dtype:
        readers.before_edit("dtypes")
    if (new.device, new.dtype, new.data_ptr()) != (old.device, old.dtype, old.data_ptr()):
        become(first, second)
