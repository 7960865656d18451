"""Runs the batches that do not divide among the ranks, in a loop of the user's own. See Note [Padding].

Fabric is not told whether a loop trains, so that is judged by what it has done. In training a spare rank runs its
stand-in. In an evaluation it saves rows of the batch before for the last one, so that the user's own sums are right.
Where it cannot, it leaves the batch out, unless the others make a collective call in it.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep.control.places import is_main_thread
from lightning_lockstep.data.padding import Share, Unpadded, pair, share_of
from lightning_lockstep.data.proxy import LoaderProxy
from lightning_lockstep.evaluation.batches import Settled, UnevenBatches, is_exact
from lightning_lockstep.evaluation.spare import after_stand_ins_only
from lightning_lockstep.numerics.metrics import sync_metrics_by_name
from lightning_lockstep.strategies.run import Run
from lightning_lockstep.trees import search

_UNEVEN = "a batch that does not divide among the ranks"
_OUT_OF_TURN = (
    "a loop reads ahead or keeps its batches, and its loader's last batch has too few rows for all ranks. So a few "
    "rows count twice. Use each batch before you ask for the next, or a number of rows that divides among the ranks."
)


@dataclass(eq=False)
class _Loop:
    """One pass over a loader, and what the user's code has done in it."""

    loader: object
    share: Share | None
    batches: int = 0  # so far
    # The loop whose batches come just before its own, for the same step.
    leader: "_Loop | None" = None
    # Whether gradients were on when its first batch was asked for.
    allows_gradients: bool = False
    has_backward_pass: bool = False
    has_had_uneven_batch: bool = False
    # Its current batch, if that is an uneven one that has yet to be trained on.
    pending: Settled | None = None
    # Whether any forward pass had gradients. None before the first.
    has_gradients: bool | None = None
    current: Any = None  # its latest batch
    is_current_used: bool = True
    # A batch was asked for before the last was used, and no model has been given the latest one since.
    may_read_ahead: bool = False
    # Once rows have been saved for the last batch: that batch on a rank that would be spare, and nothing on the others.
    saved: list[Any] | None = None


class LoopsOfFabric:
    def __init__(self, strategy: Any, run: Run, models: Callable[[], list[Any]]) -> None:
        assert run.uneven_shapes is not None
        self._context = run.context
        self._run = run
        self._models = models
        self._uneven = UnevenBatches(run.context, run.uneven_shapes)
        self._loops: list[_Loop] = []
        # What holds for the current batch, and for what follows an evaluation in which this rank had no row.
        self._step = run.patches.enter_context(contextlib.ExitStack())
        self._without_rows = run.patches.enter_context(contextlib.ExitStack())
        self._is_in_uneven_batch = False
        self._has_evaluated = False
        # The loop whose batch no model has seen yet. A batch that comes now is paired with it, as by `zip`.
        self._fresh: _Loop | None = None
        # The tensors of the last training batch that had spare ranks, once its turn is over.
        self._past: list[weakref.ref[Tensor]] = []
        self._was_given_past_batch = False
        run.patches.wrap(strategy.precision, "convert_input", self._note_inputs)
        run.patches.wrap(strategy.precision, "forward_context", self._forward_context)
        run.patches.wrap(strategy, "backward", self._backward)
        run.patches.wrap(sys, "excepthook", self._show_error)  # Fabric tells its strategy of no error
        if run.context.safeguards.match_logs:
            sync_metrics_by_name(nn.Module(), run.patches)

    def loader_for(self, loader: Any) -> Any:
        """The loader to give to Fabric."""
        return LoaderProxy(loader, lambda: self._go_through(iter(loader), loader), loader.__len__)

    def _go_through(self, batches: Iterator[Any], loader: object) -> Iterator[Any]:
        share = share_of(loader)
        loop = _Loop(loader, share)
        self._loops.append(loop)
        try:
            for count, batch in enumerate(batches):
                index = count if share is None else share.start + count
                part = None if share is None else share.part_at(index)
                if self._run.numerics is None or not is_main_thread():
                    yield part.padded(batch) if part and part.padded else batch
                    continue
                self._note_batch(loop)
                loop.may_read_ahead |= not loop.is_current_used
                self._was_given_past_batch = False
                loop.current = batch
                loop.is_current_used = False
                if loop.saved is not None:
                    yield from self._evaluate(loop.saved.pop() if loop.saved else batch, loop)
                elif isinstance(share, Unpadded) and share.can_lend_at(index) and self._may_lend(loop):
                    halves = share.lend()
                    loop.saved = halves[1:]
                    yield from self._evaluate(halves[0] if halves else batch, loop)
                elif part is not None or count == 0:
                    yield from self._run_batch(batch, index, loop, is_uneven=part is not None)
                else:
                    yield batch
        finally:
            self._end(loop)

    def _end(self, loop: _Loop) -> None:
        self._loops.remove(loop)
        shapes = self._uneven.shapes
        if loop.has_had_uneven_batch and not shapes.are_expected and self._run.numerics is not None:
            shapes.begin(is_training=True)  # the code that follows may gather what the steps have collected
        for outer in self._loops:
            if outer.pending is not None and not self._is_in_uneven_batch:  # an evaluation has come before its step
                self._step.enter_context(self._running(outer.pending, is_training=True))

    @contextlib.contextmanager
    def _running(self, settled: Settled, is_training: bool) -> Iterator[None]:
        self._is_in_uneven_batch = True
        try:
            with self._uneven.running(settled, is_training):
                yield
        finally:
            self._is_in_uneven_batch = False

    def _note_batch(self, loop: _Loop) -> None:
        """Pair two loops whose first batches come one after the other, with no pass of a model in between."""
        before, self._fresh = self._fresh, loop
        loop.batches += 1
        if loop.batches > 1:
            return
        loop.allows_gradients = torch.is_grad_enabled()
        if before and before in self._loops and (before.batches, before.allows_gradients) == (1, loop.allows_gradients):
            loop.leader = before

    def _pair(self, loop: _Loop, is_uneven: bool) -> bool:
        """Keep the padding that loops need which have stayed in step. Return whether this one's batch comes second."""
        follows = loop.leader is not None and loop.leader in self._loops and loop.leader.batches == loop.batches
        followers = [other for other in self._loops if other.leader is loop and other.batches == loop.batches - 1]
        partners = [loop.leader, *followers] if follows and loop.leader else followers
        if partners and loop.share is not None and is_uneven:
            pair([each.loader for each in (loop, *partners)])
            loop.share.keeps_padding |= not isinstance(loop.share, Unpadded)
        return follows

    def _may_lend(self, loop: _Loop) -> bool:
        """Whether the loop evaluates, on all ranks, and nothing needs its batch to stay whole."""
        if self._is_training(loop) or not is_exact(self._context, False) or self._uneven.shapes.training_gathers:
            return False
        if loop.leader is not None and loop.leader in self._loops:
            return loop.leader.saved is not None
        is_paired = any(other.leader is loop for other in self._loops)
        return not is_paired and self._context.control.try_sync(_UNEVEN, False) is not None

    def _evaluate(self, batch: Any, loop: _Loop) -> Iterator[Any]:
        """Yield a batch of real rows, whose number differs between the ranks."""
        self._step.close()
        self._without_rows.close()
        self._has_evaluated = loop.has_had_uneven_batch = True
        with contextlib.ExitStack() as step:
            step.enter_context(self._running(Settled([batch], is_uneven=True), is_training=False))
            self._step.push(step)
            yield batch

    def _run_batch(self, batch: Any, index: int, loop: _Loop, is_uneven: bool) -> Iterator[Any]:
        """Yield the batch, unless this rank leaves it out."""
        control = self._context.control
        is_training = self._is_training(loop)
        follows = self._pair(loop, is_uneven)
        settled = self._uneven.settle([loop.share], [batch], index, is_training)
        [batch] = settled.batches
        if follows:  # the leader's batch decides whether this rank is spare
            if settled.is_uneven:
                self._uneven.shapes.begin(is_training)
            yield batch
            return
        reads_ahead = loop.may_read_ahead and loop.has_gradients is not None
        everyones = control.try_sync(_UNEVEN, reads_ahead) if settled.is_uneven else []
        if everyones is None:  # this rank looks into the loader alone
            yield batch
            return
        may_leave_out = settled.has_spare_ranks and not is_training
        if may_leave_out and any(everyones):  # the batch that runs next is a full one
            self._context.notice("repeated_rows", _OUT_OF_TURN)
            settled = settled._replace(has_spare_ranks=False, is_spare=False)
            may_leave_out = False
        self._step.close()  # another loader's batch may still be open
        with contextlib.ExitStack() as step:
            if settled.is_uneven:
                loop.has_had_uneven_batch = True
                self._uneven.shapes.begin(is_training)
            if may_leave_out:
                with control.evaluating():  # no schedule holds, so each call is checked
                    control.sync(_UNEVEN)
            if may_leave_out and settled.is_spare:
                if self._has_evaluated and not control.others_call_before(_UNEVEN):
                    return
                if not self._has_evaluated:  # the code after the loop counts on having had a batch
                    step.callback(self._without_rows.enter_context, after_stand_ins_only())
            else:
                self._without_rows.close()
                self._has_evaluated = not is_training
            if may_leave_out:
                step.callback(self._release_spare_ranks)
            if settled.is_uneven:
                step.enter_context(self._running(settled, is_training))
                loop.pending = settled if is_training else None
            elif loop.batches == 1:
                step.enter_context(self._uneven.shapes.watching(batch, is_training))
            self._step.push(mine := step.pop_all())
        try:
            yield batch
        finally:
            mine.close()
            if settled.is_uneven and is_training:
                loop.pending = None
                self._step.close()
                if settled.has_spare_ranks:
                    self._past = [weakref.ref(tensor) for tensor in _tensors(batch)]
        if is_training and settled.has_spare_ranks and loop.has_backward_pass and not loop.is_current_used:
            self._context.notice("repeated_rows", _OUT_OF_TURN)

    def _show_error(self, stock: Callable[..., None], kind: type, error: BaseException, traceback: object) -> None:
        self._uneven.shapes.explain(error)
        stock(kind, error, traceback)

    def _release_spare_ranks(self) -> None:
        """Answer the ranks that wait to see whether this one makes a collective call."""
        control = self._context.control
        if control.is_in_run and self._context.world.health.is_sound:
            control.others_call_before(_UNEVEN)

    def _is_training(self, loop: _Loop) -> bool:
        if loop.has_backward_pass:
            return True
        if not torch.is_grad_enabled() or loop.has_gradients is False:
            return False
        return self._has_training_model()

    def _has_training_model(self) -> bool:
        return any(getattr(model, "root", model).training for model in self._models())

    def _note_inputs(self, stock: Callable[[Any], Any], inputs: Any) -> Any:
        """See which batch a model is given, where that is in doubt."""
        doubtful = [loop for loop in self._loops if loop.may_read_ahead]
        if doubtful or self._past:
            given = set(map(id, _tensors(inputs)))
            for loop in doubtful:
                loop.may_read_ahead = given.isdisjoint(map(id, _tensors(loop.current)))
            self._past = [each for each in self._past if each() is not None]
            given -= {id(tensor) for loop in self._loops for tensor in _tensors(loop.current)}
            self._was_given_past_batch = any(id(each()) in given for each in self._past)
        return stock(inputs)

    def _use_batches(self, is_backward: bool) -> None:
        """No rank is spare in a pass that may be of an earlier batch, which is a full one."""
        for loop in self._loops:
            is_earlier = loop.may_read_ahead or (is_backward and loop.has_gradients and not loop.is_current_used)
            loop.is_current_used = True
            if is_earlier and loop.pending is not None and loop.pending.has_spare_ranks:
                loop.pending = None
                self._step.close()
                self._context.notice("repeated_rows", _OUT_OF_TURN)

    def _forward_context(self, stock: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        has_gradients = torch.is_grad_enabled()
        self._fresh = None
        if has_gradients:
            self._use_batches(is_backward=False)
        else:
            for loop in self._loops:
                loop.is_current_used |= not loop.has_backward_pass
        if (
            has_gradients
            and self._uneven.shapes.are_expected
            and not self._is_in_uneven_batch
            and self._has_training_model()
        ):
            self._go_on_training()
        for loop in self._loops:
            loop.has_gradients = loop.has_gradients or has_gradients
        return stock()

    def _backward(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._use_batches(is_backward=True)
        if self._was_given_past_batch:
            self._context.notice("repeated_rows", _OUT_OF_TURN)
        for loop in self._loops:
            loop.has_backward_pass = True
            loop.pending = None
        self._fresh = None
        self._go_on_training()
        stock(*args, **kwargs)

    def _go_on_training(self) -> None:
        self._has_evaluated = False
        shapes = self._uneven.shapes
        if self._is_in_uneven_batch:
            shapes.begin(is_training=True)
        elif shapes.are_expected:
            shapes.end()
            self._without_rows.close()


def _tensors(batch: object) -> list[Tensor]:
    return list(search(batch, Tensor, 4, in_attributes=True))
