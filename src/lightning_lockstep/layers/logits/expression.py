"""How the values of deferred logits follow from the hidden states, row by row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep import torch_compat

_EDITED = (
    "Deferred logits are used after {} was changed in place, so their values are lost. Use them before that change, "
    "or leave defer_logits out."
)


class HeadWeights:
    """The weight and the bias of one call of a head, in the dtype that it computes in.

    They share the parameters' memory until `keep`.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._borrowed: list[Tensor] = []
        self.weight = self._taken(weight, dtype)
        self.bias = None if bias is None else self._taken(bias, dtype)
        self._write_counts = list(map(torch_compat.write_count, self._borrowed))

    def _taken(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        if parameter.dtype != dtype:
            return parameter.to(dtype)
        self._borrowed.append(_Alias.apply(parameter))
        return self._borrowed[-1]

    def keep(self) -> None:
        """Take copies, because the parameters are about to be freed or changed."""
        if self._is_edited:
            return
        for alias in self._borrowed:
            with torch.inference_mode(alias.is_inference()):
                alias.data = alias.detach().clone()
        self._borrowed = []
        self._write_counts = []

    def check(self) -> None:
        if self._is_edited:
            raise RuntimeError(_EDITED.format("the head's weight"))

    @property
    def _is_edited(self) -> bool:
        return self._write_counts != list(map(torch_compat.write_count, self._borrowed))


class _Alias(torch.autograd.Function):
    """The same memory and the same gradient. Unlike a view, it can be given other memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class SourceTensors(NamedTuple):
    """A `Source` as autograd sees it, or the gradients of that."""

    rows: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True, eq=False)
class Source:
    """An input of an expression: hidden states that a `head` turns into logits, or values as they are.

    `rows` has the logits' shape, except on the axis of the classes. If it `is_shared`, it serves every row as it is.
    """

    rows: Tensor
    head: HeadWeights | None = None
    is_shared: bool = False
    has_gradient: bool = True
    write_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "write_count", torch_compat.write_count(self.rows))

    def tensors(self) -> SourceTensors:
        if torch_compat.write_count(self.rows) != self.write_count:
            raise RuntimeError(_EDITED.format("a tensor that they are made of"))
        tensors = SourceTensors(self.rows, None, None)
        if self.head is not None:
            self.head.check()
            tensors = SourceTensors(self.rows, self.head.weight, self.head.bias)
        return tensors if self.has_gradient else SourceTensors(*(t if t is None else t.detach() for t in tensors))


def _itself(logits: Tensor) -> Tensor:
    return logits


@dataclass(frozen=True)
class Expression:
    """A tensor of `shape`, whose classes lie along `axis`.

    `function` gets a matrix for each source, with some rows and their classes, and returns those rows of the tensor.
    """

    sources: tuple[Source, ...]
    shape: torch.Size
    axis: int
    dtype: torch.dtype
    function: Callable[..., Tensor] = _itself

    @property
    def device(self) -> torch.device:
        return next(source.rows.device for source in self.sources if source.head is not None)

    def tensors(self) -> list[Tensor | None]:
        """The three `SourceTensors` of each source, in one list."""
        return [tensor for source in self.sources for tensor in source.tensors()]

    def without_rows(self) -> Tensor:
        """A matrix of no rows. An operation on it shows its result's dtype and width, and raises for bad arguments."""
        return torch.empty(0, self.shape[self.axis], dtype=self.dtype, device=self.device)

    def detached(self) -> "Expression":
        return replace(self, sources=tuple(replace(source, has_gradient=False) for source in self.sources))

    def with_rows(self, change: Callable[[Tensor], Tensor], shape: torch.Size, axis: int) -> "Expression":
        """The expression of other rows, or of the same ones in another layout. `change` is applied to each source's."""
        self.tensors()  # an edit must not go unnoticed
        sources = tuple(each if each.is_shared else replace(each, rows=change(each.rows)) for each in self.sources)
        return replace(self, sources=sources, shape=shape, axis=axis)

    def then(self, step: Callable[..., Tensor], operands: Sequence["Expression | Tensor"] = ()) -> "Expression":
        """The expression of `step(self, *operands)`, which treats each row by itself.

        An operand is an expression of the same layout, or a tensor that broadcasts to this one's rows.
        """
        parts = [self, *(each if isinstance(each, Expression) else self._beside(each) for each in operands)]
        sources = list(dict.fromkeys(source for part in parts for source in part.sources))
        # It must not refer to the sources, which a graph would then keep alive.
        inner = [(part.function, [sources.index(source) for source in part.sources]) for part in parts]
        kind = self.device.type
        autocast_dtype = torch.get_autocast_dtype(kind)
        is_autocast = torch.is_autocast_enabled(kind)

        def function(*values: Tensor) -> Tensor:
            arguments = [each(*(values[place] for place in places)) for each, places in inner]
            with torch.autocast(kind, autocast_dtype, is_autocast, cache_enabled=False):
                return step(*arguments)

        with torch.no_grad():
            trial = step(*(self._trial_of(part) for part in parts))
        shape = resized(self.shape, self.axis, trial.shape[-1])
        return Expression(tuple(sources), shape, self.axis, trial.dtype, function)

    def _beside(self, operand: Tensor) -> "Expression":
        """A plain tensor, as an expression in this one's layout."""
        if not operand.ndim:
            return Expression((Source(operand.clone(), is_shared=True),), operand.shape, self.axis, operand.dtype)
        operand = operand[(None,) * (len(self.shape) - operand.ndim)]
        width = operand.shape[self.axis]
        shape = resized(self.shape, self.axis, width)
        if operand.numel() == width:  # it may be a gathered weight, whose memory will go
            return Expression((Source(operand.flatten().clone(), is_shared=True),), shape, self.axis, operand.dtype)
        return Expression((Source(operand.expand(shape)),), shape, self.axis, operand.dtype)

    def _trial_of(self, part: "Expression") -> Tensor:
        first = part.sources[0]
        if first.is_shared:
            return first.rows
        return torch.empty(0, part.shape[self.axis], dtype=part.dtype, device=first.rows.device)


def resized(shape: Sequence[int], axis: int, size: int) -> torch.Size:
    return torch.Size([*shape[:axis], size, *shape[axis + 1 :]])
