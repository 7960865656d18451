"""Saves and restores what a compressor holds on each rank.

A parameter's residuals are saved as one tensor of shape (replicas, *parameter.shape), so that any other layout can
read its rows from it.
"""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.participants import gather_results
from lightning_lockstep.checkpoint.pieces import Piece, piece_of
from lightning_lockstep.checkpoint.state.modules import plain_name
from lightning_lockstep.checkpoint.stored import read_box
from lightning_lockstep.comm import Group
from lightning_lockstep.compression import Compressor
from lightning_lockstep.dims import Ranks
from lightning_lockstep.layout import Box, TensorLayout, is_sharded


class _ResidualPlace(NamedTuple):
    """`key` is a parameter's name in `Compressor.residuals`. This rank has the residual of `box` of its `shape`."""

    key: str
    shape: tuple[int, ...]
    box: Box
    device: torch.device


class _Replica(NamedTuple):
    """This rank's place among the ranks that have residuals of the same rows, and how many do for any row."""

    place: int
    total: int


def residual_pieces(compressor: Compressor, module: nn.Module, group: Group, averaging: Ranks) -> dict[str, Piece]:
    """This rank's part of each parameter's residuals, for a checkpoint. Every rank of `group` calls it.

    `averaging` are the ranks that average their gradients with this one.
    """
    places = _residual_places(module, compressor)
    residuals = {plain_name(name): residual for name, residual in compressor.residuals.items()}

    def describe() -> dict[str, torch.dtype]:
        for name, residual in residuals.items():
            if name not in places or residual.shape != places[name].box.sizes:
                raise CheckpointError(f"The compressor's residual {name!r} is not shaped like this rank's gradient.")
        return {name: residual.dtype for name, residual in residuals.items()}

    dtypes = {
        name: dtype for theirs in gather_results(group, "Saving residuals", describe) for name, dtype in theirs.items()
    }
    pieces = {}
    for name, replica in _replicas({name: places[name].box for name in dtypes}, group, averaging).items():
        place = places[name]
        local = residuals[name] if name in residuals else torch.zeros(place.box.sizes, dtype=dtypes[name], device="cpu")
        pieces[name] = Piece(local.unsqueeze(0), (replica.total, *place.shape), (replica.place, *place.box.offsets))
    return pieces


def load_compressor(
    compressor: Compressor,
    module: nn.Module,
    saved: Mapping[str, Tensor],
    states: list[dict[str, Any]],
    group: Group,
    averaging: Ranks,
) -> None:
    """Restore a compressor from the `saved` residuals, and from each saving rank's `compressor_state`.

    Every rank of `group` calls it.
    """
    places = _residual_places(module, compressor)
    boxes = {name: places[name].box for name in saved if name in places}
    same_here = len(states) == group.size and states[group.rank]["layout"] == _layout_checksum(module)
    same_layout = all(group.gather_objects(same_here))
    compressor.load_state_dict(states[group.rank if same_layout else 0]["state"])
    compressor.residuals.clear()
    for name, replica in _replicas(boxes, group, averaging).items():
        place = places[name]
        if tuple(saved[name].shape[1:]) != place.shape:
            continue  # loading the weights has refused this parameter, or a hook has replaced it
        compressor.residuals[place.key] = _read_residual(saved[name], place.box, replica).to(place.device)


def compressor_state(compressor: Compressor, module: nn.Module) -> dict[str, Any]:
    """What a checkpoint keeps of this rank's compressor, beside its residuals."""
    return {"kind": type(compressor).__name__, "layout": _layout_checksum(module), "state": compressor.state_dict()}


def _read_residual(stack: Tensor, box: Box, replica: _Replica) -> Tensor:
    """Read this replica's residual of `box`. If the number of replicas has changed, they split the sum evenly."""
    own = torch.empty((1, *box.sizes), dtype=stack.dtype, device="cpu")
    by_replica = [Box((index, *box.offsets), tuple(own.shape)) for index in range(len(stack))]
    if len(by_replica) == replica.total:
        return read_box(stack, by_replica[replica.place], own)[0]
    total = torch.zeros_like(own)
    for each in by_replica:
        total += read_box(stack, each, own)
    return total.div_(replica.total)[0]


def _residual_places(module: nn.Module, compressor: Compressor) -> dict[str, _ResidualPlace]:
    """For each parameter, by its plain name, the part that this rank would have the residual of."""
    places = {}
    for name, parameter in module.named_parameters():
        shard = piece_of(parameter)
        box = shard.box
        offsets, sizes = TensorLayout.of(parameter).slice_box
        rows = compressor.residual_rows(sizes[0]) if is_sharded(parameter) else None
        if rows is not None:
            box = Box((offsets[0] + rows.start, *offsets[1:]), (len(rows), *sizes[1:]))
        places[plain_name(name)] = _ResidualPlace(name, shard.shape, box, shard.local.device)
    return places


def _layout_checksum(module: nn.Module) -> int:
    """A checksum of which parts of the parameters this rank holds. It is stored, so a Box's `repr` must stay."""
    boxes = {plain_name(name): piece_of(parameter).box for name, parameter in module.named_parameters()}
    return zlib.crc32(repr(list(boxes.items())).encode())


def _replicas(boxes: dict[str, Box], group: Group, averaging: Ranks) -> dict[str, _Replica]:
    """Find out who else in `averaging` holds each of this rank's boxes. Every rank of `group` calls it.

    The ranks that split one layer have equal residuals of an unsplit weight, which count once.
    """
    everyones = group.gather_objects(boxes)
    place = 0
    if group.size > 1:  # or this rank saves alone, after a failure
        everyones = [everyones[member] for member in averaging.members]
        place = averaging.rank
    replicas = {}
    for name, box in boxes.items():
        by_rank = [theirs[name] for theirs in everyones]
        total = by_rank.count(by_rank[0])
        replicas[name] = _Replica(by_rank[:place].count(box) % total, total)
    return replicas
