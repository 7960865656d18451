"""The values of a checkpoint that differ between the ranks, such as a DataModule's place in each rank's files."""

import hashlib
import pickle
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_lockstep.checkpoint.participants import gather_results
from lightning_lockstep.checkpoint.pieces import is_dense
from lightning_lockstep.checksums import checksums
from lightning_lockstep.comm import Group
from lightning_lockstep.trees import Keys, leaves, leaves_of_type, plain_keys

# What each rank adds to a checkpoint passes through rank 0's memory, so no one value may be larger than this.
MOST_BYTES = 16 << 20

_PLAIN_TYPES = (type(None), bool, int, float, str, bytes)


def is_small(value: object) -> bool:
    """Whether its tensors are ordinary ones, and not too large for each rank to save its own."""
    tensors = leaves_of_type(value, Tensor)
    if leaves_of_type(value, nn.Module) or not all(map(is_dense, tensors)):
        return False
    return sum(tensor.nbytes for tensor in tensors) <= MOST_BYTES


def is_plain(value: object) -> bool:
    """Whether it is small, and made only of what loads under `weights_only`."""

    def has_plain_types(part: Any) -> bool:
        if type(part) is dict:
            return all(map(has_plain_types, (*part, *part.values())))
        if type(part) in (list, tuple):
            return all(map(has_plain_types, part))
        return type(part) in (*_PLAIN_TYPES, Tensor)

    return has_plain_types(value) and is_small(value)


def digest(value: object) -> bytes | None:
    """A checksum of a small value. None if it cannot be pickled."""
    result = hashlib.blake2b(digest_size=16)
    for keys, leaf in leaves(value):
        try:
            result.update(repr(keys).encode())
            result.update(checksums([leaf])[0] if is_dense(leaf) else pickle.dumps(leaf))
        except (pickle.PicklingError, TypeError, AttributeError):
            return None
    return result.digest()


def unlike_first(values: Mapping[Keys, object], group: Group) -> dict[Keys, object]:
    """Those of this rank's values that rank 0 has too, but otherwise. Every rank of `group` calls it."""

    def digests() -> dict[Keys, bytes | None]:
        return {plain_keys(keys): digest(value) for keys, value in values.items() if is_small(value)}

    if group.size == 1:
        return {}
    everyones = gather_results(group, "Saving", digests)
    first, mine = everyones[0], everyones[group.rank]
    differing = {name for name, own in mine.items() if own and first.get(name) not in (None, own)}
    return {keys: value for keys, value in values.items() if plain_keys(keys) in differing}


def put_own_values(checkpoint: dict[str, Any], values: Mapping[Keys, object], ranks: int) -> None:
    """Put what `unlike_first` gave on this rank in the place of rank 0's."""
    for (*outer, key), value in values.items():
        holder = checkpoint
        for each in outer:
            holder = holder.get(each, {})
        if key in holder and value is not None:
            holder[key] = _own_unless_gathered(holder[key], value, ranks)


def _own_unless_gathered(first: Any, own: Any, ranks: int) -> Any:
    """Where the user's code has gathered all ranks' values on rank 0, the others hold only a placeholder."""
    if type(first) is dict and type(own) is dict and first.keys() == own.keys():
        return {key: _own_unless_gathered(first[key], own[key], ranks) for key in own}
    has_one_for_each = isinstance(first, list | tuple) and len(first) == ranks
    is_placeholder = own is None or (isinstance(own, list) and bool(own) and all(item is None for item in own))
    return first if has_one_for_each and is_placeholder else own
