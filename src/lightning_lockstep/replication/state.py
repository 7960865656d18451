"""Ranks check that they hold the same model, and take rank 0's values or the mean of theirs."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group, LockstepError
from lightning_lockstep.context import ParallelContext

_BUNDLE_BYTES = 2**22


def compare_models(module: nn.Module, context: ParallelContext) -> None:
    """Raise on every rank, naming the first difference, unless all ranks have the same parameters and buffers."""
    ignored = torch_compat.ignored_by_ddp(module)
    entries = [
        _describe("parameter", name, tensor) for name, tensor in module.named_parameters() if name not in ignored
    ]
    entries += [_describe("buffer", name, tensor) for name, tensor in module.named_buffers() if name not in ignored]
    checksums = context.control.sync("setting up a model", zlib.crc32("\n".join(entries).encode()))
    other = next((rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]), None)
    if other is None:
        return
    models = context.control.sync("comparing two models", entries if context.dims.model.rank in (0, other) else [])
    pairs = zip_longest(models[0], models[other], fillvalue="nothing more")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    raise LockstepError(
        f"The ranks built different models: where rank 0 has {ours}, rank {other} has {theirs}. "
        "Build the model from the same settings on every rank, and not from a set or from each rank's own data."
    )


def _describe(kind: str, name: str, tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return f"uninitialised {kind} {name}"
    frozen = "frozen " if kind == "parameter" and not tensor.requires_grad else ""
    return f"{frozen}{kind} {name} of shape {tuple(tensor.shape)} and {tensor.dtype}"


def broadcast_tensors(tensors: Iterable[Tensor], group: Group, source: int = 0) -> None:
    """Overwrite tensors of one device with those of the group's rank at `source`, unseen by autograd."""
    if group.size == 1:
        return
    for bundle in bundles(tensor.data for tensor in tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bundle])
        group.broadcast(flat.view(torch.uint8), source)
        if group.rank != source:
            with torch.inference_mode(any(tensor.is_inference() for tensor in bundle)):
                unbundle(flat, bundle)


def average_tensors(tensors: Iterable[Tensor], group: Group, device: torch.device) -> None:
    """Overwrite tensors with their means over the group, which are taken on `device`."""
    for bundle in bundles(tensors):
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in bundle])
        group.all_reduce(flat, "mean")
        unbundle(flat, bundle)


def bundles(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group tensors of one dtype into bundles of a few megabytes, each of which is worth a collective."""
    open_bundles: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: defaultdict[torch.dtype, int] = defaultdict(int)
    for tensor in tensors:
        if tensor.numel():
            open_bundles[tensor.dtype].append(tensor)
            sizes[tensor.dtype] += tensor.nbytes
        if sizes[tensor.dtype] >= _BUNDLE_BYTES:
            del sizes[tensor.dtype]
            yield open_bundles.pop(tensor.dtype)
    yield from open_bundles.values()


def unbundle(flat: Tensor, bundle: list[Tensor]) -> None:
    """Copy the values of `flat` back into the tensors that it was joined from."""
    for tensor, values in zip(bundle, flat.split([tensor.numel() for tensor in bundle]), strict=True):
        tensor.copy_(values.view(tensor.shape))
