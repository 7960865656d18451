"""Lets one rank save or send sharded tensors while the others wait in `torch.distributed`.

A rank inside such a call cannot send its rows. In a run the watchdog names that deadlock. After `fit`, or without
Lightning, there may be none. So there the ranks meet in a check of ours first, where they serve each other.

A program may have imported torch's functions by name, and all ranks must meet however they call them. So we wrap what
those functions call in turn.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control.places import is_main_thread
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.living import living_models

# What the calls for objects use first, once they have pickled theirs. `torch.distributed` keeps the originals.
_FOR_OBJECTS = [name for name in ("broadcast", "all_gather", "all_gather_single") if hasattr(distributed_c10d, name)]

# All ranks must have them, or none. So they do not end with the last model, which each rank collects at its own time.
_patches = Patches()


def wrap_collectives() -> None:
    """Wrap the calls in which ranks commonly wait for one that saves or sends. Every rank calls it."""
    _patches.close()
    for name in _FOR_OBJECTS:
        signature = inspect.signature(getattr(distributed_c10d, name))
        _patches.wrap(distributed_c10d, name, _send_objects, name, signature)
    original = dist.ProcessGroup.barrier

    def barrier(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        if not getattr(kwargs.get("opts"), "asyncOp", False):
            _meet("barrier", group)
        return original(group, *args, **kwargs)

    _patches.set(dist.ProcessGroup, "barrier", barrier)


def restore_collectives() -> None:
    """Give torch its own functions back. Every rank calls it."""
    _patches.close()


def restore_collectives_unless_needed() -> None:
    """Restore them, unless some rank still has a sharded model. Every rank calls it."""
    if not any(ParallelContext.current().control.sync("counting the sharded models", len(living_models))):
        restore_collectives()


def _send_objects(
    name: str, signature: inspect.Signature, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    arguments = signature.bind(*args, **kwargs).arguments
    if not arguments.get("async_op"):
        _meet(f"{name} of objects", arguments.get("group"))
    return original(*args, **kwargs)


def _meet(name: str, group: dist.ProcessGroup | None) -> None:
    context = ParallelContext.existing()
    if context is not None and group in (None, dist.group.WORLD) and _is_unwatched(context):
        context.control.announce(f"torch.distributed's {name}")


def _is_unwatched(context: ParallelContext) -> bool:
    """Whether a deadlock in the user's call would go unnoticed, although the ranks can still check their calls."""
    if not is_main_thread() or context.control.has_watchdog:
        return False
    return context.safeguards.match_calls and context.world.health.is_sound
