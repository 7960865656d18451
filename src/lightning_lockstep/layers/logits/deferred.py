"""The tensor that a head returns in place of its logits.

Note [Deferred logits]
It has the logits' shape and dtype, and holds an expression in place of values. An operation that keeps to single rows,
or only rearranges them, gives another such tensor. One that reduces the classes is computed in chunks. Any other
computes the whole logits, once: from then on they are what this tensor and its views stand for, edits included.

A custom autograd function takes its inputs past `__torch_function__`. So the tensor also has a node of its own, which
gives the head its gradients in that case.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.control.places import is_the_users
from lightning_lockstep.layers.logits.chunks import Chunks
from lightning_lockstep.layers.logits.expression import Expression
from lightning_lockstep.layers.logits.names import name_of, needs_no_values
from lightning_lockstep.trees import graph_tensors, leaves_of_type, map_type

_EDITED = (
    "Deferred logits were edited in place and then given to a custom autograd function, whose gradient would miss the "
    "edit. Pass that function logits.clone(), or leave defer_logits out."
)
_BYPASSED = (
    "`{}` asks for the gradient of deferred logits that have been used already, in chunks, so it never exists. Call "
    "logits.retain_grad() before their first use, or leave defer_logits out."
)


class Values:
    """The values that deferred logits share with their views, once they are computed.

    `on_whole` is told the name of the operation that needs them.
    """

    def __init__(self, expression: Expression, on_whole: Callable[[str], None]) -> None:
        self.on_whole = on_whole
        self.whole: Tensor | None = None
        self._expression = expression
        # Detached views have a twin of their own, so that they do not keep the graph alive.
        self._twin: Values | None = None
        self._attached: Callable[[], Values | None] = lambda: None

    def detached(self) -> "Values":
        if not self._expression.requires_grad:
            return self
        if self._twin is None:
            self._twin = Values(self._expression.detached(), self.on_whole)
            self._twin._attached = weakref.ref(self)
        return self._twin

    def computed(self, use: str) -> Tensor:
        attached = self._attached()
        if self.whole is None and attached is not None:
            attached.computed(use)
        if self.whole is None:
            self.on_whole(use)
            self.whole = Chunks(self._expression).at_once(self._expression.tensors()).contiguous()
            if self._twin is not None:
                self._twin.whole = self.whole.detach()
        return self.whole


@dataclass(eq=False)
class Logits:
    """What one deferred tensor stands for: the view of `values` that `take_view` gives."""

    expression: Expression
    values: Values
    take_view: Callable[[Tensor], Tensor] = lambda whole: whole
    strides: tuple[int, ...] | None = None  # None if they are contiguous
    # Whether a gradient goes from a result straight to the head, so that this tensor will not see it.
    is_bypassed: bool = False
    _whole: Tensor | None = None

    def whole(self, use: str) -> Tensor:
        if self._whole is None:
            # A first use without gradients must not take them from a later one.
            with torch.inference_mode(False), torch.enable_grad():
                self._whole = self.take_view(self.values.computed(use))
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
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        deferred = leaves_of_type((args, kwargs), cls)
        operation = cls.operations.get(name)
        may_stay = may_defer() and all(each.logits.values.whole is None for each in deferred)
        result = operation(func, *args, **kwargs) if operation and may_stay and "out" not in kwargs else None
        if result is not None:
            if any(tensor is not deferred[0] for tensor in graph_tensors(result)):
                for each in deferred:
                    each.logits.is_bypassed = True
            return result
        if any(each.logits.is_bypassed for each in leaves_of_type(_differentiated(func, args, kwargs), cls)):
            raise RuntimeError(_BYPASSED.format(name))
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


def _differentiated(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """The arguments whose gradients a call asks for."""
    if func is torch.autograd.grad:
        return args[1]
    if func is Tensor.register_hook:
        return args[0] if is_the_users(args[1]) else None
    return args[0] if func is Tensor.retain_grad else kwargs.get("inputs")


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
        whole = ctx.logits.values.whole
        if whole is not None and torch_compat.write_count(whole) > 0:
            raise RuntimeError(_EDITED)
        expression = ctx.logits.expression
        return None, *Chunks(expression).backward(expression.tensors(), ctx.needs_input_grad[1:], gradient)
