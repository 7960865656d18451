"""A sharded model's backward pass. FSDP2 gathers and reduces in it, and we act just before and after each such step.

A unit is *open* from its gather to its reduction. FSDP2 opens it at an exit, and closes it at the node on its inputs.
It closes those that are left, such as the root, in a callback when the pass ends. See Note [Exits].

Note [Second-order passes]
A backward pass with `create_graph` builds a graph that reads the weights, and that has no exits. On a device its nodes
are made by another thread, and have no order among the others. So such a pass reduces nothing, and *pins* the units
that it opens. Until the optimizer steps, they stay gathered and reduce only where a backward pass ends.
"""

import contextlib
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.replication.outputs import graph_tensors
from lightning_lockstep.sharding.running.passes import UNITS_ADVICE, Pass, Purpose

if TYPE_CHECKING:
    from lightning_lockstep.sharding.model import ShardedModel
    from lightning_lockstep.sharding.running.unit import Unit

_HOOKED = "lockstep"


@dataclass
class _Progress:
    """How far one backward pass has come."""

    builds_graph: bool
    # The forward passes that it has reached by an exit.
    reached: set[Pass] = field(default_factory=set)
    # The units that it has yet to reach by an exit, the next one last.
    coming: list["Unit"] = field(default_factory=list)
    # The passes that it enters by no exit, and has yet to leave.
    without_exit: list[Pass] = field(default_factory=list)
    open: set["Unit"] = field(default_factory=set)
    closed: set["Unit"] = field(default_factory=set)
    # The parameters that this rank has reduced a gradient of.
    used_here: set[str] = field(default_factory=set)
    until_the_rest: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    until_the_end: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Backward:
    def __init__(self, model: "ShardedModel", units_ahead: int) -> None:
        self._model, self._units_ahead = model, units_ahead
        # In the order in which they ended.
        self._passes: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        # The latest passes that had no entry, by unit. Unlike those that are still alive, all ranks count the same.
        self._without_entry: Counter[Unit] = Counter()
        self._has_ended_since = False
        self._progress: _Progress | None = None
        self._plain_reads: Any = None

    @property
    def is_unfinished(self) -> bool:
        return self._progress is not None

    def hook_entry(self, forward: Pass, inputs: Any) -> None:
        """Act around the node that FSDP2 has put on a pass's inputs, if any of them needs a gradient."""
        for tensor in graph_tensors(inputs):
            node: Any = tensor.grad_fn
            if forward.unit.fsdp.is_reducing_node(node) and _HOOKED not in node.metadata:
                node.metadata[_HOOKED] = True
                node.register_prehook(functools.partial(self._before_closing, forward))
                node.register_hook(functools.partial(self._after_closing, forward))
                forward.entry = weakref.ref(node)
                return

    def expect(self, forward: Pass) -> None:
        """A forward pass has ended, and a backward pass may go through it."""
        running = self._model.passes.running
        if forward.purpose is Purpose.REENTRANT:
            if not running:
                return
            # It will be reached if the outermost pass is.
            forward.exits = running[0].exits
            running[0].inner.append(forward)
        self._passes[next(self._numbers)] = forward
        if self._has_ended_since:
            self._has_ended_since = False
            self._without_entry.clear()
        if forward.entry is None and forward.purpose is Purpose.TRAINING:
            self._without_entry[forward.unit] += 1

    def begin_if_entered(self) -> None:
        """Autograd is about to run the first node of a pass, which may have nothing to do with this model."""
        if self._progress is None:
            progress = self._survey()
            if progress.coming or progress.without_exit:
                self._start(progress)

    def reach_exit(self, forward: Pass, _: Tensor) -> None:
        """It runs before FSDP2's hook on the same tensor."""
        progress, unit = self._begin(forward), forward.unit
        if forward not in progress.reached:
            progress.reached.add(forward)
            _drop_from_last(unit, progress.coming)
        self._open(unit, ahead=list(itertools.islice(reversed(progress.coming), self._units_ahead)))
        if not forward.is_told_to_fsdp or len(unit.modules) > 1:  # FSDP2 has no hook here
            unit.fsdp.begin_backward()

    def note_used(self, names: Iterable[str]) -> set[str]:
        """Add to the parameters that this rank has used in this pass, and return all of them."""
        used_here = self._begin().used_here
        used_here.update(names)
        return used_here

    def run_empty(self) -> None:
        """A backward pass that computes nothing. Its end reduces the gradients that the units hold."""
        with torch.inference_mode(False), torch.enable_grad():
            token = torch.zeros((), device="cpu", requires_grad=True)
            token.register_hook(lambda _: self._open_without_exit(self._model.units[0]))
            token.backward()

    def forget(self) -> None:
        """The pass is over, or will not reach its end."""
        self._has_ended_since = True
        progress, self._progress = self._progress, None
        if progress is not None:
            progress.until_the_rest.close()
            progress.until_the_end.close()

    def _begin(self, reached: Pass | None = None) -> _Progress:
        return self._progress or self._start(self._survey(reached))

    def _survey(self, reached: Pass | None = None) -> _Progress:
        """Ask autograd which units the pass will go through."""
        progress = _Progress(builds_graph=torch.is_grad_enabled())
        unexplained = self._without_entry.copy()
        for forward in list(self._passes.values()):
            if forward is reached or any(map(_will_run, forward.exits)):
                progress.coming.append(forward.unit)
                if forward.entry is None:
                    unexplained[forward.unit] -= 1
            elif _will_run(forward.entry):
                progress.without_exit.append(forward)
        # A pass that has no entry shows only by its weights.
        entered = {*progress.coming, *(forward.unit for forward in progress.without_exit)}
        for unit in self._model.units:
            may_hide_a_pass = unit not in entered or unexplained[unit] > 0
            if may_hide_a_pass and torch_compat.will_reach_any(unit.weights.copies):
                progress.without_exit.append(Pass(unit, Purpose.TRAINING))
        return progress

    def _start(self, progress: _Progress) -> _Progress:
        model, until_the_end = self._model, progress.until_the_end
        self._progress = progress
        torch_compat.after_backward(self._before_the_rest)  # it comes before FSDP2's own callback
        for forward in model.passes.running:  # the backward pass is inside these
            until_the_end.enter_context(forward.unit.fsdp.reshards_after_backward.off())
            if progress.builds_graph:
                forward.unit.pin()
        for unit in model.units:  # see Note [Second-order passes]
            if progress.builds_graph:
                until_the_end.enter_context(unit.fsdp.reduces.off())
            elif unit.is_pinned:
                progress.until_the_rest.enter_context(unit.fsdp.reduces.off())
        for forward in progress.without_exit:
            self._open_without_exit(forward.unit)
        return progress

    def _open(self, unit: "Unit", ahead: list["Unit"]) -> None:
        progress = self._begin()
        progress.open.add(unit)
        progress.closed.discard(unit)
        if progress.builds_graph:
            unit.pin()
        unit.before_backward(ahead)

    def _open_without_exit(self, unit: "Unit") -> None:
        if unit not in self._begin().open:
            self._open(unit, ahead=[])
            unit.fsdp.begin_backward()

    def _before_closing(self, forward: Pass, _: Any) -> None:
        self._begin()
        forward.unit.reduction.prepare()
        # FSDP2's own reads of the shards are cheaper so. The user's hooks must see them as whole tensors.
        plain_reads = torch_compat.without_subclass_hooks()
        plain_reads.__enter__()  # if the node raises, autograd restores the thread's state
        if torch_compat.has_accumulation_hooks(forward.unit.weights.shards):
            plain_reads.__exit__(None, None, None)
        else:
            self._plain_reads = plain_reads

    def _after_closing(self, forward: Pass, *_: Any) -> None:
        plain_reads, self._plain_reads = self._plain_reads, None
        if plain_reads is not None:
            plain_reads.__exit__(None, None, None)
        progress, unit = self._begin(), forward.unit
        progress.open.discard(unit)
        progress.closed.add(unit)
        unit.settle()
        if forward in progress.without_exit:
            progress.without_exit.remove(forward)
        if unit.is_pinned or any(other.unit is unit for other in progress.without_exit):
            self._open_without_exit(unit)

    def _before_the_rest(self) -> None:
        """See Note [Unused parameters]. The units that are left, such as the root, can wait for the bitmap."""
        model, progress = self._model, self._begin()
        progress.until_the_rest.close()
        control, usage = model.context.control, model.usage
        units = [unit for unit in model.units if unit.weights.shards]
        reduces = model.syncs and not progress.builds_graph
        used = None
        if reduces and (model.context.safeguards.match_calls or usage.whole):
            unreduced = (name for unit in units for name in unit.reduction.unreduced())
            here = [*progress.used_here, *usage.unsynced(), *unreduced]
            call = "the end of the backward pass"
            used, _ = usage.agree(control, call, here, direct=control.steps_next, advice=UNITS_ADVICE)
        else:
            control.end_direct_calls()
        for unit in units:
            if unit not in progress.closed:
                unit.drop_prefetch()
                unit.reduction.prepare(used)
        torch_compat.after_backward(functools.partial(self._end, reduces, used or set()))

    def _end(self, reduces: bool, used: set[str]) -> None:
        """FSDP2 has closed all units."""
        model, usage = self._model, self._model.usage
        self.forget()
        for unit in model.units:
            unit.settle()
        model.after_backward()
        model.reductions.wait()
        if reduces:
            model.averager.average({n: p for n, p in usage.whole.items() if n in used}, model.context.data_group())
            model.averager.end(usage.take_back_zeros(used))
            usage.clear(model.context.control.steps_next)


def _drop_from_last(unit: "Unit", units: list["Unit"]) -> None:
    """Cut the list off before the last place that `unit` has in it, if it has any."""
    for index in reversed(range(len(units))):
        if units[index] is unit:
            del units[index:]
            return


def _will_run(node: "weakref.ref[Any] | None") -> bool:
    alive = None if node is None else node()
    return alive is not None and torch_compat.will_run(alive)
