"""torch's list operations (`_foreach_*`, `_fused_*`), which DTensor takes only if all their tensors are sharded."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep.layout import laid_out_like, own_part


def call_on_mixed_lists(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    written: Sequence[Tensor],
    gather: Callable[[DTensor], Tensor],
) -> tuple[Tensor, ...] | None:
    """Call `func` once for the positions whose first tensors lie on one mesh, and once for the rest.

    Each other operand is sharded or gathered to match the first tensor at its position.
    """
    firsts = next(value for value in (*args, *kwargs.values()) if _is_tensor_list(value))
    targets = set(map(id, written))

    def laid_out(first: Tensor, operand: object) -> object:
        converted = _matched_to(first, operand, gather)
        if converted is not operand and id(operand) in targets:
            raise RuntimeError(
                f"{func.__name__} would write to a sharded and a whole tensor side by side, and one write would be "
                "lost. Make an optimizer's state with torch.zeros_like(parameter), or pass foreach=False."
            )
        return converted

    def call(positions: list[int]) -> Any:
        def pick(value: object) -> object:
            if isinstance(value, list | tuple) and len(value) == len(firsts):
                return [laid_out(firsts[position], value[position]) for position in positions]
            return value[positions] if isinstance(value, Tensor) and value.shape == (len(firsts),) else value

        return func(*map(pick, args), **{name: pick(value) for name, value in kwargs.items()})

    results: dict[int, Tensor] = {}
    by_mesh: defaultdict[object, list[int]] = defaultdict(list)
    for position, first in enumerate(firsts):
        by_mesh[first.device_mesh if isinstance(first, DTensor) else None].append(position)
    for positions in by_mesh.values():
        results.update(zip(positions, call(positions) or (), strict=False))  # a fused step returns nothing
    return tuple(results[position] for position in range(len(firsts))) if results else None


def _is_tensor_list(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Tensor)


def _matched_to(first: Tensor, operand: object, gather: Callable[[DTensor], Tensor]) -> object:
    """Make `operand` sharded if `first` is, and whole if `first` is. A single number suits both."""
    if not isinstance(operand, Tensor) or isinstance(operand, DTensor) == isinstance(first, DTensor):
        return operand
    if isinstance(operand, DTensor):
        return gather(operand).to(first.device)
    if operand.ndim == 0:
        return operand
    return laid_out_like(first, own_part(first, operand.expand(first.shape)).to(first.device))
