"""Tells from two stalled ranks' logs whether each waits for the other."""

from typing import NamedTuple

from lightning_lockstep import torch_compat
from lightning_lockstep.comm.health import Health
from lightning_lockstep.control.call_log import CallLog, call_site

_OURS = ""


class Standstill(NamedTuple):
    """How far a rank has come with the collectives of each of torch's process groups, and of our own log.

    `unfinished` has the group, the number and the operation of each that the rank waits for.
    """

    rounds: int
    begun: dict[str, int]
    unfinished: list[tuple[str, int, str]]

    @classmethod
    def of(cls, health: Health, log: CallLog) -> "Standstill":
        unfinished = torch_compat.unfinished_collectives()
        if health.waiting_since is not None and not health.is_at_sync_point:
            unfinished.append((_OURS, log.unchecked, ""))
        return cls(health.rounds, torch_compat.collectives_begun_by_group() | {_OURS: log.unchecked}, unfinished)

    def is_deadlocked_with(self, other: "Standstill") -> bool:
        theirs = {(group, number): operation for group, number, operation in other.unfinished}
        if any(theirs.get((group, number), operation) != operation for group, number, operation in self.unfinished):
            return True
        return self._waits_for(other) and other._waits_for(self)

    def _waits_for(self, other: "Standstill") -> bool:
        if self.rounds % 2 and other.rounds < self.rounds:  # at a sync point that the other has not reached
            return True
        is_comparable = self.rounds // 2 == other.rounds // 2  # our log's count starts anew at each sync point
        return any(
            other.begun.get(group, number) < number and (group != _OURS or is_comparable)
            for group, number, _ in self.unfinished
        )


def describe_stall(health: Health) -> str:
    """This rank's call, file and line."""
    if health.waiting_since is not None:
        return f"{health.call}, at {call_site()}"
    if unfinished := torch_compat.unfinished_collectives():
        return f"torch.distributed's {unfinished[0][2]}, at {call_site()}"
    return f"no collective call, at {call_site()}"
