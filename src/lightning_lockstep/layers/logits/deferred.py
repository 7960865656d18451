"""The tensor that a head returns in place of its logits.

Note [Deferred logits]
It has the logits' shape and dtype, and holds an expression in place of values. An operation that keeps to single rows,
or only rearranges them, gives another such tensor. One that reduces the classes is computed in chunks. Any other
computes the whole logits, once: from then on they are what this tensor and its views stand for, edits included.

A custom autograd function takes its inputs past `__torch_function__`. So the tensor also has a node of its own, which
gives the head its gradients in that case.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.logits.chunks import Chunks
from lightning_lockstep.layers.logits.expression import Expression
from lightning_lockstep.layers.logits.names import name_of, needs_no_values
from lightning_lockstep.trees import leaves_of_type, map_type

_EDITED = (
    "Deferred logits were edited in place and then given to a custom autograd function, whose gradient would miss the "
    "edit. Pass that function logits.clone(), or leave defer_logits out."
)


@dataclass(eq=False)
class Logits:
    """What deferred logits stand for. `on_whole` is told the name of an operation that needs all of them."""

    expression: Expression
    on_whole: Callable[[str], None]
    # The logits that these are a view of, and how that view is taken.
    view_of: "tuple[Logits, Callable[[Tensor], Tensor]] | None" = None
    strides: tuple[int, ...] | None = None  # None if they are contiguous
    _whole: Tensor | None = None

    @property
    def is_computed(self) -> bool:
        return self._whole is not None or (self.view_of is not None and self.view_of[0].is_computed)

    @property
    def is_edited(self) -> bool:
        if self.view_of is not None:
            return self.view_of[0].is_edited
        return self._whole is not None and torch_compat.write_count(self._whole) > 0

    def whole(self, use: str) -> Tensor:
        if self._whole is not None:
            return self._whole
        is_inference = any(source.rows.is_inference() for source in self.expression.sources)
        # A first use without gradients must not take them from a later one.
        with torch.inference_mode(is_inference), torch.set_grad_enabled(not is_inference):
            if self.view_of is None:
                self.on_whole(use)
                self._whole = Chunks(self.expression).at_once(self.expression.tensors()).contiguous()
            else:
                base, take_view = self.view_of
                self._whole = take_view(base.whole(use))
        return self._whole


class DeferredLogits(Tensor):
    """See Note [Deferred logits]."""

    logits: Logits
    # What needs no whole logits, by the names of torch's functions. Each returns None for arguments that do.
    operations: ClassVar[dict[str, Callable[..., object]]] = {}

    @classmethod
    def of(cls, logits: Logits) -> "DeferredLogits":
        deferred: DeferredLogits = _Deferring.apply(logits, *logits.expression.tensors())
        return deferred

    @classmethod
    @torch_compat.never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if needs_no_values(func):
            with torch_compat.without_subclass_hooks():
                return func(*args, **kwargs)
        operation = cls.operations.get(name)
        if operation is not None and "out" not in kwargs and _may_stay_deferred((args, kwargs)):
            result = operation(func, *args, **kwargs)
            if result is not None:
                return result
        args, kwargs = map_type((args, kwargs), cls, lambda each: each.logits.whole(name))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """torch's own code has come past `__torch_function__`. Autograd has seen this tensor, so values will do."""
        args, kwargs = map_type((args, kwargs or {}), cls, lambda each: each.logits.whole(str(func)).detach())
        return func(*args, **kwargs)


def may_defer() -> bool:
    """Whether a new tensor's expression will still tell its gradient later.

    It will not if it leaves an autograd function, which gives its outputs a node of its own, or a transform.
    """
    is_hidden = not torch.is_grad_enabled() and torch_compat.in_autograd_function()
    return not (is_hidden or torch_compat.is_transforming() or torch_compat.is_recording_program())


def _may_stay_deferred(arguments: object) -> bool:
    return may_defer() and not any(each.logits.is_computed for each in leaves_of_type(arguments, DeferredLogits))


class _Deferring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Logits, *_: Tensor | None) -> DeferredLogits:
        ctx.logits = logits
        expression = logits.expression
        deferred = torch_compat.without_storage(
            DeferredLogits, expression.shape, logits.strides, expression.dtype, expression.device
        )
        deferred.logits = logits
        return deferred

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.logits.is_edited:
            raise RuntimeError(_EDITED)
        expression = ctx.logits.expression
        return None, *Chunks(expression).backward(expression.tensors(), ctx.needs_input_grad[1:], gradient)
