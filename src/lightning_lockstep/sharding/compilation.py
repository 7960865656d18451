"""Compiles a model block by block, in place.

A block's `forward` is compiled, with its recomputation inside and its hooks outside. So the compiler sees nothing of
sharding, gradients are ready block by block, and equal blocks share one graph.
"""

import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.plain import add_method, copy_as_plain, is_wrapped_by
from lightning_lockstep.sharding.setup.policies import has_forward, numel, outermost_callables, repeated_blocks


def compile_blocks(
    root: nn.Module, arguments: bool | Mapping[str, Any], units: Collection[nn.Module] = ()
) -> list[nn.Module]:
    """Choose the blocks of `root` and compile them. Return those that were not compiled before.

    `arguments` is the option `compile_units`: False, True, or arguments for `torch.compile`.
    """
    return compile_each(blocks_to_compile(root, arguments, units), arguments)


def is_compiled(layer: nn.Module) -> bool:
    """Whether it is, by us or by the user."""
    return is_wrapped_by(layer, "forward", _run) or torch_compat.is_compiled_by_torch(layer)


def blocks_to_compile(
    root: nn.Module, arguments: bool | Mapping[str, Any], units: Collection[nn.Module]
) -> list[nn.Module]:
    """Choose the modules to compile: the innermost units, or else the best that the model has in their place."""
    if arguments is False:
        return []
    blocks = _innermost_units(root, units) or repeated_blocks(root) or _parts_with_weights(root)
    if blocks:
        return blocks
    if has_forward(root):
        return [root]
    raise ValueError(
        f"compile_units found no module in {type(root).__name__} that has weights and a forward method. Leave it "
        "out, and call torch.compile on the functions that compute."
    )


def compile_each(blocks: Iterable[nn.Module], arguments: bool | Mapping[str, Any]) -> list[nn.Module]:
    """Compile the `forward` of each block that is not compiled yet, and return those blocks."""
    settings = {} if isinstance(arguments, bool) else arguments
    new_blocks = [block for block in blocks if not is_wrapped_by(block, "forward", _run)]
    compiled: dict[object, Callable[..., object]] = {}
    for block in new_blocks:
        kind = (torch_compat.original_class(block), *(parameter.shape for parameter in block.parameters()))
        if kind not in compiled:
            caller = _caller_with_own_code(f"{type(block).__name__}_{len(compiled)}")
            compiled[kind] = torch.compile(caller, **settings)
        add_method(block, "forward", _run, block.forward, compiled[kind])
        copy_as_plain(block)
    return new_blocks


def _innermost_units(root: nn.Module, units: Collection[nn.Module]) -> list[nn.Module]:
    """The units with no other inside, whose hooks would break the graph. Single layers have nothing to fuse."""
    composite = {unit for unit in units if unit is not root and list(unit.children())}
    return [unit for unit in root.modules() if unit in composite and composite.intersection(unit.modules()) == {unit}]


def _parts_with_weights(root: nn.Module) -> list[nn.Module]:
    return [part for part in outermost_callables(root) if numel(part) and not isinstance(part, Metric)]


def _run(
    block: nn.Module, forward: Callable[..., object], compiled: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    # Compiled code cannot be traced, and has no tangents or second derivatives.
    if torch_compat.is_recording_program() or torch_compat.is_transforming():
        return forward(*args, **kwargs)
    return compiled(forward, *args, **kwargs)


def _caller_with_own_code(name: str) -> Callable[..., object]:
    """Make a function that calls its first argument, and that has a code object of its own.

    The compiler keeps a few graphs for each code object, and then gives up. So each kind of block gets its own.
    """

    def caller(forward: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        return forward(*args, **kwargs)

    return types.FunctionType(caller.__code__.replace(co_name=name), caller.__globals__)
