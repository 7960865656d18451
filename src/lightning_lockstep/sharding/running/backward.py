"""A sharded model's backward pass. FSDP2 gathers and reduces in it, and we act just before and after each such step.

A unit is *open* from its gather to its reduction. We open it before the first node of one of its calls: see Note
[Exits]. FSDP2 closes it at that call's *entry*, the node on its inputs. It closes the units that are left, such as the
root, in a callback when the pass ends.

Note [Second-order passes]
A backward pass with `create_graph` builds a graph that reads the weights, and that has no exits. On a device its nodes
are made by another thread, and have no order among the others. So such a pass reduces nothing, and *pins* the units
that it opens. Until the optimizer steps, they stay gathered and reduce only where a backward pass ends.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch.autograd.graph import Node

from lightning_lockstep import torch_compat
from lightning_lockstep.control import Phase
from lightning_lockstep.sharding.running.calls import UNITS_ADVICE, UnitCall
from lightning_lockstep.sharding.running.route import Route, RouteFinder

if TYPE_CHECKING:
    from lightning_lockstep.sharding.model import ShardedModel
    from lightning_lockstep.sharding.running.unit import Unit


@dataclass
class _Progress:
    """How far one backward pass has come."""

    route: Route
    builds_graph: bool
    # The calls whose output or entry it has passed.
    reached: set[UnitCall] = field(default_factory=set)
    open: set["Unit"] = field(default_factory=set)
    closed: set["Unit"] = field(default_factory=set)
    # The parameters that this rank has reduced a gradient of.
    used_here: set[str] = field(default_factory=set)
    # FSDP2's settings that are switched off until its callback, and until after it.
    until_callback: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    until_end: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Backward:
    """Opens and closes the units of one model as its backward passes reach them."""

    def __init__(self, model: "ShardedModel", units_ahead: int) -> None:
        self._model = model
        self._units_ahead = units_ahead
        self.routes = RouteFinder()
        self._progress: _Progress | None = None
        self._closing = contextlib.ExitStack()  # it spans the node in which FSDP2 closes a unit

    @property
    def is_unfinished(self) -> bool:
        return self._progress is not None

    def watch_entry(self, call: UnitCall, node: Node) -> None:
        """Hook the node at which FSDP2 will close the call's unit."""
        node.register_prehook(functools.partial(self._before_closing, call))
        node.register_hook(functools.partial(self._after_closing, call))

    def begin_if_entered(self) -> None:
        """Begin the pass whose first node autograd is about to run, unless it has nothing to do with this model."""
        if self._progress is not None:
            return
        route = self.routes.find(self._model.units)
        if route.is_entered:
            self._begin(route)

    def reach(self, call: UnitCall) -> None:
        """Open the call's unit, because the pass has come to one of its outputs."""
        progress = self._current()
        if call not in progress.reached:
            progress.reached.add(call)
            self._open_and_fetch_ahead(call.unit)

    def after_recomputation(self, unit: "Unit") -> None:
        if unit not in self._current().open:
            self._open_and_fetch_ahead(unit)

    def note_used(self, names: Iterable[str]) -> set[str]:
        """Add to the parameters that this rank has used in this pass, and return all of them."""
        used_here = self._current().used_here
        used_here.update(names)
        return used_here

    def run_empty(self) -> None:
        """Run a backward pass that computes nothing. Its end reduces the gradients that the units hold."""
        with torch.inference_mode(False), torch.enable_grad():
            token = torch.zeros((), device="cpu", requires_grad=True)
            token.register_hook(lambda _: self._open(self._model.units[0]))
            token.backward()

    def forget(self) -> None:
        """Drop the state of a pass that is over, or that will not reach its end."""
        progress, self._progress = self._progress, None
        self._closing = contextlib.ExitStack()  # after an exception, autograd has restored the thread's state
        if progress is not None:
            progress.until_callback.close()
            progress.until_end.close()

    def _current(self) -> _Progress:
        """The pass under way. One that did not show in the model's weights or entries begins only now."""
        return self._progress or self._begin(self.routes.find(self._model.units))

    def _begin(self, route: Route) -> _Progress:
        model = self._model
        progress = _Progress(route, builds_graph=torch.is_grad_enabled())
        self._progress = progress
        torch_compat.after_backward(self._before_callback)  # FSDP2 queues its own when the first unit opens
        for call in model.calls.running:  # the backward pass is inside these
            progress.until_end.enter_context(call.unit.fsdp.reshards_after_backward.off())
            if progress.builds_graph:
                call.unit.pin()
        for unit in model.units:  # see Note [Second-order passes]
            if progress.builds_graph:
                progress.until_end.enter_context(unit.fsdp.reduces.off())
            elif unit.is_pinned:
                progress.until_callback.enter_context(unit.fsdp.reduces.off())
        for unit in route.open_at_once:
            self._open(unit)
        return progress

    def _open_and_fetch_ahead(self, unit: "Unit") -> None:
        """Open a unit, and begin the gathers of those that come next.

        All ranks fetch ahead here, even if a hook on some of them has made those open the unit earlier.
        """
        route = self._current().route
        route.advance_to(unit)
        self._open(unit, list(itertools.islice(reversed(route.coming), self._units_ahead)))

    def _open(self, unit: "Unit", ahead: Iterable["Unit"] = ()) -> None:
        progress = self._current()
        progress.open.add(unit)
        progress.closed.discard(unit)
        if progress.builds_graph:
            unit.pin()
        unit.begin_backward(ahead)

    def _before_closing(self, call: UnitCall, _: object) -> None:
        call.unit.reduction.prepare()
        self._closing.enter_context(call.unit.resharding(call.unit.fsdp.reshards_after_backward))
        # FSDP2's own reads of the shards are cheaper so. The user's hooks must see them as whole tensors.
        if not call.unit.weights.has_accumulation_hooks():
            self._closing.enter_context(torch_compat.without_subclass_hooks())

    def _after_closing(self, call: UnitCall, *_: object) -> None:
        self._closing.close()
        progress = self._current()
        unit = call.unit
        progress.reached.add(call)
        progress.open.discard(unit)
        progress.closed.add(unit)
        unit.settle()
        if unit.is_pinned or unit in progress.route.stay_open:
            self._open(unit)
        for earlier in progress.route.open_after.get(call, ()):
            self._open(earlier)

    def _before_callback(self) -> None:
        """Agree on which parameters were used, and prepare the last reductions. See Note [Unused parameters].

        The units that are left, such as the root, can wait for that agreement.
        """
        model = self._model
        progress = self._current()
        if not progress.open and not progress.closed:  # `autograd.grad` has stopped at an output
            self.forget()
            return
        progress.until_callback.close()
        control = model.context.control
        usage = model.usage
        units = [unit for unit in model.units if unit.weights.shards]
        reduces = model.syncs and not progress.builds_graph
        used = None
        if reduces and (model.context.safeguards.match_calls or usage.whole):
            unreduced = (name for unit in units for name in unit.reduction.unreduced())
            here = [*progress.used_here, *usage.unsynced(), *unreduced]
            name = "the end of the backward pass"
            used, _ = usage.agree(control, name, here, advice=UNITS_ADVICE)
            control.enter(Phase.AFTER_BACKWARD)
        else:
            control.enter(Phase.USER_CODE)
        for unit in units:
            if unit not in progress.closed:
                unit.drop_prefetch()
                unit.reduction.prepare(used)
        torch_compat.after_backward(functools.partial(self._end, reduces, used or set()))

    def _end(self, reduces: bool, used: set[str]) -> None:
        """Finish the pass after FSDP2 has closed all units, and average the gradients of whole parameters."""
        model = self._model
        usage = model.usage
        self.forget()
        for unit in model.units:
            unit.settle()
        model.after_backward()
        model.reductions.wait()
        if reduces:
            model.averager.average(usage.to_average(used), model.context.group(model.dims.loss))
            model.averager.end(usage.take_back_zeros(used))
            usage.clear(may_be_edited=model.context.control.step_has_hooks)
