"""Lets one rank save or send sharded tensors while the others wait in `torch.distributed`.

A rank inside such a call cannot send its rows. In a run the watchdog names that deadlock. After `fit`, or without
Lightning, there may be none. So there the ranks meet in a check of ours first, where they serve each other.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.living import living_models
from lightning_lockstep.sharding.tensors.gathering import whole_on_cpu
from lightning_lockstep.trees import map_type

_NAMES = ("barrier", "broadcast_object_list", "all_gather_object", "gather_object")

# All ranks must have them, or none. So they do not end with the last model, which each rank collects at its own time.
_patches = Patches()


def wrap_collectives() -> None:
    """Wrap the calls in which ranks commonly wait for one that saves or sends. Every rank calls it."""
    _patches.close()
    for name in _NAMES:
        _patches.wrap(dist, name, _call, name, inspect.signature(getattr(dist, name)))


def restore_collectives() -> None:
    """Give torch its own functions back. Every rank calls it."""
    _patches.close()


def restore_collectives_unless_needed() -> None:
    """Restore them, unless some rank still has a sharded model. Every rank calls it."""
    if not any(ParallelContext.current().control.sync("counting the sharded models", len(living_models))):
        restore_collectives()


def _call(name: str, signature: inspect.Signature, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    context = ParallelContext.existing()
    if context is None or not _is_unwatched(context):
        return original(*args, **kwargs)
    call = signature.bind(*args, **kwargs)
    arguments = call.arguments
    if arguments.get("group") not in (None, dist.group.WORLD) or arguments.get("async_op"):
        return original(*args, **kwargs)

    if "obj" in arguments:
        arguments["obj"] = map_type(arguments["obj"], Tensor, _whole)
    elif name == "broadcast_object_list" and _is_source(arguments, context):
        arguments["object_list"] = map_type(arguments["object_list"], Tensor, _whole)
    context.control.announce(f"torch.distributed's {name}")
    return original(*call.args, **call.kwargs)


def _is_unwatched(context: ParallelContext) -> bool:
    """Whether a deadlock in the user's call would go unnoticed, although the ranks can still check their calls."""
    if threading.current_thread() is not threading.main_thread() or context.control.has_watchdog:
        return False
    return context.safeguards.match_calls and context.world.health.is_sound


def _is_source(arguments: dict[str, Any], context: ParallelContext) -> bool:
    source: int = arguments.get("src") or arguments.get("group_src") or 0
    return context.dims.model.rank == source


def _whole(tensor: Tensor) -> Tensor:
    return whole_on_cpu(tensor) if is_sharded(tensor) else tensor
