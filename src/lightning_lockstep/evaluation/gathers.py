"""Gathers tensors whose shapes differ from rank to rank, as they do once an evaluation set has lost its padding."""

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.context import ParallelContext, Shares
from lightning_lockstep.patches import Patches

_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single", "gather")
_OTHERS = (
    "all_reduce",
    "reduce",
    "broadcast",
    "barrier",
    "all_gather_object",
    "gather_object",
    "broadcast_object_list",
)


@torch_compat.never_compiled
def all_gather_uneven(tensor: Tensor) -> Tensor:
    """Join the ranks' tensors along their first dimension, in rank order. Every rank calls it, and gets the result.

    A tensor may have no rows, and then any other shape and dtype. No gradient flows through the result. A rank that is
    evaluating nothing but padding adds no rows.
    """
    if not dist.is_initialized():
        return tensor.detach()
    context = ParallelContext.current()
    is_padding = context.job.shares in (Shares.PADDING, Shares.ONLY_PADDING)
    mine = tensor.detach()[: 0 if is_padding else None] if tensor.ndim else tensor
    layouts = context.gather_by_data("all_gather_uneven", (tuple(mine.shape), mine.dtype, mine.device.type))
    context.control.log.expect_nothing()
    filled = [layout for layout in layouts if layout[0][:1] != (0,)] or layouts[:1]
    if not all(shape for shape, _, _ in filled) or len({(shape[1:], *rest) for shape, *rest in filled}) > 1:
        found = dict.fromkeys(f"{dtype} of shape {shape} on {device}" for shape, dtype, device in filled)
        raise LockstepError(
            f"all_gather_uneven needs tensors that have a first dimension and differ in nothing else. The ranks have "
            f"{' and '.join(found)}."
        )
    (_, *row), dtype, device_type = filled[0]
    counts = [shape[0] for shape, _, _ in layouts]
    device = mine.device if mine.device.type == device_type else torch.device(device_type)
    group = context.data_group(device)
    table = torch.empty((group.size, max(counts), *row), dtype=dtype, device=device)
    if len(mine):
        table[group.rank, : len(mine)] = mine
    group.all_gather(table.view(-1).view(torch.uint8), table[group.rank].view(-1).view(torch.uint8))
    return torch.cat([rows[:count] for rows, count in zip(table, counts, strict=True)])


def padded_alike(context: ParallelContext, call: str, tensor: Tensor) -> Tensor:
    """A sync point. The tensor in the largest shape that any rank has, by repeating its entries."""
    shapes = context.control.sync(f"{call} of a {tensor.ndim}-D {tensor.dtype} tensor", tensor.shape)
    context.control.log.expect_nothing()
    if len(set(shapes)) > 1:
        context.warn_once(
            "padded gather",
            f"{call} was given tensors of the shapes {' and '.join(str(tuple(s)) for s in dict.fromkeys(shapes))}, "
            "because an evaluation set does not divide among the ranks. The smaller ones are padded, as in Lightning, "
            "so a few rows count twice. lockstep.all_gather_uneven(tensor) joins them exactly. If your code finds its "
            "own rows at rank * len(tensor), pass Safeguards(exact_evaluation=False).",
        )
    largest = tuple(map(max, zip(*shapes, strict=True)))
    if tensor.shape != largest and not tensor.numel():
        return tensor.new_zeros(largest)
    for dim, size in enumerate(largest):
        if tensor.shape[dim] < size:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return tensor


class DirectCalls(Patches):
    """Between `watch` and `close`, the user's own calls to `torch.distributed` are checked and padded as ours are."""

    def __init__(self, context: ParallelContext) -> None:
        super().__init__()
        self._context = context

    def watch(self) -> None:
        self.close()
        for name in (name for name in (*_GATHERS, *_OTHERS) if hasattr(dist, name)):
            self.wrap(dist, name, self._call, name, inspect.signature(getattr(dist, name)))

    @torch_compat.never_compiled
    def _call(
        self, name: str, signature: inspect.Signature, collective: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        bound, call = signature.bind(*args, **kwargs), f"torch.distributed.{name}"
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or bound.arguments.get("group") not in (None, dist.group.WORLD):
            return collective(*args, **kwargs)
        if name not in _GATHERS:
            self._context.announce(call)
            return collective(*args, **kwargs)
        first, second = list(signature.parameters)[:2]
        source, target = (first, second) if name == "gather" else (second, first)
        tensor, outputs = bound.arguments[source], bound.arguments.get(target)
        outputs = () if outputs is None else outputs
        if name == "all_gather" and len({output.shape for output in outputs}) > 1:  # it expects them uneven
            self._context.announce(call)
        else:
            padded = bound.arguments[source] = padded_alike(self._context, call, tensor)
            if padded is not tensor:
                _make_room(outputs, tensor, padded)
        return collective(*bound.args, **bound.kwargs)


def _make_room(outputs: Tensor | Sequence[Tensor], tensor: Tensor, padded: Tensor) -> None:
    if not isinstance(outputs, Tensor):
        for output in outputs:
            output.data = padded.new_empty(padded.shape)
    elif outputs.ndim > tensor.ndim:
        outputs.data = padded.new_empty((len(outputs), *padded.shape))
    else:
        outputs.data = padded.new_empty((dist.get_world_size() * len(padded), *padded.shape[1:]))
