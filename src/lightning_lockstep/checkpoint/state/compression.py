"""What a compressor holds on each rank.

A parameter's residuals are saved as one tensor of shape (replicas, *parameter.shape), so that any other layout can
read its rows from it.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.participants import agree
from lightning_lockstep.checkpoint.pieces import Piece, piece_of
from lightning_lockstep.checkpoint.state.modules import plain_name
from lightning_lockstep.checkpoint.stored import read_box
from lightning_lockstep.comm import Group
from lightning_lockstep.compression import Compressor
from lightning_lockstep.compression.int8 import Int8
from lightning_lockstep.layout import Box


def residual_pieces(compressor: Compressor, module: nn.Module, group: Group) -> dict[str, Piece]:
    """Every rank of `group` calls it."""
    parameters = _parameters(module, compressor)
    residuals = {plain_name(name): residual for name, residual in compressor.residuals.items()}

    def describe() -> dict[str, torch.dtype]:
        for name, residual in residuals.items():
            if name not in parameters or residual.shape != parameters[name][1].box.sizes:
                raise CheckpointError(f"The compressor's residual {name!r} is not shaped like this rank's gradient.")
        return {name: residual.dtype for name, residual in residuals.items()}

    dtypes = {name: dtype for theirs in agree(group, "Saving residuals", describe) for name, dtype in theirs.items()}
    pieces = {}
    for name, (replica, replicas) in _replicas({name: parameters[name][1] for name in dtypes}, group).items():
        shard = parameters[name][1]
        local = residuals[name] if name in residuals else torch.zeros(shard.box.sizes, dtype=dtypes[name], device="cpu")
        pieces[name] = Piece(local.unsqueeze(0), (replicas, *shard.shape), (replica, *shard.box.offsets))
    return pieces


def load_compressor(
    compressor: Compressor,
    module: nn.Module,
    saved: Mapping[str, Tensor],
    states: list[dict[str, Any]],
    group: Group,
) -> None:
    """Every rank of `group` calls it. `states` holds each saving rank's `compressor_state`."""
    parameters = _parameters(module, compressor)
    shards = {name: parameters[name][1] for name in saved if name in parameters}
    same_layout = len(states) == group.size and states[group.rank]["layout"] == _layout(module)
    same_layout = all(group.gather_objects(same_layout))
    compressor.load_state_dict(states[group.rank if same_layout else 0]["state"])
    compressor.residuals.clear()
    for name, (replica, replicas) in _replicas(shards, group).items():
        stack, shard = saved[name], shards[name]
        if tuple(stack.shape[1:]) != shard.shape:
            continue  # loading the weights has refused this parameter, or a hook has replaced it
        own = torch.empty((1, *shard.box.sizes), dtype=stack.dtype, device="cpu")
        rows = [Box((index, *shard.box.offsets), tuple(own.shape)) for index in range(len(stack))]
        if len(rows) == replicas:
            read_box(stack, rows[replica], own)
        else:
            total = torch.zeros_like(own)
            for box in rows:
                total += read_box(stack, box, own)
            own = total.div_(replicas)
        compressor.residuals[parameters[name][0]] = own[0].to(shard.local.device)


def compressor_state(compressor: Compressor, module: nn.Module) -> dict[str, Any]:
    return {"kind": type(compressor).__name__, "layout": _layout(module), "state": compressor.state_dict()}


def _parameters(module: nn.Module, compressor: Compressor | None = None) -> dict[str, tuple[str, Piece]]:
    """With the part of each that this rank would have the residual of."""

    def piece(parameter: Tensor) -> Piece:
        shard, is_scattered = piece_of(parameter), isinstance(parameter, DTensor)
        rows = compressor.residual_rows(shard.shape[0]) if is_scattered and isinstance(compressor, Int8) else None
        if rows is None:
            return shard
        blank = shard.local.new_empty(()).expand(len(rows), *shard.shape[1:])
        return Piece(blank, shard.shape, (rows.start, *[0] * (parameter.ndim - 1)))

    return {plain_name(name): (name, piece(parameter)) for name, parameter in module.named_parameters()}


def _layout(module: nn.Module) -> int:
    return zlib.crc32(repr([(name, piece.box) for name, (_, piece) in _parameters(module).items()]).encode())


def _replicas(shards: Mapping[str, Piece], group: Group) -> dict[str, tuple[int, int]]:
    """For each shard, this rank's place among the ranks that hold the same rows, and how many hold any row."""
    everyone = group.gather_objects({name: shard.box for name, shard in shards.items()})
    places = {}
    for name, shard in shards.items():
        boxes = [theirs[name] for theirs in everyone]
        replicas = boxes.count(boxes[0])
        places[name] = (boxes[: group.rank].count(shard.box) % replicas, replicas)
    return places
