"""Lets the user's code run on substitutes for a model's tensors, and takes back whatever it does to the model."""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.replication.batchnorm.interception import keeping_to_one_rank
from lightning_lockstep.sharding.plain import as_plain
from lightning_lockstep.sharding.undoing import undoing_changes


@contextlib.contextmanager
def with_tensors_replaced(root: nn.Module, make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace each of the model's tensors by what `make` gives for it, until the block ends.

    Inside, the layers are unsharded, and have copies of their attributes. BatchNorm calls no other rank.
    """
    made: dict[int, Tensor] = {}

    def convert(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in made:
            tensor = make(value)
            is_new_parameter = isinstance(value, nn.Parameter) and tensor is not value
            made[id(value)] = nn.Parameter(tensor, value.requires_grad) if is_new_parameter else tensor
        return made[id(value)]

    with contextlib.ExitStack() as stack:
        layers = list(root.modules())
        for layer in layers:
            stack.enter_context(as_plain(layer))
            stack.enter_context(torch_compat.as_if_not_sharded(layer))
            vars(layer).update(torch_compat.copied_attributes(vars(layer), convert))
        stack.enter_context(undoing_changes(*layers))
        stack.enter_context(keeping_to_one_rank())
        yield
