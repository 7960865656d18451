"""Takes back what a stand-in has added to the lists and sums that the user's code keeps for the end of a loop.

A value that is the same on all ranks stays: it may count steps, or the step may have gathered or reduced it. Later
training steps may read anything, so in training only lists of rows are touched, and only until the next epoch.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.fingerprint import digest, digest_of_batch
from lightning_lockstep.trees import map_type, search

# The owner's place, the name of its attribute, and perhaps a key in that.
_Place = tuple[Any, ...]
_MOST_KEYS = 256
_MOST_VALUES = 2**20
_SUMS_STAY = (
    "a rank had no row in an evaluation's last batch, and ran a repeated one. That row stays in {}, because we cannot "
    "tell whether {} counts it too. Use self.log or torchmetrics, or a number of rows that divides among the ranks."
)


class _Slot(NamedTuple):
    holder: dict[Any, Any]
    key: Any

    @property
    def value(self) -> Any:
        return self.holder[self.key]


class Collected:
    """It looks at the attributes of `owners`, which are the same objects on all ranks."""

    def __init__(self, context: ParallelContext, is_training: bool = False) -> None:
        self._context = context
        self._is_training = is_training
        # The lists that were shortened in training, each with its entries before and after.
        self._shortened: list[tuple[list[Any], list[Any], list[Any]]] = []
        # For a list the slice that was appended, and for a sum the amount.
        self._additions: list[tuple[_Place, Any]] = []
        # All ranks set it alike.
        self.may_have_stand_ins = False

    def put_back(self) -> None:
        """Restore the lists that the user's code has kept as they were."""
        for entries, before, after in reversed(self._shortened):
            if len(entries) == len(after) and all(map(operator.is_, entries, after)):
                entries[:] = before
        self._shortened.clear()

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
                if isinstance(start, int) and len(now) > start and (not self._is_training or _has_rows(now[start:])):
                    self._additions.append((place, slice(start, len(now))))
            elif not self._is_training and place in before and _is_change(before[place], now):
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
            sums = [place for place in places if place in slots and not isinstance(slots[place].value, list)]
            alike = [place for place in sums if place not in own]
            if alike and own.intersection(sums):  # one may be the count that divides the others
                differing = [place for place in sums if place in own]
                self._context.notice("repeated_rows", _SUMS_STAY.format(_names(differing), _names(alike)))
                own.difference_update(sums)
            for place, addition in reversed(self._additions):
                if place in slots and place in own:
                    self._take_back(slots[place], addition)
        self.clear()

    def _take_back(self, slot: _Slot, addition: Any) -> None:
        if not self._is_training:
            _remove(slot, addition)
        elif isinstance(slot.value, list):
            before = list(slot.value)
            _remove(slot, addition)
            self._shortened.append((slot.value, before, list(slot.value)))


def _has_rows(entries: list[Any]) -> bool:
    return any(tensor.ndim for tensor in search(entries, Tensor, depth=4))


def _names(places: list[_Place]) -> str:
    return ", ".join(".".join(map(str, place[1:])) for place in places)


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
