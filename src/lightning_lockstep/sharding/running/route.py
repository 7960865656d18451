"""Asks autograd which units a backward pass will go through, and finds where each must be opened. See Note [Exits].

The answer must be the same on all ranks. So it may depend on the graph, but not on which tensors a rank still holds.
"""

import bisect
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.running.calls import Purpose, UnitCall

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit


@dataclass
class Route:
    """The units that one backward pass goes through, and where each is to be opened."""

    is_entered: bool = False
    # The units that the pass has yet to reach, the next one last. They are fetched ahead in this order.
    coming: list["Unit"] = field(default_factory=list)
    # Those that it enters by no exit: to be opened when it begins, or when the call that followed theirs has closed.
    open_at_once: list["Unit"] = field(default_factory=list)
    open_after: defaultdict[UnitCall, list["Unit"]] = field(default_factory=lambda: defaultdict(list))
    # Those of them that no entry is sure to be the last node of.
    stay_open: set["Unit"] = field(default_factory=set)

    def advance_to(self, unit: "Unit") -> None:
        """Drop `unit` from those that are coming, with all that the pass was to reach before it."""
        for index in reversed(range(len(self.coming))):
            if self.coming[index] is unit:
                del self.coming[index:]
                return


class RouteFinder:
    """Remembers the calls that a backward pass may go through, and finds the `Route` of each pass."""

    def __init__(self) -> None:
        self._with_entry: weakref.WeakSet[UnitCall] = weakref.WeakSet()  # their nodes keep them alive
        # A call without an entry shows only by its unit's weights, so each unit's latest stands for all.
        self._without_entry: dict[Unit, UnitCall] = {}
        # Those of the latest forward pass that get their nodes only when they are repeated.
        self._reentrant: list[UnitCall] = []

    def add(self, call: UnitCall) -> None:
        """Remember a call that has ended."""
        if call.purpose is Purpose.REENTRANT:
            self._reentrant.append(call)
        elif call.entry is None:
            self._without_entry[call.unit] = call
        else:
            self._with_entry.add(call)

    def begin_forward_pass(self) -> None:
        self._reentrant.clear()

    def find(self, units: Sequence["Unit"]) -> Route:
        """Find the route of the backward pass that is under way."""
        route = Route()
        by_exit = []
        by_no_exit = []
        closing = []  # the calls whose entry the pass will run
        for call in list(self._with_entry):
            runs_entry = _will_run(call.entry)
            if runs_entry:
                closing.append(call)
            if _will_run(call.exit):
                by_exit.append(call)
            elif runs_entry:
                by_no_exit.append(call)

        entered = {call.unit for call in (*by_exit, *by_no_exit)}
        for unit in units:
            latest = self._without_entry.get(unit)
            if unit in entered and unit.is_pinned:  # something may have resharded it
                route.open_at_once.append(unit)
            if (latest is not None or unit not in entered) and torch_compat.will_reach_any(unit.weights.copies):
                route.stay_open.add(unit)
                if latest is None:
                    route.open_at_once.append(unit)
                else:
                    by_no_exit.append(latest)
                    if not torch_compat.retains_graph():
                        del self._without_entry[unit]

        closing.sort(key=lambda call: call.began)
        for call in sorted(by_no_exit, key=lambda call: -call.ended):
            following = bisect.bisect(closing, call.ended, key=lambda call: call.began)
            opened = route.open_after[closing[following]] if following < len(closing) else route.open_at_once
            opened.append(call.unit)
        calls = sorted([*by_exit, *by_no_exit, *self._reentrant], key=lambda call: call.ended)
        route.coming = [call.unit for call in calls]
        route.is_entered = bool(by_exit or by_no_exit or route.open_at_once)
        return route


def _will_run(node: "weakref.ref[object] | None") -> bool:
    alive = None if node is None else node()
    return alive is not None and torch_compat.will_run(alive)
