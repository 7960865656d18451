"""A unit's all-gather, plugged into FSDP2 and carried by our groups.

A gather's *message* has a row from each rank: its packed shards, or their 8-bit form. Every rank, the owner too, reads
its weights from the message, so all compute with the same ones.

Note [Secondary shards]
When a forward pass ends, the ranks of a node can each keep a slice of the gathered weights. The backward pass then
gathers those slices, and never leaves the node. An edit of the shards in between sends it the long way. FSDP2 can do
this too, but only by putting the slices in the parameters' place, where users' hooks would meet them.
"""

import enum
import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group, Pending
from lightning_lockstep.compression.wire import Part, Wire
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.sharding.traffic import Collective


class Source(enum.Enum):
    SHARDS = enum.auto()
    SECONDARY = enum.auto()
    EARLY = enum.auto()  # see Note [Early gathers]


class _Kept:
    """Rows that one stream or thread makes, for a later gather. They hold while `Job.shared_edits` is `edits`."""

    def __init__(self, rows: Tensor, edits: int, pending: Pending | None = None) -> None:
        self._rows, self.edits, self._pending = rows, edits, pending
        self._event = None if rows.is_cpu else torch.accelerator.current_stream(rows.device).record_event()

    def wait(self) -> None:
        if self._pending is not None:
            self._pending.wait()

    def take(self) -> Tensor:
        self.wait()
        if self._event is not None:
            stream = torch.accelerator.current_stream(self._rows.device)
            stream.wait_event(self._event)
            self._rows.record_stream(stream)
        return self._rows


class AllGather(Collective):
    def __init__(
        self,
        context: ParallelContext,
        fsdp: torch_compat.FsdpUnit,
        shards: dist.ProcessGroup,
        secondary: dist.ProcessGroup | None,
        quantises: bool,
    ) -> None:
        self._context, self._fsdp, self._shard_group = context, fsdp, shards
        self.secondary_group, self.quantises = secondary, quantises and shards.size() > 1
        self.is_plain = secondary is None and not self.quantises
        self._source = Source.SHARDS
        self._finish: Callable[[], object] | None = None
        self._secondary: _Kept | None = None
        self._early: _Kept | None = None

    def choose_source(self) -> Source:
        """For the coming gather. A pass without gradients, which one rank may make alone, leaves what is kept."""
        if torch_compat.in_backward():
            source, kept = Source.SECONDARY, self._secondary
        else:
            source, kept = Source.EARLY, self._early if torch.is_grad_enabled() else None
        self._source = source if kept is not None and kept.edits == self._context.job.shared_edits else Source.SHARDS
        return self._source

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        output, pending = output_tensor.view(group.size(), -1), None
        if self._source is Source.EARLY:
            assert self._early is not None
            early, self._early = self._early, None
            self._finish = lambda: self._read(early.take(), output)  # in the lane it would queue behind later gathers
            if not output.is_cpu:
                self.wait()
        elif self._source is Source.SECONDARY:
            assert self._secondary is not None and self.secondary_group is not None
            lane, mine, self._secondary = _lane(self._context, self.secondary_group), self._secondary.take(), None
            pending = lane.start("all_gather", functools.partial(lane.all_gather, output, mine))
        elif self.quantises:
            lane = _lane(self._context, group)
            pending = lane.start("all_gather", lambda: self._read(_gathered(lane, self._row(input_tensor)), output))
        else:
            lane = _lane(self._context, group)
            pending = lane.start("all_gather", functools.partial(lane.all_gather, output, input_tensor))
        if pending is not None:
            self._finish = pending.wait

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()

    def serve(self) -> None:
        _gathered(_lane(self._context, self._shard_group), self._row(_pack(self._fsdp.gather_inputs())))

    def blank_service(self) -> Callable[[], None]:
        """Like `serve`, with zeros, and without a reference to the unit."""
        like = self._wire.blank(1, torch.device("meta")) if self.quantises else _pack(self._fsdp.gather_inputs("meta"))
        return functools.partial(_serve_blank, self._context, self._shard_group, like)

    def keep_secondary(self) -> None:
        """The unit is about to be resharded. See Note [Secondary shards]."""
        if (group := self.secondary_group) is not None and self._fsdp.reshards_after_forward:
            rows = self._fsdp.gathered_rows(self._shard_group.size())
            mine = _pack([each.chunk(group.size())[group.rank()] for each in rows])
            self._secondary = _Kept(mine, self._context.job.shared_edits)

    def drop_secondary(self) -> None:
        self._secondary = None

    def start_early(self, edits: int) -> None:
        """Gather for the forward pass that comes when `Job.shared_edits` is `edits`."""
        lane, mine = _lane(self._context, self._shard_group), self._row(_pack(self._fsdp.gather_inputs()))
        with self._fsdp.on_gather_stream(mine):
            message = mine.new_empty(lane.size, mine.numel())
            pending = lane.start("all_gather", functools.partial(lane.all_gather, message, mine))
            self._early = _Kept(message, edits, pending)

    def drop_early(self) -> bool:
        """Whether there was a message that no pass has used."""
        early, self._early = self._early, None
        if early is not None:
            early.wait()
        return early is not None

    def follow_edit(self) -> None:
        """The gathered weights may have been edited. Only some ranks may think so, so none can gather anew for it."""
        if self._secondary is not None:
            self.keep_secondary()
        if (early := self._early) is not None and not self.quantises:
            early.wait()
            self._early = _Kept(_pack(self._fsdp.gathered_rows(self._shard_group.size())), early.edits)

    def rounded(self, index: int) -> Tensor | None:
        """The padded shard of a parameter as it arrives, if it is quantised on the way."""
        if not self.quantises or not (part := self._wire.slots[index].part).is_quantised:
            return None
        wire, shard = Wire([part]), self._fsdp.gather_inputs()[index].unsqueeze(0)
        return wire.slots[0].read(wire.write([shard]), torch.empty_like(shard))[0]

    @functools.cached_property
    def _wire(self) -> Wire:
        pairs = zip(self._fsdp.parameters, self._fsdp.gather_inputs("meta"), strict=True)
        return Wire(Part.of(parameter.shape, shard.numel(), shard.dtype) for parameter, shard in pairs)

    def _row(self, packed: Tensor) -> Tensor:
        return self._wire.write(self._split(packed.unsqueeze(0))) if self.quantises else packed

    def _read(self, message: Tensor, output: Tensor) -> None:
        if not self.quantises:
            output.copy_(message)
            return
        for slot, part in zip(self._wire.slots, self._split(output), strict=True):
            slot.read(message, part)

    def _split(self, packed: Tensor) -> Sequence[Tensor]:
        parts = (slot.part for slot in self._wire.slots)
        return torch.split(packed, [part.numel * part.dtype.itemsize // packed.itemsize for part in parts], 1)


def _lane(context: ParallelContext, process_group: dist.ProcessGroup) -> Group:
    return context.world.second_lane(context.group(ranks=process_group))


def _pack(shards: Sequence[Tensor]) -> Tensor:
    """As FSDP2 does: in bytes if the dtypes differ."""
    is_mixed = len({shard.dtype for shard in shards}) > 1
    return torch.cat([shard.view(torch.uint8) if is_mixed else shard for shard in shards], -1)


def _gathered(lane: Group, mine: Tensor) -> Tensor:
    message = mine.new_empty(lane.size, mine.numel())
    lane.all_gather(message, mine)
    return message


def _serve_blank(context: ParallelContext, process_group: dist.ProcessGroup, like: Tensor) -> None:
    _gathered(_lane(context, process_group), torch.zeros_like(like, device=context.device))
