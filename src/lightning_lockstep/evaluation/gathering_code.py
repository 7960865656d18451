"""Reads a step's code for a gather, where the step has not run yet and so could not be watched."""

import inspect
from types import CodeType
from typing import Any

from torch import nn

_DEEPEST = 5
_LIBRARIES = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_lockstep")


def may_gather(owner: object, method: str) -> bool:
    """Whether the method names `all_gather`, or any function or layer that it names does."""
    return _names_gather(getattr(owner, method, None), _DEEPEST, set())


def _names_gather(callee: Any, depth: int, seen: set[CodeType]) -> bool:
    if isinstance(callee, nn.Module | type):
        callee = getattr(callee, "forward", None)
    owner = getattr(callee, "__self__", None)
    function = inspect.unwrap(getattr(callee, "__func__", callee)) if inspect.isroutine(callee) else None
    if not inspect.isfunction(function) or function.__code__ in seen or depth == 0:
        return False
    if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
        return False
    seen.add(function.__code__)
    names = function.__code__.co_names
    if any("all_gather" in name for name in names):
        return True
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # a variable of an outer function has no value yet
        return False
    own = {**vars(owner), **dict(owner.named_children())} if isinstance(owner, nn.Module) else {}
    callees = [*variables.nonlocals.values(), *variables.globals.values(), *(own.get(name) for name in names)]
    callees += [getattr(owner, name) for name in names if inspect.isfunction(getattr(type(owner), name, None))]
    return any(_names_gather(each, depth - 1, seen) for each in (owner, *callees))
