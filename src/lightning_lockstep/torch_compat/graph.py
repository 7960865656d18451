"""The private names of autograd's nodes."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

Subclass = TypeVar("Subclass", bound=Tensor)

# A tensor subclass with this `__torch_function__` is seen only by operators.
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
CAST = torch.ops.aten._to_copy.default

_NARROW = {
    torch.int64: torch.zeros((), dtype=torch.int8, device="cpu"),
    torch.float64: torch.zeros((), dtype=torch.float32, device="cpu"),
}


def will_run(node: Any) -> bool:
    """Whether the current backward pass goes through this node, before or after now."""
    return bool(torch._C._will_engine_execute_node(node))


def will_reach_any(leaves: Iterable[Tensor]) -> bool:
    """Whether the current backward pass computes a gradient for any of these."""
    if in_function_transform():  # it differentiates tensors of its own
        return False
    with _python_dispatch._disable_current_modes():  # the pass may be one that a compiler is tracing
        return any(_will_reach(leaf) for leaf in leaves if leaf.requires_grad)


def _will_reach(leaf: Tensor) -> bool:
    node = get_gradient_edge(leaf).node
    try:
        return will_run(node)
    except RuntimeError:  # torch's answer for an input of `autograd.grad`
        return True


def is_newest_node(node: Any) -> bool:
    """Whether this thread has made no other since."""
    return bool(node._sequence_nr() + 1 == torch._C._autograd._get_sequence_nr())


def in_function_transform() -> bool:
    """Whether this is inside `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def without_mode(mode: TorchFunctionMode) -> AbstractContextManager[object]:
    """Leave the mode for a while, if it is the innermost."""
    is_innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if is_innermost else nullcontext()


def is_compiled_by_torch(layer: torch.nn.Module) -> bool:
    """By `torch.compile`, or by its own `compile`. Lightning keeps a compiled module's `forward`."""
    is_wrapper = isinstance(layer, torch._dynamo.OptimizedModule)
    return is_wrapper or layer._compiled_call_impl is not None or hasattr(layer.forward, "_torchdynamo_orig_callable")


def output_shape(node: Any, output: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def saved(node: Any, name: str) -> Any:
    """What the node keeps of its operation's argument `name`, or None."""
    value = getattr(node, f"_saved_{name}", None)
    if not isinstance(value, Tensor):
        return value
    return value.item() if _is_wrapped_number(value) else value.detach()


def is_recomputed(node: Any, name: str) -> bool:
    """Whether `saved` would have to compute or fetch that tensor, as inside a checkpoint."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    return raw is not None and raw.unpack_hook is not None


def _is_wrapped_number(tensor: Tensor) -> bool:
    """Autograd keeps a Python number as a tensor. Unlike a real one, it takes on the type of a narrower tensor."""
    narrow = _NARROW.get(tensor.dtype)
    if narrow is None or tensor.ndim or not tensor.is_cpu:
        return False
    return torch.result_type(tensor, narrow) == narrow.dtype


def gradients_within(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], gradients: Sequence[Tensor], create_graph: bool = False
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad` for a small graph of our own. No sharded model is asked whether it takes part."""
    found: Sequence[Tensor | None] = torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(gradients), create_graph, create_graph, tuple(inputs), True, accumulate_grad=False
    )
    return found


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """The number of the node that the backward pass is in."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def without_storage(
    kind: type[Subclass], shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: torch.device
) -> Subclass:
    """A tensor of a subclass that has a layout, but no memory. Without `strides` it is contiguous."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)
