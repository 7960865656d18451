"""Which of a block's arguments have a value for each token. A shape only suggests that, and the check decides."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.trees import Keys, leaves, map_leaves

# The axis of the tokens in the hidden states.
TOKEN_AXIS = 1
_MOST_GUESSES = 64

# A call's `args` and `kwargs`.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Role(NamedTuple):
    """The axes of a tensor that grow with the sequence, and the one of them that is divided. A mask has none."""

    growing: tuple[int, ...] = ()
    divided: int | None = None


class Roles(NamedTuple):
    """How a block is split."""

    arguments: Mapping[Keys, Role]
    # The divided axis of each tensor that it returns.
    outputs: Mapping[Keys, int | None]
    # The number of heads in each of its calls of attention.
    heads: tuple[int, ...] = ()
    # Whether it draws random numbers for something else than dropout.
    draws: bool = False


def tensors_by_keys(tree: object) -> dict[Keys, Tensor]:
    return {keys: leaf for keys, leaf in leaves(tree) if isinstance(leaf, Tensor)}


def map_by_keys(change: Callable[[Keys, Tensor], Tensor], tree: Any) -> Any:
    return map_leaves(lambda keys, leaf: change(keys, leaf) if isinstance(leaf, Tensor) else leaf, tree)


def keys_of_hidden_states(arguments: Arguments) -> Keys | None:
    """Those of the first tensor of floats, if it is laid out as (batch, tokens, width)."""
    floats = ((keys, tensor) for keys, tensor in tensors_by_keys(arguments).items() if tensor.is_floating_point())
    keys, first = next(floats, (None, None))
    return keys if first is not None and first.ndim == 3 else None


def signature_of(arguments: Arguments, length: int) -> Hashable:
    """It is equal for calls whose arguments have the same roles, and whose outputs are alike."""
    return tuple(
        (keys, leaf if isinstance(leaf, bool) else (leaf.ndim, _axes_of_size(leaf, length)))
        for keys, leaf in leaves(arguments)
        if isinstance(leaf, Tensor | bool)
    )


def guess_roles(arguments: Arguments, hidden: Keys) -> Iterator[dict[Keys, Role]]:
    """Yield roles for the tensors, the likeliest first. A width may equal the length, so there can be several."""
    tensors = tensors_by_keys(arguments)
    length = tensors.pop(hidden).shape[TOKEN_AXIS]
    # Tensors that look alike, such as the two rotary tables, share a guess.
    looks = {keys: (tensor.shape, _is_like_a_mask(keys, tensor)) for keys, tensor in tensors.items()}
    candidates = {look: _candidates(_axes_of_size(tensors[keys], length), *look) for keys, look in looks.items()}
    picks = itertools.islice(itertools.product(*(range(len(each)) for each in candidates.values())), _MOST_GUESSES**2)
    for pick in sorted(picks, key=sum)[:_MOST_GUESSES]:
        chosen = {look: roles[place] for (look, roles), place in zip(candidates.items(), pick, strict=True)}
        yield {hidden: Role((TOKEN_AXIS,), TOKEN_AXIS)} | {keys: chosen[look] for keys, look in looks.items()}


def _candidates(axes: tuple[int, ...], shape: torch.Size, is_like_a_mask: bool) -> list[Role]:
    if not axes:
        return [Role()]
    # A first axis is mostly the batch's.
    divided = [Role((axis,), axis) for axis in sorted(axes, key=lambda axis: axis == 0)]
    whole = [Role(growing) for growing in dict.fromkeys([axes[-2:], axes[-1:]])]
    is_square = axes[-2:] == (len(shape) - 2, len(shape) - 1)
    return [*whole, *divided, Role()] if is_like_a_mask or is_square else [*divided, *whole, Role()]


def _axes_of_size(tensor: Tensor, size: int) -> tuple[int, ...]:
    return tuple(axis for axis, its_size in enumerate(tensor.shape) if its_size == size)


def _is_like_a_mask(keys: Keys, tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool or "mask" in str(keys[-1])
