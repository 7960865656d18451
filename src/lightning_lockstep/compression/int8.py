"""Gradients sent as 8-bit integers, with error feedback.

Each rank quantises what it has for each other rank, and the owner of a shard takes the mean in floats. For an
all-reduce the owner quantises that mean, and all gather it. So a value is rounded once or twice, at any number of
ranks.

Note [Nodes first]
If every rank sent its own values, a node of eight would put twice as many bytes on the network as a plain
reduce-scatter does. So a node's ranks first average exactly, each taking a portion of the rows, and only that is
quantised. It also divides the residuals of a sharded model among the node's ranks.

Note [Small residuals]
A residual is at most half a step, so it need not be guarded like PowerSGD's, by a second copy. It is kept in bf16, and
is cleared after a gradient that was not finite. A parameter that no rank has used loses it.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_lockstep.comm import Group
from lightning_lockstep.compression.compressor import CompressedSize, Compressor, Scattered, Topology
from lightning_lockstep.compression.packing import as_real, average
from lightning_lockstep.compression.wire import Payload, Wire
from lightning_lockstep.layout import own_rows, padded_rows

_RESIDUAL_DTYPE = torch.bfloat16


class _Portion(NamedTuple):
    """A node's `ranks` divide the residuals of all `shards` between them. This rank has the place `place`."""

    place: int
    ranks: int
    shards: int


class Int8(Compressor):
    """Sends matrices as 8-bit integers, and carries the rounding errors over to the next step."""

    needs_topology = True

    def __init__(self) -> None:
        self.node_of: Callable[[Group], Group | None] = _no_node
        # Only a sharded model without replicas has one.
        self._portion: _Portion | None = None
        self._is_between_replicas = False
        self._loss_scale: Tensor | None = None
        # The sum of each result of this backward pass, which is finite only if the result is.
        self._witnesses: list[Tensor] = []
        # The ranks that must agree on whether all results were finite, if they do not have the same results.
        self._voters: Group | None = None

    def __repr__(self) -> str:
        return "'int8'"

    @property
    def scatters(self) -> bool:
        return not self._is_between_replicas

    def set_topology(self, topology: Topology) -> None:
        self.node_of = topology.node_of
        shards = topology.shards
        if shards is None:
            return
        node = self.node_of(shards)
        # A parameter has one residual, so where there are replicas only their traffic is compressed.
        self._is_between_replicas = topology.has_replicas
        if topology.has_replicas:
            self._portion = None
        elif node is None:
            self._portion = _Portion(0, 1, shards.size)
        else:
            self._portion = _Portion(node.rank, node.size, shards.size)

    def residual_rows(self, rows: int) -> range | None:
        if self._portion is None:
            return None
        place, ranks, shards = self._portion
        own_shards = own_rows(shards, ranks, place)
        first = own_rows(rows, shards, own_shards[0])
        last = own_rows(rows, shards, own_shards[-1])
        return range(first.start, last.stop)

    def all_reduce_size(self, shape: Sequence[int], numel: int, dtype: torch.dtype) -> CompressedSize:
        payload = Payload.of(shape, numel, dtype)
        return CompressedSize(payload.nbytes, _RESIDUAL_DTYPE.itemsize if payload.is_quantised else 0)

    def reduce_scatter_size(
        self, shape: Sequence[int], numel: int, dtype: torch.dtype, has_replicas: bool
    ) -> CompressedSize:
        if has_replicas:
            return CompressedSize(numel * dtype.itemsize)
        return self.all_reduce_size(shape, numel, dtype)

    def begin_backward(self, loss_scale: Tensor | None) -> None:
        self._loss_scale = loss_scale

    @torch.no_grad()
    def reduce_scatter_named(self, output: Tensor, input: Tensor, gradients: Sequence[Scattered], group: Group) -> None:
        node = self.node_of(group)
        sizes = [gradient.padded for gradient in gradients]
        wire = Wire(Payload.of(gradient.whole_shape, gradient.padded, input.dtype) for gradient in gradients)
        portion = _averaged_in_node(input.view(group.size, -1), node)
        message = wire.blank(len(portion), input.device)
        scale = self._scale(input, len(portion))
        for gradient, slot, values in zip(gradients, wire.slots, portion.split(sizes, 1), strict=True):
            if not slot.payload.is_quantised:
                slot.write(message, values)
                continue
            shape = (len(self.residual_rows(gradient.whole_shape[0]) or ()), *gradient.whole_shape[1:])
            residual = self._residual(gradient.name, shape, input.device)
            values = values.to(slot.payload.working_dtype)
            _add_scaled(values, residual, scale)
            slot.write(message, values, leave_errors=True)
            residual.copy_(_from_rows(values.div_(scale), shape))
        received = _send_to_owners(message, group, node)
        for slot, mean in zip(wire.slots, output.split(sizes), strict=True):
            mean.copy_(slot.mean(received))
        self._check_later([output], group.all_ranks or group)

    @torch.no_grad()
    def all_reduce(self, gradients: Mapping[str, Tensor], group: Group) -> None:
        payloads = {
            name: Payload.of(gradient.shape, padded_rows(gradient.numel(), group.size), gradient.dtype)
            for name, gradient in gradients.items()
        }
        average([as_real(gradients[name]) for name, payload in payloads.items() if not payload.is_quantised], group)
        quantised = {name: payload for name, payload in payloads.items() if payload.is_quantised}
        if quantised:
            self._all_reduce({name: gradients[name] for name in quantised}, Wire(quantised.values()), group)
        self._check_later(list(gradients.values()), group.all_ranks)

    def _all_reduce(self, gradients: Mapping[str, Tensor], wire: Wire, group: Group) -> None:
        """Average the quantised gradients.

        Each tensor is divided among the ranks by itself, so its result does not depend on its bucket.
        """
        sample = next(iter(gradients.values()))
        node = self.node_of(group)
        sizes = [slot.payload.numel for slot in wire.slots]
        scale = self._scale(sample, group.size)
        residuals = [self._residual(name, gradient.shape, sample.device) for name, gradient in gradients.items()]

        # Add the residuals, and send each rank its row. Where they can, the rows lie in the gradients' own memory.
        rows = [_in_rows(g.to(scale.dtype), group.size, n) for g, n in zip(gradients.values(), sizes, strict=True)]
        for values, residual in zip(rows, residuals, strict=True):
            _add_scaled(values, residual, scale)
        portions = rows if node is None else _averaged_in_node(torch.cat(rows, 1), node).split(sizes, 1)
        received = _send_to_owners(wire.write(portions, leave_errors=True), group, node)

        # Quantise the mean of this rank's row. The errors of both roundings are the new residuals.
        mine = wire.blank(1, sample.device)
        gathered = wire.blank(group.size, sample.device)
        for slot, errors, portion, residual in zip(wire.slots, rows, portions, residuals, strict=True):
            mean = slot.mean(received).unsqueeze(0)
            slot.write(mine, mean, leave_errors=True)
            if node is not None:
                errors.zero_().chunk(node.size)[node.rank].add_(portion, alpha=node.size)
            errors[group.rank].add_(mean[0], alpha=group.size)
            residual.copy_(_from_rows(errors.div_(scale), residual.shape))

        group.all_gather(gathered, mine)
        for slot, values, gradient in zip(wire.slots, rows, gradients.values(), strict=True):
            gradient.copy_(_from_rows(slot.read(gathered, values), gradient.shape))

    @torch.no_grad()
    def end_backward(self, unused: Collection[str]) -> None:
        """Clear the residuals if any result was not finite. See Note [Small residuals]."""
        sums = self._witnesses
        voters = self._voters
        self._witnesses = []
        self._voters = None
        if not sums:
            return
        spoilt = torch.stack(sums).isfinite().all().logical_not().to(torch.uint8)
        if voters is not None:  # an inf in another shard makes this rank skip the step too
            voters.all_reduce(spoilt, "max")
        if not spoilt.is_cpu or spoilt:  # anywhere else a look at the flag would make the host wait
            is_spoilt = spoilt.bool()
            for residual in self.residuals.values():
                if residual.device == is_spoilt.device:
                    residual.masked_fill_(is_spoilt, 0)

    def _check_later(self, results: Sequence[Tensor], voters: Group | None) -> None:
        """Have `end_backward` check that the results are finite. A rank without rows must vote too."""
        self._voters = self._voters or voters
        self._witnesses += [as_real(result).sum(dtype=torch.float32) for result in results]

    def _scale(self, like: Tensor, ranks: int) -> Tensor:
        """The factor from a residual, which is a term of the unscaled mean, to the values on one of `ranks`."""
        scale = like.new_full((), ranks, dtype=torch.promote_types(like.real.dtype, torch.float32))
        return scale if self._loss_scale is None else scale * self._loss_scale.to(scale).reshape(())

    def _residual(self, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
        """A parameter's residual on `device`. It starts as zeros."""
        known = self.residuals.get(name)
        if known is None or known.shape != tuple(shape):  # or the model has been laid out anew
            known = torch.zeros(tuple(shape), dtype=_RESIDUAL_DTYPE, device=device)
        self.residuals[name] = known.to(device)
        return self.residuals[name]


def _no_node(group: Group) -> None:
    """The default of `Int8.node_of`. Stored pickles name it."""
    return


def _averaged_in_node(rows: Tensor, node: Group | None) -> Tensor:
    """This rank's portion of the rows, averaged exactly over its node. See Note [Nodes first]."""
    if node is None:
        return rows
    portion = rows.new_empty(len(rows) // node.size, rows.shape[1])
    node.reduce_scatter(portion, rows, "mean")
    return portion


def _send_to_owners(message: Tensor, group: Group, node: Group | None) -> Tensor:
    """Send each row to the rank that owns it, and return the rows that were sent here, one from each node.

    `message` has a row for each rank of this rank's portion.
    """
    nodes, width = message.shape
    portion = 0 if node is None else node.rank
    portions = 1 if node is None else node.size
    sends = [width if rank // nodes == portion else 0 for rank in range(group.size)]
    receives = [width if rank % portions == group.rank // nodes else 0 for rank in range(group.size)]
    return group.all_to_all(message, sends, receives).view(nodes, width)


def _add_scaled(rows: Tensor, residual: Tensor, scale: Tensor) -> None:
    rows.addcmul_(_in_rows(residual.to(rows.dtype), *rows.shape), scale)


def _in_rows(tensor: Tensor, rows: int, columns: int) -> Tensor:
    """The tensor's values as a matrix, filled up with zeros. It is a view where it can be."""
    padding = rows * columns - tensor.numel()
    return (pad(tensor.flatten(), (0, padding)) if padding else tensor).reshape(rows, columns)


def _from_rows(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `_in_rows`."""
    return rows.flatten()[: math.prod(shape)].view(tuple(shape))
