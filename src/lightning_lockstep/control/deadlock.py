"""Tells from two stalled ranks' logs whether each waits for the other."""

from typing import NamedTuple

from lightning_lockstep import torch_compat
from lightning_lockstep.comm.health import Health
from lightning_lockstep.control.call_log import CallLog
from lightning_lockstep.control.places import call_site

# Stands for the calls of our own log, among the names of torch's process groups.
_OURS = ""


class Standstill(NamedTuple):
    """How far a stalled rank has come. It travels as JSON."""

    # Its `Health.rounds`, which is odd while it is in a check.
    rounds: int
    # How many collectives it has begun in each group.
    begun: dict[str, int]
    # The group, the number and the operation of each collective that it waits for.
    unfinished: list[tuple[str, int, str]]

    @classmethod
    def of(cls, health: Health, log: CallLog) -> "Standstill":
        unfinished = torch_compat.unfinished_collectives()
        if health.waiting_since is not None and not health.is_in_check:
            unfinished.append((_OURS, log.unchecked, ""))
        return cls(health.rounds, torch_compat.collectives_begun_by_group() | {_OURS: log.unchecked}, unfinished)

    def is_deadlocked_with(self, other: "Standstill") -> bool:
        return self._is_mismatched_with(other) or (self.waits_for(other) and other.waits_for(self))

    def _is_mismatched_with(self, other: "Standstill") -> bool:
        """Whether the two ranks have begun different operations as the same collective of a group."""
        theirs = {(group, number): operation for group, number, operation in other.unfinished}
        return any(theirs.get((group, number), operation) != operation for group, number, operation in self.unfinished)

    def waits_for(self, other: "Standstill") -> bool:
        """Whether this rank is in a check or a collective that the other has not reached."""
        is_in_check = self.rounds % 2 == 1
        if is_in_check and other.rounds < self.rounds:
            return True
        logs_are_comparable = self.rounds // 2 == other.rounds // 2  # the log's count starts anew at each check
        return any(
            other.begun.get(group, number) < number and (group != _OURS or logs_are_comparable)
            for group, number, _ in self.unfinished
        )


def describe_stall(health: Health) -> str:
    """Name the call that this rank stands in, with its file and line."""
    if health.waiting_since is not None:
        return f"{health.call}, at {call_site()}"
    unfinished = torch_compat.unfinished_collectives()
    if unfinished:
        _, _, operation = unfinished[0]
        return f"torch.distributed's {operation}, at {call_site()}"
    return f"no collective call, at {call_site()}"
