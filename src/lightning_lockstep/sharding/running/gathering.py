"""A unit's all-gather: the object that FSDP2 calls, which announces the gather and carries it over our groups.

A gather's *message* has a row from each rank: its packed shards, or their 8-bit form. Every rank, the owner too, reads
its weights from the message, so all compute with the same ones.

Note [Secondary shards]
When a forward pass ends, the ranks of a node can each keep a slice of the gathered weights. The backward pass then
gathers those slices, and never leaves the node. An edit of the shards in between sends it the long way. FSDP2 can do
this too, but only by putting the slices in the parameters' place, where users' hooks would meet them.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group, Pending
from lightning_lockstep.compression.wire import Payload, Wire
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call
from lightning_lockstep.layout import TensorLayout
from lightning_lockstep.sharding.running.calls import UNITS_ADVICE
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.torch_compat import local_tensor

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit


class _Secondary:
    """This rank's slice of the gathered weights. It is valid while the count of common edits is `edits`."""

    def __init__(self, rows: Tensor, edits: int) -> None:
        self._rows = rows
        self.edits = edits
        self._event = None if rows.is_cpu else torch.accelerator.current_stream(rows.device).record_event()

    def take(self) -> Tensor:
        """Return the slice, for use on the current stream."""
        if self._event is not None:
            stream = torch.accelerator.current_stream(self._rows.device)
            stream.wait_event(self._event)
            self._rows.record_stream(stream)
        return self._rows


class _Arrival(dist.Work):
    """A gather on CPU, which may go on in the background. FSDP2 waits for it, and then frees its buffer at once."""

    def __init__(self, pending: Pending | None) -> None:
        super().__init__()
        self._pending = pending

    def wait(self, timeout: object = None) -> bool:
        if self._pending is not None:
            self._pending.wait()
        return True


class AllGather:
    """What FSDP2 calls to gather one unit. It is the service for a backward pass, and the unit that for any other."""

    def __init__(self, unit: "Unit", secondary_group: dist.ProcessGroup | None, quantises: bool) -> None:
        self.number = -1  # `Control` gives it one
        self._unit = unit
        self._model = unit.model
        self._shard_group = unit.shard_group
        self.secondary_group = secondary_group
        self.quantises = quantises and self._shard_group.size() > 1
        self._secondary: _Secondary | None = None
        self._replay: Callable[[], bool] | None = None
        self._is_offloaded = local_tensor(unit.weights.shards[0]).is_cpu and self._model.context.device.type != "cpu"

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._model.streams.note_copy(self._is_offloaded)
        return self._model.buffers.take(size, dtype, device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work | None:
        context = self._model.context
        secondary = self._take_secondary() if torch_compat.in_backward() else None
        if context.safeguards.match_calls:
            with self._model.streams.computing():  # this rank may have to serve another first
                if not self._announce(from_secondary=secondary is not None):
                    secondary = None  # a rank that serves has no slice
        self._unit.note_gather()

        if secondary is not None:
            assert self.secondary_group is not None
            lane = _lane(context, self.secondary_group)
            job = functools.partial(lane.all_gather, output_tensor, secondary.take())
        elif self.quantises:
            lane = _lane(context, group)
            job = functools.partial(self._gather_quantised, lane, output_tensor, input_tensor)
        else:
            lane = _lane(context, group)
            job = functools.partial(lane.all_gather, output_tensor, input_tensor)
        pending = lane.start("all_gather", job)
        return _Arrival(pending) if output_tensor.is_cpu else None

    def serve(self) -> None:
        """Give this rank's shards to a gather whose result only other ranks need."""
        _gathered(_lane(self._model.context, self._shard_group), self._row(_pack(self._padded_shards())))

    def keep_secondary(self) -> None:
        """Keep this rank's slice of a unit that is about to be resharded. See Note [Secondary shards]."""
        group = self.secondary_group
        weights = self._unit.weights
        if group is None or not self._unit.fsdp.reshards_after_forward.is_on:
            return
        slices = []
        for shard, copy in zip(weights.shards, weights.copies, strict=True):
            length = TensorLayout.of(shard).padded_numel  # a copy's memory has the padding too
            rows = copy.detach().as_strided((self._shard_group.size(), length), (length, 1))
            slices.append(rows.chunk(group.size())[group.rank()])
        self._secondary = _Secondary(_pack(slices), edits.common_count)

    def follow_edit(self) -> None:
        """Take the slice anew from gathered weights that may have been edited.

        Only some ranks may think that they were, so none can gather anew for it.
        """
        if self._secondary is not None:
            self.keep_secondary()

    def drop_secondary(self) -> None:
        self._secondary = None

    def rounded(self, index: int) -> Tensor | None:
        """The padded shard of a parameter as it arrives, if it is quantised on the way."""
        if not self.quantises:
            return None
        payload = self._wire.slots[index].payload
        if not payload.is_quantised:
            return None
        wire = Wire([payload])
        shard = self._padded_shards()[index].unsqueeze(0)
        return wire.slots[0].read(wire.write([shard]), torch.empty_like(shard))[0]

    def _take_secondary(self) -> _Secondary | None:
        secondary, self._secondary = self._secondary, None
        is_current = secondary is not None and secondary.edits == edits.common_count
        return secondary if is_current else None

    def _announce(self, from_secondary: bool) -> bool:
        """Announce the gather, and return whether all ranks need it."""
        unit = self._unit
        if self._replay is None:
            self._replay = functools.partial(_replay, weakref.ref(unit), self._blank_service())
        name = f"gathering {unit.label}"
        if from_secondary:
            call = Call(f"{name} from its secondary shards for the backward pass", self.number, is_in_pass=True)
        elif torch_compat.in_backward():
            call = Call(f"{name} for the backward pass", self.number, replay=self._replay)
        elif self._model.calls.may_be_alone:
            call = Call(f"{name} without gradients", unit.number, alone=True, replay=self._replay)
        else:
            call = Call(name, unit.number, replay=self._replay)
        return self._model.context.control.announce(call, UNITS_ADVICE)

    def _blank_service(self) -> Callable[[], None]:
        """Make a function like `serve` that sends zeros, and that has no reference to the unit."""
        if self.quantises:
            size = self._wire.nbytes
            dtype = torch.uint8
        else:
            size, dtype = _packed_size(self._payloads())
        return functools.partial(_serve_blank, self._model.context, self._shard_group, size, dtype)

    def _payloads(self) -> list[Payload]:
        """What this rank contributes of each parameter."""
        payloads = []
        with torch_compat.without_subclass_hooks():
            for shard, policy in zip(self._unit.weights.shards, self._unit.fsdp.parameter_policies(), strict=True):
                dtype = policy.param_dtype if policy.param_dtype and shard.is_floating_point() else shard.dtype
                layout = TensorLayout.of(shard)
                payloads.append(Payload.of(torch.Size(layout.slice_box.sizes), layout.padded_numel, dtype))
        return payloads

    def _padded_shards(self) -> list[Tensor]:
        """This rank's shards as FSDP2 sends them: flat, padded and cast."""
        padded = []
        for shard, payload in zip(self._unit.weights.shards, self._payloads(), strict=True):
            values = local_tensor(shard).detach().flatten().to(self._model.context.device, payload.dtype)
            padded.append(values if len(values) == payload.numel else pad(values, (0, payload.numel - len(values))))
        return padded

    @functools.cached_property
    def _wire(self) -> Wire:
        return Wire(self._payloads())

    def _gather_quantised(self, lane: Group, output: Tensor, input: Tensor) -> None:
        message = _gathered(lane, self._row(input))
        for slot, columns in zip(self._wire.slots, self._split(output.view(lane.size, -1)), strict=True):
            slot.read(message, columns)

    def _row(self, packed: Tensor) -> Tensor:
        return self._wire.write(self._split(packed.unsqueeze(0))) if self.quantises else packed

    def _split(self, packed: Tensor) -> Sequence[Tensor]:
        payloads = (slot.payload for slot in self._wire.slots)
        return torch.split(
            packed, [payload.numel * payload.dtype.itemsize // packed.itemsize for payload in payloads], 1
        )


def _lane(context: ParallelContext, process_group: dist.ProcessGroup) -> Group:
    return context.world.second_lane(context.group(process_group))


def _pack(shards: Sequence[Tensor]) -> Tensor:
    """Join the shards as FSDP2 does: in bytes if their dtypes differ."""
    is_mixed = len({shard.dtype for shard in shards}) > 1
    return torch.cat([shard.view(torch.uint8) if is_mixed else shard for shard in shards], -1)


def _packed_size(payloads: Sequence[Payload]) -> tuple[int, torch.dtype]:
    """The length and the dtype of what `_pack` makes of them."""
    dtype = payloads[0].dtype if len({payload.dtype for payload in payloads}) == 1 else torch.uint8
    return sum(payload.numel * payload.dtype.itemsize for payload in payloads) // dtype.itemsize, dtype


def _gathered(lane: Group, mine: Tensor) -> Tensor:
    message = mine.new_empty(lane.size, mine.numel())
    lane.all_gather(message, mine)
    return message


def _serve_blank(context: ParallelContext, process_group: dist.ProcessGroup, size: int, dtype: torch.dtype) -> None:
    _gathered(_lane(context, process_group), torch.zeros(size, dtype=dtype, device=context.device))


def _replay(unit: "weakref.ref[Unit]", serve_blank: Callable[[], None]) -> bool:
    """Take part in a scheduled gather of the unit, or send zeros if the unit is gone.

    A schedule must not keep a model alive, and one rank may collect it sooner than another.
    """
    alive = unit()
    if alive is not None:
        alive.serve()
    else:
        serve_blank()
    return True
