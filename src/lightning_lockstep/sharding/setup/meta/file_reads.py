"""What `load_pretrained` writes into a meta tensor's history.

Note [Files in histories]
Reading a file is a write like any other. So what the program derives from a loaded weight, or writes over it, is
replayed. A tensor that still has the file's values needs no replay, and each rank reads only its rows of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import Box
from lightning_lockstep.sharding.setup.meta.history import (
    Contents,
    History,
    MetaView,
    Operation,
    operations_behind,
    writes_that_last,
)
from lightning_lockstep.sharding.setup.tensor_sources import TensorSource
from lightning_lockstep.sharding.setup.weight_files import SavedTensor

_COPIES = {"clone", "_to_copy", "copy_"}
# `fully_shard` pads a part with these.
_PADDINGS = {"new_zeros", "new_empty"}


@dataclass(frozen=True)
class FileRead:
    """An operator that fills its argument. A tied weight has several `sources`, and a rank without the files none."""

    path: Path
    sources: Sequence[TensorSource]

    def __call__(self, tensor: Tensor) -> None:
        if not self.sources:
            raise FileNotFoundError(
                f"This rank lacks the files in {self.path}, and the program computes with their weights before the "
                "model is set up. Put the files on every node."
            )
        if tensor.numel():
            tensor.copy_(self.sources[0].read(Box.whole(tensor.shape)))

    def record(self, tensor: Tensor, device: torch.device) -> None:
        view = MetaView.of(tensor)
        view.history.writes.append(Operation(self, (view,), {}, device, reads=[], changes=[view], results={}))
        if view.covers_storage or view.history.contents is not Contents.LOST:
            view.history.contents = Contents.KNOWN


@dataclass(frozen=True)
class _Cast:
    """The values of `base`, rounded as a tensor of `dtype` has rounded them."""

    base: TensorSource
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, box: Box) -> Tensor:
        return self.base.read(box).to(self.dtype)

    def origins(self) -> Iterator[SavedTensor]:
        return self.base.origins()


def involves_file(history: History) -> bool:
    """Whether the storage was loaded, or computed from one that was."""
    seen = {history}
    pending = [history]
    while pending:
        for operation in pending.pop().writes:
            if isinstance(operation.operator, FileRead):
                return True
            new = {view.history for view in operation.reads} - seen
            seen |= new
            pending += new
    return False


def unchanged_source(view: MetaView, preferred: TensorSource | None = None) -> TensorSource | None:
    """The source whose values the tensor has, if it was at most copied and cast since. Of several, `preferred`."""
    dtypes: list[torch.dtype] = []
    before = float("inf")
    while True:
        last = next(writes_that_last(view.history, before), None)
        if last is None or last.written != [view]:
            return None
        if isinstance(last.operator, FileRead):
            break
        if _name(last) not in _COPIES or len(last.reads) != 1 or last.reads[0].shape != view.shape:
            return None
        view, before = last.reads[0], last.number
        if view.dtype != last.written[0].dtype:
            dtypes.append(view.dtype)
    sources = last.operator.sources
    if not sources:
        return None
    source: TensorSource = preferred if preferred is not None and preferred in sources else sources[0]
    for dtype in reversed(dtypes):
        source = _Cast(source, dtype)
    return source


def is_cut_from(history: History, source: TensorSource) -> bool:
    """Whether a shard was made of `source` by copying alone."""
    operations = operations_behind([history])
    reads = [each.operator for each in operations if isinstance(each.operator, FileRead)]
    others = [each for each in operations if not isinstance(each.operator, FileRead)]
    are_copies = all(_name(each) in _PADDINGS or (_name(each) in _COPIES and each.reads) for each in others)
    return are_copies and all(source in read.sources for read in reads)


def _name(operation: Operation) -> str:
    return torch_compat.operator_name(operation.operator)
