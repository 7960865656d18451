"""How the values of deferred logits follow from the hidden states, row by row."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.logits.vocabulary import Vocabulary
from lightning_lockstep.layout import padded_rows

_EDITED = (
    "Deferred logits are used after the head's input, or a tensor that they were combined with, was changed in place. "
    "Use them before that change, or leave defer_logits out."
)


class SourceTensors(NamedTuple):
    """A `Source` as autograd sees it, or the gradients of that."""

    rows: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True, eq=False)
class Source:
    """An input of an expression: hidden states that a head's `weight` turns into logits, or values as they are.

    `rows` has the logits' shape, except on the axis of the classes. If it `is_shared`, it serves every row as it is.
    """

    rows: Tensor
    # That of `rows`, when they had the values that are meant.
    write_count: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    # The head has only this rank's classes of it.
    vocabulary: Vocabulary | None = None
    is_shared: bool = False

    @classmethod
    def of(
        cls,
        rows: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> "Source":
        return cls(rows, torch_compat.write_count(rows), weight, bias, vocabulary)

    @property
    def weight_size(self) -> int:
        """That of the largest slice, so that all ranks decide alike by it."""
        if self.weight is None or self.vocabulary is None:
            return 0 if self.weight is None else self.weight.numel()
        return padded_rows(self.vocabulary.size, self.vocabulary.ranks.size) * self.weight.shape[1]

    @classmethod
    def shared(cls, values: Tensor) -> "Source":
        """It takes a copy, because they may be a gathered weight, whose memory will go."""
        return replace(cls.of(values.clone()), is_shared=True)

    def tensors(self) -> SourceTensors:
        if torch_compat.write_count(self.rows) != self.write_count:
            raise RuntimeError(_EDITED)
        is_unfit_for_autograd = self.rows.is_inference() and not torch.is_inference_mode_enabled()
        return SourceTensors(self.rows.clone() if is_unfit_for_autograd else self.rows, self.weight, self.bias)

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "Source":
        self.tensors()  # an edit must not go unnoticed
        return self if self.is_shared else Source.of(change(self.rows), self.weight, self.bias, self.vocabulary)

    def detached(self) -> "Source":
        weight, bias = (each if each is None else each.detach() for each in (self.weight, self.bias))
        return replace(self, rows=self.rows.detach(), weight=weight, bias=bias)


def _itself(logits: Tensor) -> Tensor:
    return logits


class Scaling(NamedTuple):
    """A step that multiplies each row by a number. Its operands are the sources at these `places`."""

    step: Callable[..., Tensor]
    places: tuple[int, ...]


@dataclass(frozen=True)
class Expression:
    """A tensor of `shape`, whose classes lie along `axis`. Its first source is a head's.

    `function` gets a matrix for each source, with some rows and their classes, and returns those rows of the tensor.
    With a `vocabulary` it returns only this rank's classes of them.
    """

    sources: tuple[Source, ...]
    shape: torch.Size
    axis: int
    dtype: torch.dtype
    function: Callable[..., Tensor] = _itself
    # Its last steps, as far as they only scale rows, and the function without them.
    scalings: tuple[Scaling, ...] = ()
    unscaled: Callable[..., Tensor] = _itself
    vocabulary: Vocabulary | None = None

    @property
    def device(self) -> torch.device:
        return self.sources[0].rows.device

    @property
    def weights(self) -> list[Tensor]:
        return [source.weight for source in self.sources if source.weight is not None]

    @property
    def requires_grad(self) -> bool:
        tensors = (each for source in self.sources for each in (source.rows, source.weight, source.bias))
        return any(each is not None and each.requires_grad for each in tensors)

    def tensors(self) -> list[Tensor | None]:
        """The three `SourceTensors` of each source, in one list."""
        return [tensor for source in self.sources for tensor in source.tensors()]

    def without_rows(self) -> Tensor:
        """A matrix of no rows. An operation on it shows its result's dtype and width, and raises for bad arguments."""
        first = self.sources[0]
        if first.is_shared:
            return first.rows
        return torch.empty(0, self.shape[self.axis], dtype=self.dtype, device=self.device)

    def detached(self) -> "Expression":
        return replace(self, sources=tuple(source.detached() for source in self.sources))

    def with_rows(self, change: Callable[[Tensor], Tensor], shape: torch.Size, axis: int) -> "Expression":
        """The expression of other rows, or of the same ones in another layout. `change` is applied to each source's."""
        return replace(self, sources=tuple(source.with_rows(change) for source in self.sources), shape=shape, axis=axis)

    def joined(self) -> "Expression":
        """The same tensor, with a `function` that returns all classes. The ranks then exchange each chunk."""
        if self.vocabulary is None:
            return self
        return self._followed_by(self.vocabulary.whole, None)

    def _followed_by(self, change: Callable[[Tensor], Tensor], vocabulary: Vocabulary | None) -> "Expression":
        function, unscaled = self.function, self.unscaled
        return replace(
            self,
            function=lambda *values: change(function(*values)),
            unscaled=lambda *values: change(unscaled(*values)),
            vocabulary=vocabulary,
        )

    def then(
        self,
        step: Callable[..., Tensor],
        operands: Sequence["Expression | Tensor"] = (),
        on_slices: Callable[..., Tensor] | None = None,
        keeps_classes: bool = False,
    ) -> "Expression":
        """The expression of `step(self, *operands)`, which treats each row by itself.

        An operand is an expression of the same layout, or a tensor that broadcasts to this one's rows.
        `on_slices` does the same for a split vocabulary, which it gets first. If it `keeps_classes`, it returns this
        rank's. Without it the chunks are joined.
        """
        others = [each.joined() if isinstance(each, Expression) else self._beside(each) for each in operands]
        if self.vocabulary is None or on_slices is None:
            return self._then(step, step, [self.joined(), *others], None)
        vocabulary = self.vocabulary if keeps_classes else None
        return self._then(step, functools.partial(on_slices, self.vocabulary), [self, *others], vocabulary)

    def each_class(self, step: Callable[..., Tensor], operands: Sequence["Expression | Tensor"] = ()) -> "Expression":
        """Like `then`, for a step that treats each class by itself too."""
        vocabulary = self.vocabulary
        if vocabulary is None:
            return self.then(step, operands)
        others = [each if isinstance(each, Expression) else self._beside(each) for each in operands]
        sliced = [each if each.vocabulary else each._followed_by(vocabulary.beside, vocabulary) for each in others]
        return self._then(step, step, [self, *sliced], vocabulary)

    def _then(
        self,
        step: Callable[..., Tensor],
        run: Callable[..., Tensor],
        parts: Sequence["Expression"],
        vocabulary: Vocabulary | None,
    ) -> "Expression":
        """`run` computes the chunks of `step`'s result, from those of the `parts`."""
        sources = list(dict.fromkeys(source for part in parts for source in part.sources))
        # It must not refer to the sources, which a graph would then keep alive.
        inner = [(part.function, [sources.index(source) for source in part.sources]) for part in parts]
        kind = self.device.type
        autocast_dtype = torch.get_autocast_dtype(kind)
        is_autocast = torch.is_autocast_enabled(kind)

        with torch.no_grad():
            trial = step(*(part.without_rows() for part in parts))
        dtype = trial.dtype

        def function(*values: Tensor) -> Tensor:
            arguments = [each(*(values[place] for place in places)) for each, places in inner]
            with torch.autocast(kind, autocast_dtype, is_autocast, cache_enabled=False):
                return run(*arguments).to(dtype)

        shape = resized(self.shape, self.axis, trial.shape[-1])
        result = Expression(tuple(sources), shape, self.axis, dtype, function, (), function, vocabulary)
        return result if trial.is_floating_point() else result.detached()

    def scaled(self, step: Callable[..., Tensor], operands: Sequence[Tensor] = ()) -> "Expression":
        """Like `then`, for a step that multiplies each row by a number, or casts it."""
        result = self.each_class(step, operands)
        earlier = len(self.sources)
        unscaled = self.unscaled
        scaling = Scaling(step, tuple(range(earlier, len(result.sources))))
        return replace(result, scalings=(*self.scalings, scaling), unscaled=lambda *values: unscaled(*values[:earlier]))

    def without_scalings(self) -> "Expression":
        """The values that `scalings` apply to."""
        unscaled, dtype = self.unscaled, self.dtype
        return replace(self, function=lambda *values: unscaled(*values).to(dtype), scalings=(), unscaled=_itself)

    def _beside(self, operand: Tensor) -> "Expression":
        """A plain tensor, as an expression in this one's layout."""
        if not operand.ndim:
            return Expression((Source.shared(operand),), operand.shape, self.axis, operand.dtype)
        operand = operand[(None,) * (len(self.shape) - operand.ndim)]
        width = operand.shape[self.axis]
        shape = resized(self.shape, self.axis, width)
        source = Source.shared(operand.flatten()) if operand.numel() == width else Source.of(operand.expand(shape))
        return Expression((source,), shape, self.axis, operand.dtype)


def resized(shape: Sequence[int], axis: int, size: int) -> torch.Size:
    return torch.Size([*shape[:axis], size, *shape[axis + 1 :]])
