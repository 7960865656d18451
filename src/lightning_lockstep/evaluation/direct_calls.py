"""Checks and pads the user's own calls of `torch.distributed`, while the ranks have unequal shapes."""

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.evaluation.gathers import padded_alike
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


class UnevenShapes:
    """Whether the ranks' tensors may differ in shape: from an evaluation without padding, until training goes on."""

    def __init__(self, context: ParallelContext) -> None:
        self._context = context
        self._patches = Patches()
        self.are_expected = False

    def begin(self) -> None:
        self.are_expected = True
        self._patches.close()
        for name in (*_GATHERS, *_OTHERS):
            if hasattr(dist, name):
                self._patches.wrap(dist, name, self._call, name, inspect.signature(getattr(dist, name)))

    def end(self) -> None:
        self.are_expected = False
        self.restore_torch()

    def restore_torch(self) -> None:
        """When the run ends. The strategy's own collectives go on padding, for what the run has returned."""
        self._patches.close()

    @torch_compat.never_compiled
    def _call(
        self, name: str, signature: inspect.Signature, collective: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        bound = signature.bind(*args, **kwargs)
        call = f"torch.distributed.{name}"
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or bound.arguments.get("group") not in (None, dist.group.WORLD):
            return collective(*args, **kwargs)
        if name not in _GATHERS:
            self._context.announce(call)
            return collective(*args, **kwargs)
        first, second = list(signature.parameters)[:2]
        source, target = (first, second) if name == "gather" else (second, first)
        tensor = bound.arguments[source]
        outputs = bound.arguments.get(target)
        if outputs is None:
            outputs = ()
        expects_uneven = name == "all_gather" and len({output.shape for output in outputs}) > 1
        if expects_uneven:
            self._context.announce(call)
        else:
            padded = bound.arguments[source] = padded_alike(self._context, call, tensor)
            if padded is not tensor:
                _make_room(outputs, tensor, padded, self._context.dims.model.size)
        return collective(*bound.args, **bound.kwargs)


def _make_room(outputs: Tensor | Sequence[Tensor], tensor: Tensor, padded: Tensor, ranks: int) -> None:
    """Resize the outputs, which the user made for `tensor`, to take `padded` from each rank."""
    if not isinstance(outputs, Tensor):
        for output in outputs:
            output.data = padded.new_empty(padded.shape)
    elif outputs.ndim > tensor.ndim:
        outputs.data = padded.new_empty((len(outputs), *padded.shape))
    else:
        outputs.data = padded.new_empty((ranks * len(padded), *padded.shape[1:]))
