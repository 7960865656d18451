"""Compiles a model block by block, in place.

A block's `forward` is compiled, with its recomputation inside and its hooks outside. So the compiler sees nothing of
sharding, gradients are ready block by block, and equal blocks share one graph.
"""

import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.plain import add_method, copy_as_plain
from lightning_lockstep.sharding.setup.policies import has_forward, numel, outermost_callables, repeated_blocks


def compile_blocks(
    root: nn.Module, arguments: bool | Mapping[str, Any], units: Collection[nn.Module] = ()
) -> list[nn.Module]:
    """Returns the blocks that were not compiled before."""
    if arguments is False:
        return []
    blocks = [block for block in _blocks(root, set(units)) if getattr(block.forward, "func", None) is not _run]
    compiled: dict[object, Callable[..., Any]] = {}
    for block in blocks:
        kind = (torch_compat.original_class(block), *(parameter.shape for parameter in block.parameters()))
        if kind not in compiled:
            entry = _own_entry(f"{type(block).__name__}_{len(compiled)}")
            compiled[kind] = torch.compile(entry, **{} if arguments is True else arguments)
        add_method(block, "forward", _run, block.forward, compiled[kind])
        copy_as_plain(block)
    return blocks


def _blocks(root: nn.Module, units: set[nn.Module]) -> list[nn.Module]:
    """The innermost units, as another unit's hooks would break the graph. Single layers have nothing to fuse."""
    composite = {unit for unit in units - {root} if next(unit.children(), None) is not None}
    innermost = [m for m in root.modules() if m in composite and composite.intersection(m.modules()) == {m}]
    parts = [part for part in outermost_callables(root) if numel(part) and not isinstance(part, Metric)]
    if blocks := innermost or repeated_blocks(root) or parts or [root] * has_forward(root):
        return blocks
    raise ValueError(
        f"compile_units found no module in {type(root).__name__} that has weights and a forward method. Leave it "
        "out, and call torch.compile on the functions that compute."
    )


def _run(block: nn.Module, forward: Callable[..., Any], compiled: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    return compiled(forward, *args, **kw)


def _own_entry(name: str) -> Callable[..., Any]:
    """The compiler keeps a few graphs for each code object, and then gives up. So each kind of block gets its own."""

    def entry(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return types.FunctionType(entry.__code__.replace(co_name=name), entry.__globals__)
