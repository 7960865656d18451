"""Gradients sent as 8-bit integers, with error feedback.

Each rank quantises what it has for each other rank, and the owner of a part takes the mean in floats. For an all-reduce
the owner quantises that mean, and all gather it. So a value is rounded once or twice, at any number of ranks.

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
from lightning_lockstep.compression.compressor import Compressor
from lightning_lockstep.compression.packing import as_real, average
from lightning_lockstep.compression.wire import Part, Wire


class Scattered(NamedTuple):
    """One gradient of a flat reduce-scatter. Each rank gets `padded` values of it, of which `shape` are this one's."""

    name: str
    shape: torch.Size
    padded: int
    whole_shape: torch.Size


class Int8(Compressor):
    def __init__(self) -> None:
        self.node_of: Callable[[Group], Group | None] = _no_node
        # For a sharded model without replicas: which portion this rank keeps, of how many, and the number of shards.
        self._portion: tuple[int, int, int] | None = None
        self._is_between_replicas = False
        self._loss_scale: Tensor | None = None
        self._witnesses: list[Tensor] = []
        self._voters: Group | None = None

    def __repr__(self) -> str:
        return "'int8'"

    @property
    def scatters(self) -> bool:
        return not self._is_between_replicas

    def serve_shards(self, shards: Group, has_replicas: bool) -> None:
        """A parameter has one residual, so where there are replicas only their traffic is compressed."""
        node, self._is_between_replicas = self.node_of(shards), has_replicas
        self._portion = None if has_replicas else (node.rank, node.size, shards.size) if node else (0, 1, shards.size)

    def residual_rows(self, rows: int) -> range | None:
        """The rows of a sharded parameter that this rank has the residual of. None means those of its shard."""
        if self._portion is None:
            return None
        portion, portions, shards = self._portion
        span = -(-rows // shards) * shards // portions
        return range(rows)[portion * span : (portion + 1) * span] or range(rows, rows)

    def begin_backward(self, loss_scale: Tensor | None) -> None:
        self._loss_scale = loss_scale

    @torch.no_grad()
    def scatter_named(self, output: Tensor, input: Tensor, gradients: Sequence[Scattered], group: Group) -> None:
        node, sizes = self.node_of(group), [gradient.padded for gradient in gradients]
        wire = Wire(Part.of(gradient.whole_shape, gradient.padded, input.dtype) for gradient in gradients)
        portion = _averaged_in_node(input.view(group.size, -1), node)
        message, scale = wire.blank(len(portion), input.device), self._scale(input, len(portion))
        for gradient, slot, values in zip(gradients, wire.slots, portion.split(sizes, 1), strict=True):
            if not slot.part.is_quantised:
                slot.write(message, values)
                continue
            shape = (len(self.residual_rows(gradient.whole_shape[0]) or ()), *gradient.whole_shape[1:])
            residual = self._residual(gradient.name, shape, input.device)
            _add_scaled(values := values.to(slot.part.working_dtype), residual, scale)
            slot.write(message, values, leave_errors=True)
            residual.copy_(_from_rows(values.div_(scale), shape))
        received = _send_to_owners(message, group, node)
        for slot, mean in zip(wire.slots, output.split(sizes), strict=True):
            mean.copy_(slot.mean(received))
        self._witness([output], group.all_ranks or group)

    @torch.no_grad()
    def all_reduce(self, gradients: Mapping[str, Tensor], group: Group) -> None:
        parts = {name: Part.of(g.shape, -(-g.numel() // group.size), g.dtype) for name, g in gradients.items()}
        average([as_real(gradients[name]) for name, part in parts.items() if not part.is_quantised], group)
        if quantised := {name: part for name, part in parts.items() if part.is_quantised}:
            self._all_reduce({name: gradients[name] for name in quantised}, Wire(quantised.values()), group)
        self._witness(list(gradients.values()), group.all_ranks)

    def _all_reduce(self, gradients: Mapping[str, Tensor], wire: Wire, group: Group) -> None:
        """Each tensor is divided among the ranks alone, so its result does not depend on its bucket."""
        sample, node = next(iter(gradients.values())), self.node_of(group)
        sizes, scale = [slot.part.numel for slot in wire.slots], self._scale(sample, group.size)
        residuals = [self._residual(name, gradient.shape, sample.device) for name, gradient in gradients.items()]
        # Where they can, these work in the gradients' own memory.
        rows = [_in_rows(g.to(scale.dtype), group.size, n) for g, n in zip(gradients.values(), sizes, strict=True)]
        for values, residual in zip(rows, residuals, strict=True):
            _add_scaled(values, residual, scale)
        portions = rows if node is None else _averaged_in_node(torch.cat(rows, 1), node).split(sizes, 1)
        received = _send_to_owners(wire.write(portions, leave_errors=True), group, node)
        mine, gathered = wire.blank(1, sample.device), wire.blank(group.size, sample.device)
        for slot, errors, portion, residual in zip(wire.slots, rows, portions, residuals, strict=True):
            slot.write(mine, mean := slot.mean(received).unsqueeze(0), leave_errors=True)
            if node is not None:
                errors.zero_().chunk(node.size)[node.rank].add_(portion, alpha=node.size)
            errors[group.rank].add_(mean[0], alpha=group.size)
            residual.copy_(_from_rows(errors.div_(scale), residual.shape))
        group.all_gather(gathered, mine)
        for slot, values, gradient in zip(wire.slots, rows, gradients.values(), strict=True):
            gradient.copy_(_from_rows(slot.read(gathered, values), gradient.shape))

    @torch.no_grad()
    def end_backward(self, unused: Collection[str]) -> None:
        witnesses, voters, self._witnesses, self._voters = self._witnesses, self._voters, [], None
        if not witnesses:
            return
        spoilt = torch.stack(witnesses).isfinite().all().logical_not().to(torch.uint8)
        if voters is not None:  # an inf in another shard makes this rank skip the step too
            voters.all_reduce(spoilt, "max")
        if not spoilt.is_cpu or spoilt:  # anywhere else a look at the flag would make the host wait
            is_spoilt = spoilt.bool()
            for residual in self.residuals.values():
                if residual.device == is_spoilt.device:
                    residual.masked_fill_(is_spoilt, 0)

    def _witness(self, results: Sequence[Tensor], voters: Group | None) -> None:
        """A rank without rows must vote too."""
        self._voters = self._voters or voters
        self._witnesses += [as_real(result).sum(dtype=torch.float32) for result in results]

    def _scale(self, like: Tensor, ranks: int) -> Tensor:
        """From a residual's unit, a share of the unscaled mean, to that of the values on one of `ranks`."""
        scale = like.new_full((), ranks, dtype=torch.promote_types(like.real.dtype, torch.float32))
        return scale if self._loss_scale is None else scale * self._loss_scale.to(scale).reshape(())

    def _residual(self, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
        known = self.residuals.get(name)
        if known is None or known.shape != tuple(shape):  # or the model has been laid out anew
            known = torch.zeros(tuple(shape), dtype=torch.bfloat16, device=device)
        self.residuals[name] = known.to(device)
        return self.residuals[name]


def _no_node(group: Group) -> None:
    return None


def _averaged_in_node(rows: Tensor, node: Group | None) -> Tensor:
    """This rank's portion. See Note [Nodes first]."""
    if node is None:
        return rows
    portion = rows.new_empty(len(rows) // node.size, rows.shape[1])
    node.reduce_scatter(portion, rows, "mean")
    return portion


def _send_to_owners(message: Tensor, group: Group, node: Group | None) -> Tensor:
    """`message` has a row for each rank of this rank's portion. Returns the rows that were sent here, one a node."""
    (nodes, width), (portion, portions) = message.shape, (node.rank, node.size) if node else (0, 1)
    sends = [width * (rank // nodes == portion) for rank in range(group.size)]
    receives = [width * (rank % portions == group.rank // nodes) for rank in range(group.size)]
    return group.all_to_all(message, sends, receives).view(nodes, width)


def _add_scaled(rows: Tensor, residual: Tensor, scale: Tensor) -> None:
    rows.addcmul_(_in_rows(residual.to(rows.dtype), *rows.shape), scale)


def _in_rows(tensor: Tensor, rows: int, columns: int) -> Tensor:
    padding = rows * columns - tensor.numel()
    return (pad(tensor.flatten(), (0, padding)) if padding else tensor).reshape(rows, columns)


def _from_rows(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.flatten()[: math.prod(shape)].view(tuple(shape))
