"""Takes back what a stand-in has added to the lists and sums that the user's code keeps for the end of a loop.

What the step has gathered or reduced belongs to all ranks, and stays. It is known by being the same on all of them.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.fingerprint import digest, digest_of_batch
from lightning_lockstep.trees import map_type

# The owner's place, the name of its attribute, and perhaps a key in that.
_Place = tuple[Any, ...]
_COUNTS_ROWS = re.compile(r"(?!.*(step|iter|batch|epoch)).*(count|total|rows|samples|seen|num|correct|\bn\b)")
_MOST_KEYS = 256
_MOST_VALUES = 2**20


class _Slot(NamedTuple):
    holder: dict[Any, Any]
    key: Any

    @property
    def value(self) -> Any:
        return self.holder[self.key]


class Collected:
    """It looks at the attributes of `owners`, which are the same objects on all ranks."""

    def __init__(self, context: ParallelContext) -> None:
        self._context = context
        # For a list the slice that was appended, and for a sum the amount.
        self._additions: list[tuple[_Place, Any]] = []
        # All ranks set it alike.
        self.may_have_stand_ins = False

    def clear(self) -> None:
        self.forget_additions()
        self.may_have_stand_ins = False

    def forget_additions(self) -> None:
        self._additions.clear()

    @contextlib.contextmanager
    def noting(self, owners: Sequence[object]) -> Iterator[None]:
        """Note what the code inside adds."""
        before = {place: _mark(slot.value) for place, slot in _slots(owners).items()}
        yield
        for place, slot in _slots(owners).items():
            now = slot.value
            if isinstance(now, list):
                start = before.get(place, 0)
                if isinstance(start, int) and len(now) > start:
                    self._additions.append((place, slice(start, len(now))))
            elif place in before and _is_change(before[place], now):
                self._additions.append((place, _mark(now) - before[place]))

    def take_back(self, owners: Sequence[object]) -> None:
        """Every rank calls it, before the hooks that sum the loop up."""
        if not self.may_have_stand_ins:
            return
        control = self._context.control
        changed = control.sync("the end of the batches", [place for place, _ in self._additions])
        places = list(dict.fromkeys(place for theirs in changed for place in theirs))
        if places:
            slots = _slots(owners)
            mine = [_digest(slots[place].value) if place in slots else None for place in places]
            columns = zip(*control.sync("comparing what the steps have collected", mine), strict=True)
            own = {place for place, column in zip(places, columns, strict=True) if len(set(column)) > 1}
            for place, addition in reversed(self._additions):
                # A count of rows is the same on all ranks in any case. It goes with the sums that it divides.
                is_count = isinstance(addition, int) and _COUNTS_ROWS.match(str(place[-1]))
                if place in slots and (place in own or (own and is_count)):
                    _remove(slots[place], addition)
        self.clear()


def _slots(owners: Sequence[object]) -> dict[_Place, _Slot]:
    slots: dict[_Place, _Slot] = {}
    for number, owner in enumerate(owners):
        for name, value in vars(owner).items():
            if isinstance(value, dict) and len(value) <= _MOST_KEYS and not _is_torchs(owner, name):
                plain = [key for key in value if isinstance(key, str | int)]
                slots |= {(number, name, key): _Slot(value, key) for key in plain}
            else:
                slots[number, name] = _Slot(vars(owner), name)
    return {place: slot for place, slot in slots.items() if _can_collect(slot.value)}


def _is_torchs(owner: object, name: str) -> bool:
    return isinstance(owner, nn.Module) and name.startswith("_") and name in vars(nn.Module())


def _can_collect(value: object) -> bool:
    if type(value) is Tensor:
        return value.numel() <= _MOST_VALUES and not (value.is_sparse or value.is_meta or value.element_size() == 1)
    return type(value) in (list, int, float)


def _mark(value: Any) -> Any:
    return len(value) if isinstance(value, list) else value.detach().clone() if isinstance(value, Tensor) else value


def _is_change(before: Any, now: Any) -> bool:
    if (
        isinstance(before, Tensor)
        and isinstance(now, Tensor)
        and (before.shape, before.device) != (now.shape, now.device)
    ):
        return False
    return bool((now != before).any()) if isinstance(now, Tensor) else not isinstance(before, Tensor) and now != before


def _digest(value: object) -> bytes:
    return digest(digest_of_batch([value]))


def _remove(slot: _Slot, addition: Any) -> None:
    value = slot.value
    if isinstance(addition, slice):
        if isinstance(value, list) and len(value) == addition.stop - addition.start:
            # `torch.cat` refuses an empty list.
            value[:] = map_type(value, Tensor, lambda tensor: tensor[:0] if tensor.ndim else tensor)
        elif isinstance(value, list):
            del value[addition]
    elif not isinstance(value, list) and getattr(value, "shape", ()) == getattr(addition, "shape", ()):
        slot.holder[slot.key] = value - addition
