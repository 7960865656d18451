"""Serves the user's own calls of `torch.distributed` while shapes are unequal, and notes which steps gather rows."""

import contextlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control.places import is_main_thread
from lightning_lockstep.evaluation.gathers import Shapes
from lightning_lockstep.evaluation.spare import counts_for_nothing
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.patches import Patches
from lightning_lockstep.trees import search

_INTO_TENSOR = ("all_gather_into_tensor", "all_gather_single")
_GATHERS = ("all_gather", *_INTO_TENSOR, "gather")
_OTHERS = (
    "all_reduce",
    "reduce",
    "broadcast",
    "barrier",
    "all_gather_object",
    "gather_object",
    "broadcast_object_list",
)
_NOTE = (
    "lightning-lockstep: a loader's rows do not divide among the ranks, and {}. If your code counts on equal shares, "
    "pass Safeguards({}=False) to get Lightning's padding."
)


class UnevenShapes:
    """Whether the ranks' tensors may differ in shape: from a batch that does not divide, until training goes on."""

    def __init__(self, context: ParallelContext, models: Callable[[], Sequence[Parallel]]) -> None:
        self._context = context
        self._models = models
        self._patches = Patches()
        self._checks_all_calls: bool | None = None
        # The step that is being watched: its number of rows, and whether it trains.
        self._watched: tuple[int, bool] | None = None
        self._evaluation_gathers = False
        self.training_gathers = False
        self.are_expected = False
        self.is_in_training_step = False
        # What the user's code may not have expected, each with whether it was in training.
        self._surprises: dict[tuple[str, bool], None] = {}

    def note_spare(self, is_training: bool) -> None:
        self._surprises["this rank had no row in its last batch", is_training] = None

    def note_joined_gather(self) -> None:
        self._surprises["a gather has returned their rows without padding", not self._checks_all_calls] = None

    def explain(self, error: BaseException) -> None:
        """Add a note to an error that may come from a batch without padding."""
        if not isinstance(error, Exception) or isinstance(error, LockstepError):
            return
        for what, is_training in self._surprises:
            note = _NOTE.format(what, "exact_training" if is_training else "exact_evaluation")
            if sys.version_info >= (3, 11):
                error.add_note(note)
            else:
                logging.getLogger(__name__).error(note)
        self._surprises.clear()

    def begin(self, is_training: bool = False) -> None:
        """In training, DDP makes calls of its own, which the ranks may come to at different times."""
        self.are_expected = True
        if self._checks_all_calls == (not is_training):
            return
        self._checks_all_calls = not is_training
        self._patch()

    def _patch(self) -> None:
        """Wrap the calls that need it now, in the place of those that did before."""
        self._patches.close()
        names: tuple[str, ...] = () if self._watched is None else _INTO_TENSOR
        if self._checks_all_calls is not None:
            names = (*_GATHERS, *(_OTHERS if self._checks_all_calls else ["all_reduce"]))
        for name in names:
            if hasattr(dist, name):
                self._patches.wrap(dist, name, self._call, name, inspect.signature(getattr(dist, name)))

    def end(self) -> None:
        self.are_expected = False
        self._surprises.clear()
        self.restore_torch()

    def restore_torch(self) -> None:
        """When the run ends. The strategy's own collectives go on as before, for what the run has returned."""
        self._checks_all_calls = None
        self._patch()

    @contextlib.contextmanager
    def in_training_step(self) -> Iterator[None]:
        self.is_in_training_step = True
        try:
            yield
        finally:
            self.is_in_training_step = False

    def leave_out_of_sum(self, tensor: Tensor) -> None:
        """Zero the tensor if it is of a stand-in. A weight or a buffer is not."""
        if not counts_for_nothing(self._context):
            return
        modules: list[Any] = [getattr(model, "root", model) for model in self._models()]
        state = (each for module in modules for each in (*module.parameters(), *module.buffers()))
        if not any(type(each.data) is Tensor and each.data_ptr() == tensor.data_ptr() for each in state):
            tensor.data.zero_()

    # A loss over gathered rows finds a rank's own by their position, so its batches must keep their padding.

    def needs_one_shape(self, is_training: bool) -> bool:
        return self.training_gathers and (is_training or self._evaluation_gathers)

    @contextlib.contextmanager
    def watching(self, batch: object, is_training: bool) -> Iterator[None]:
        """Note whether the step inside gathers its rows from all ranks."""
        rows = next((len(tensor) for tensor in search(batch, Tensor, 4, in_attributes=True) if tensor.ndim), 1)
        self._watched = (rows or 1, is_training)
        self._patch()
        try:
            with _seeing_gathers(self.note_gather):
                yield
        finally:
            self._watched = None
            self._patch()

    def note_gather(self, tensor: Tensor, sync_grads: bool = False) -> None:
        if not tensor.ndim:
            return
        self.training_gathers |= sync_grads
        if self._watched is None:
            return
        rows, is_training = self._watched
        if rows in tensor.shape or (tensor.ndim > 1 and len(tensor) % rows == 0):
            self.training_gathers |= is_training
            self._evaluation_gathers |= not is_training

    @torch_compat.never_compiled
    def _call(
        self, name: str, signature: inspect.Signature, collective: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        bound = signature.bind(*args, **kwargs)
        if not is_main_thread() or bound.arguments.get("group") not in (None, dist.group.WORLD):
            return collective(*args, **kwargs)
        if self._checks_all_calls is None:  # the step is only being watched
            self.note_gather(list(bound.arguments.values())[1])
            return collective(*args, **kwargs)
        if name in _GATHERS:
            return self._gather(name, bound, collective)
        if self._checks_all_calls:
            self._context.announce(f"torch.distributed.{name}")
        is_sum = name.endswith("reduce") and bound.arguments.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
        is_users = self._checks_all_calls or torch.is_grad_enabled()  # and not of a backward pass
        if is_sum and is_users:
            self.leave_out_of_sum(bound.arguments["tensor"])
        return collective(*args, **kwargs)

    def _gather(self, name: str, bound: inspect.BoundArguments, collective: Callable[..., Any]) -> Any:
        """Gather tensors of one shape, and resize the outputs, which the user has made for this rank's."""
        context = self._context
        call = f"torch.distributed.{name}"
        first, second = list(bound.signature.parameters)[:2]
        source, target = (first, second) if name == "gather" else (second, first)
        tensor = bound.arguments[source]
        outputs = bound.arguments.get(target)
        self.note_gather(tensor)
        if name == "all_gather" and len({output.shape for output in outputs or ()}) > 1:  # the user has seen to it
            context.announce(call)
            return collective(*bound.args, **bound.kwargs)
        shapes = Shapes.of(context, call, tensor)
        if shapes.are_alike:
            return collective(*bound.args, **bound.kwargs)

        keeps_padding = shapes.keep_padding(context, call, in_loss=self.is_in_training_step)
        if not keeps_padding:
            self.note_joined_gather()
        padded = bound.arguments[source] = shapes.padded(tensor)
        if outputs is None:
            return collective(*bound.args, **bound.kwargs)
        table = padded.new_empty((len(shapes.of_ranks), *padded.shape))
        is_stacked = isinstance(outputs, Tensor) and outputs.ndim > tensor.ndim
        bound.arguments[target] = table.view(-1, *padded.shape[1:]) if isinstance(outputs, Tensor) else list(table)
        work = collective(*bound.args, **bound.kwargs)
        if work is not None:
            work.wait()
        if isinstance(outputs, Tensor):
            joined = table if keeps_padding else shapes.joined(table)
            outputs.data = joined if is_stacked else joined.reshape(-1, *padded.shape[1:])
        else:
            parts = list(table) if keeps_padding else shapes.parts(table)
            del outputs[len(parts) :]
            for output, part in zip(outputs, parts, strict=False):
                output.data = part
        return work


@contextlib.contextmanager
def _seeing_gathers(note: Callable[[Tensor], None]) -> Iterator[None]:
    """Show `note` what the user's code gathers, also through a function that it has imported by name."""
    stock = dist.ProcessGroup.allgather

    def allgather(group: dist.ProcessGroup, outputs: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        for tensor in search(inputs, Tensor, depth=1):
            if tensor.is_floating_point():  # pickled objects travel this way too
                note(tensor)
        return stock(group, outputs, inputs, *args, **kwargs)

    with Patches() as patches:
        patches.set(dist.ProcessGroup, "allgather", allgather)
        yield
