"""Lets a rank finish reading or saving sharded tensors before the others edit their rows.

Note [Readers first]
A rank cannot know whether another is reading, and a wait before each edit would cost one for each parameter. So the
ranks wait before each *series* of edits. A series is what one line of the user's code does between two sync points,
until it comes back to a tensor. Once a rank has been seen to read alone, every edit up to the next sync point waits.

A read that comes too late all the same is an error: see Note [Stamps].
"""

from collections.abc import Hashable

from torch.utils.data import get_worker_info

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Control
from lightning_lockstep.control.places import call_site
from lightning_lockstep.sharding.living import stepping_optimizers


class Readers:
    """Decides which edits wait. Ranks that make the same edits decide alike. See Note [Readers first]."""

    def __init__(self) -> None:
        self._sync_points = -1
        self._series: dict[str, set[Hashable]] = {}  # the tensors that each line has edited
        self._position = 0
        self._latest: tuple[str, Hashable] | None = None
        self._step_has_closure = False

    def before_edit(self, tensor: Hashable) -> None:
        """Wait for the readers, if this edit begins a series. `tensor` stands for the same tensor on all ranks."""
        control = _control_if_readers()
        if control is None or self._is_optimizers_edit(control):
            return
        self._follow_sync_points(control)
        line = call_site()
        series = self._series.get(line)
        if series is None or (tensor in series and (line, tensor) != self._latest):
            if not control.wait_for_readers(self._position):  # this rank edits alone
                return
            series = self._series[line] = set()
        elif control.has_served_lone_rank:
            control.wait_for_readers(self._position)
        series.add(tensor)
        self._latest = (line, tensor)
        self._position += 1

    def before_step(self, has_closure: bool) -> None:
        """Note an optimizer's step. A strategy has it wait; without one it waits only for readers that were seen."""
        self._step_has_closure = has_closure
        control = None if has_closure else _control_if_readers()
        if control is None:
            return
        self._follow_sync_points(control)
        if control.has_served_lone_rank:
            control.wait_for_readers(self._position)
        self._position += 1

    def _follow_sync_points(self, control: Control) -> None:
        if self._sync_points != control.sync_points:
            self._sync_points = control.sync_points
            self._series.clear()
            self._position = 0

    def _is_optimizers_edit(self, control: Control) -> bool:
        """The Trainer's hooks run inside the step too, in its closure."""
        return bool(stepping_optimizers) and (control.is_in_update or not self._step_has_closure)


def _control_if_readers() -> Control | None:
    """The run's `Control`, if another rank may be reading and this one can serve it."""
    context = ParallelContext.existing()
    if context is None or not (context.safeguards.match_calls and context.control.may_have_readers):
        return None
    return None if torch_compat.in_backward() or get_worker_info() is not None else context.control


readers = Readers()
