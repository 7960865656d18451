"""Settles what units have changed as they ran, where some ranks ran them more often than others.

A unit may update its buffers in each call, as spectral norm does. One device would have made every call that any rank
has, so all take the buffers of the rank that made the most. An edit of a unit's weights reaches only the shards of the
ranks that ran it, and the edited copy is gone by now. That is an error.
"""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.replication.state import broadcast_tensors
from lightning_lockstep.sharding.running.unit import Unit, outside_inner_units

if TYPE_CHECKING:
    from lightning_lockstep.sharding.model import ShardedModel


class _UnitReport(NamedTuple):
    calls: int
    was_edited: bool
    # The shape and the dtype of each buffer, by name.
    buffers: dict[str, tuple[torch.Size, torch.dtype]]


class RunCounts:
    """How often this rank has trained each of a model's units since the ranks last compared."""

    def __init__(self, model: "ShardedModel") -> None:
        self._model = model
        self._calls: Counter[Unit] = Counter()
        self._edited: set[Unit] = set()

    def note_call(self, unit: Unit) -> None:
        self._calls[unit] += 1

    def note_edit(self, unit: Unit) -> None:
        self._edited.add(unit)

    def digest(self) -> int:
        return hash(tuple(self._calls[unit] for unit in self._model.units))

    def compare(self, digests: set[int]) -> None:
        """Begin to count anew. Every rank calls it, right after a sync point that has carried each one's `digest`."""
        try:
            if len(digests) > 1:
                self._settle()
        finally:
            self._calls.clear()
            self._edited.clear()

    def _settle(self) -> None:
        model = self._model
        mine = [self._report(unit) for unit in model.units]
        for unit, *reports in zip(model.units, *model.context.world.channel.gather_objects(mine), strict=True):
            calls = [report.calls for report in reports]
            if len(set(calls)) == 1:
                continue
            if any(report.was_edited for report in reports):
                raise LockstepError(
                    f"{unit.label} edits its weights or uses their `.data` as it runs, and the ranks have run it "
                    "unequally often, so only some shards would get the edit. Edit them in a hook such as "
                    "on_train_batch_end, or choose an auto_wrap_policy that picks a module around it."
                )
            if model.context.safeguards.sync_buffers:
                self._share_buffers(unit, reports, source=calls.index(max(calls)))

    def _report(self, unit: Unit) -> _UnitReport:
        layout = {name: (buffer.shape, buffer.dtype) for name, buffer in _buffers(unit).items()}
        return _UnitReport(self._calls[unit], unit in self._edited, layout)

    def _share_buffers(self, unit: Unit, reports: list[_UnitReport], source: int) -> None:
        """A buffer that has another shape on some rank stays each one's own."""
        context = self._model.context
        for name, buffer in _buffers(unit).items():
            if all(report.buffers.get(name) == (buffer.shape, buffer.dtype) for report in reports):
                broadcast_tensors([buffer], context.group(context.dims.model, buffer.device), source)


def _buffers(unit: Unit) -> dict[str, Tensor]:
    layers = (layer for module in unit.modules for layer in outside_inner_units(module))
    return torch_compat.own_persistent_buffers((f"{index}.", layer) for index, layer in enumerate(layers))
