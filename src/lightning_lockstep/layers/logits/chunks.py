"""Computes an expression of logits and its gradients, some rows at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.logits.expression import Expression, SourceTensors, resized
from lightning_lockstep.sharding.recomputation import saving_plainly

# With fewer rows, a chunk's products are slower than the whole's.
_FEWEST_ROWS = 128
_FEWEST_CHUNKS = 4

# The tensors of all sources, or their gradients, as `Expression.tensors` lists them.
Tensors = Sequence[Tensor | None]


class Chunks:
    """Runs an expression on its tensors. It keeps none of them, so that autograd can.

    With `keeps_slices`, the chunks of a split vocabulary have only this rank's classes.
    """

    def __init__(self, expression: Expression, keeps_slices: bool = False) -> None:
        self._function = (expression if keeps_slices else expression.joined()).function
        self.vocabulary = expression.vocabulary
        self._ranks = next((source.vocabulary.ranks for source in expression.sources if source.vocabulary), None)
        self._are_shared = [source.is_shared for source in expression.sources]
        self.shape = expression.shape
        self._axis = expression.axis
        self.dtype = expression.dtype
        self.wide_dtype = torch.promote_types(self.dtype, torch.float32)
        self.number_of_tensors = len(expression.sources) * len(SourceTensors._fields)
        self._device = expression.device
        self.rows = resized(self.shape, self._axis, 1).numel()
        # Each chunk reads the weight and adds to its gradient. That traffic is small beside half as many rows.
        width = max(weight.shape[1] for weight in expression.weights)
        self._rows_a_chunk = max(min(max(_FEWEST_ROWS, width // 2), math.ceil(self.rows / _FEWEST_CHUNKS)), 1)

    def at_once(self, tensors: Tensors) -> Tensor:
        """Compute all of it, as a plain head would. Autograd records this."""
        with self._without_autocast():
            whole = self._function(*self._values(self._sources(tensors), slice(None)))
        return self.laid_out(whole, self.shape)

    def values(self, tensors: Tensors) -> Tensor:
        """Compute all of it, without gradients. It is meant for results that are narrower than the logits."""
        result = torch.empty(self.rows, self.shape[self._axis], dtype=self.dtype, device=self._device)
        self.visit(tensors, result.__setitem__, range(self.rows))
        return self.laid_out(result, self.shape)

    def visit(self, tensors: Tensors, visitor: Callable[[slice, Tensor], object], rows: range) -> None:
        """Show `visitor` each chunk of some `rows`, with its result."""
        sources = self._sources(tensors)
        with self._without_autocast():
            for chunk in self.slices(rows):
                visitor(chunk, self._function(*self._values(sources, chunk)))

    def backward(self, tensors: Tensors, needs: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        """The gradients of the tensors that `needs` names, given the whole result's. It computes the chunks again."""
        if torch.is_grad_enabled():
            return self._backward_with_graph(tensors, needs, gradient)
        matrix = self.as_matrix(gradient)
        return self.gradients(tensors, needs, lambda rows, _: matrix[rows], range(self.rows))

    def gradients(
        self, tensors: Tensors, needs: Sequence[bool], gradient_for: Callable[[slice, Tensor], Tensor], rows: range
    ) -> list[Tensor | None]:
        """Add up the gradients of some `rows`. `gradient_for` gets each chunk's result, and returns its gradient."""
        sources = self._sources(tensors)
        sums = _grouped([self._zeros_for(tensor) if need else None for tensor, need in _pairs(sources, needs)])
        with self._without_autocast(), saving_plainly():
            for chunk in self.slices(rows):
                self._add_chunk(sources, sums, chunk, gradient_for)
        found: list[Tensor | None] = []
        for total, given, is_shared in zip(sums, _grouped(tensors), self._are_shared, strict=True):
            if total.rows is not None and given.rows is not None and not is_shared:
                total = total._replace(rows=self.laid_out(total.rows, given.rows.shape))
            found += total
        return found

    def _add_chunk(
        self,
        sources: list[SourceTensors],
        sums: list[SourceTensors],
        rows: slice,
        gradient_for: Callable[[slice, Tensor], Tensor],
    ) -> None:
        values = [value.detach() for value in self._values(sources, rows)]
        wanted = [place for place, total in enumerate(sums) if any(each is not None for each in total)]
        with torch.enable_grad():
            leaves = [values[place].requires_grad_() for place in wanted]
            result = self._function(*values)
        gradient = gradient_for(rows, result.detach()).to(result.dtype)
        found: Tensors = [gradient]
        if len(leaves) > 1 or result is not leaves[0]:
            found = torch_compat.gradients_within([result], leaves, [gradient])
        del values, leaves, result, gradient  # before the products need memory
        for place, of_value in zip(wanted, found, strict=True):
            if of_value is not None:
                _add(sums[place], sources[place], slice(None) if self._are_shared[place] else rows, of_value)

    def _backward_with_graph(self, tensors: Tensors, needs: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        # One tensor may depend on another. A view of each gets only the gradient that passes through this expression.
        views = [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        wanted = [view for view, need in zip(views, needs, strict=True) if need and view is not None]
        found = iter(torch_compat.gradients_within([self.at_once(views)], wanted, [gradient], create_graph=True))
        return [next(found) if need else None for need in needs]

    def _sources(self, tensors: Tensors) -> list[SourceTensors]:
        """Each source's tensors, with its rows as a matrix. Each pass over the chunks begins with it."""
        if self._ranks is not None:
            self._ranks.announce("computing deferred logits")
        return [
            source if is_shared or source.rows is None else source._replace(rows=self.as_matrix(source.rows))
            for source, is_shared in zip(_grouped(tensors), self._are_shared, strict=True)
        ]

    def _values(self, sources: list[SourceTensors], chunk: slice) -> list[Tensor]:
        values = []
        for (rows, weight, bias), is_shared in zip(sources, self._are_shared, strict=True):
            assert rows is not None
            own = rows if is_shared else rows[chunk]
            values.append(own if weight is None else F.linear(own, weight, bias))
        return values

    def slices(self, rows: range) -> Iterator[slice]:
        """The rows of each chunk. The planner runs only the first two."""
        for start in rows[:: self._rows_a_chunk]:
            yield slice(start, min(start + self._rows_a_chunk, rows.stop))

    def as_matrix(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self._axis, -1).reshape(self.rows, tensor.shape[self._axis])

    def laid_out(self, matrix: Tensor, shape: torch.Size) -> Tensor:
        """The reverse of `as_matrix`."""
        axis = self._axis
        return matrix.reshape(*shape[:axis], *shape[axis + 1 :], shape[axis]).movedim(-1, axis)

    def _zeros_for(self, tensor: Tensor | None) -> Tensor | None:
        """Sums over many chunks need 32 bits."""
        assert tensor is not None
        return tensor.new_zeros(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32))

    def _without_autocast(self) -> contextlib.AbstractContextManager[object]:
        """The head's tensors are cast already, and each later step knows its own setting."""
        return torch.autocast(self._device.type, enabled=False)


def _add(total: SourceTensors, source: SourceTensors, rows: slice, gradient: Tensor) -> None:
    """Add what the gradient of a chunk of a source's values gives its tensors."""
    if source.weight is None and total.rows is not None:
        (total.rows[rows] if total.rows.ndim else total.rows).add_(gradient)
        return
    assert source.rows is not None and source.weight is not None
    if total.rows is not None:
        total.rows[rows] = gradient @ source.weight
    if total.weight is not None and total.weight.dtype == gradient.dtype:
        total.weight.addmm_(gradient.T, source.rows[rows])
    elif total.weight is not None:
        total.weight.add_(gradient.T @ source.rows[rows])
    if total.bias is not None:
        total.bias.add_(gradient.sum(0, dtype=total.bias.dtype))


def _grouped(tensors: Tensors) -> list[SourceTensors]:
    size = len(SourceTensors._fields)
    return [SourceTensors(*tensors[start : start + size]) for start in range(0, len(tensors), size)]


def _pairs(sources: list[SourceTensors], needs: Sequence[bool]) -> Iterator[tuple[Tensor | None, bool]]:
    return zip((tensor for source in sources for tensor in source), needs, strict=True)


def computed_in_chunks(expression: Expression) -> Tensor:
    """The expression's values. Their backward pass computes each chunk again."""
    values: Tensor = _InChunks.apply(Chunks(expression), *expression.tensors())
    return values


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: Chunks, *tensors: Tensor | None) -> Tensor:
        ctx.chunks = chunks
        ctx.save_for_backward(*tensors)
        return chunks.values(tensors).detach()  # autograd forbids edits of a view that is made here

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.chunks.backward(ctx.saved_tensors, ctx.needs_input_grad[1:], gradient)
