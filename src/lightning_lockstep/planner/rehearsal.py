"""Runs a step on one unsharded model without data, and records when it allocates what.

Note [Segments]
A trace is cut wherever a unit or block is entered or left, in either pass, and wherever a gradient arrives. It counts
neither weights nor the gradients that have arrived, so it serves every way of sharding. The cuts do not depend on what
is recomputed, nor on the batch size. So two traces can be spliced block by block, or interpolated segment by segment.
"""

import contextlib
import enum
import functools
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.data.randomness import keeping_random_state
from lightning_lockstep.optim.combined import parameters_of
from lightning_lockstep.patches import Patches
from lightning_lockstep.planner.meter import Meter, Reading, TooLarge
from lightning_lockstep.planner.stand_ins import as_on_cuda, keep_to_one_rank, standing_in
from lightning_lockstep.planner.step import Step, tensors_in
from lightning_lockstep.planner.undoing import held_by
from lightning_lockstep.sharding.recomputation import recompute_in_backward
from lightning_lockstep.sharding.setup.precision import Precision
from lightning_lockstep.trees import graph_tensors


class Untraceable(ValueError):
    pass


class Event(enum.Enum):
    FORWARD = enum.auto()
    LEAVE = enum.auto()
    BACKWARD = enum.auto()
    GRADIENT = enum.auto()


class Segment(NamedTuple):
    """From an event of the module or parameter that has this name, up to the next event."""

    event: Event
    name: str
    reading: Reading = Reading()


Trace = Sequence[Segment]


class Update(NamedTuple):
    """The optimizer's step on the whole model. `states` has its bytes for each byte of a parameter, by name."""

    states: Mapping[str, float]
    temporaries: float = 0
    reading: Reading = Reading()


@dataclass
class Rehearsal:
    """`budget` is for a real run. With `is_for_gpus` the figures are a GPU's, although `device` may be the CPU."""

    step: Step
    device: torch.device
    is_for_gpus: bool
    budget: float
    watched: Collection[nn.Module] = ()
    is_real: bool = field(default=False, init=False)

    def trace(
        self, size: int | None, recomputed: Collection[nn.Module], precision: Precision, gathered: Collection[Tensor]
    ) -> Trace:
        """Of a batch of `size`. The parameters that are `gathered` have the dtype that `precision` gathers in."""
        attempt = functools.partial(self._trace, size, recomputed, precision, set(map(id, gathered)))
        if not self.is_real:
            try:
                return attempt(is_real=False)
            except Exception as error:
                self._why_real = _in_short(error)
        step = self.step
        if any(tensor.is_meta for tensor in (*step.module.parameters(), *tensors_in(step.example))):
            raise Untraceable(
                f"The step cannot run without data ({self._why_real}), and the model or the example is on the meta "
                "device. Give them real values, or take .item() and shapes that depend on values out of the step."
            ) from RuntimeError(self._why_real)
        try:
            trace = attempt(is_real=True)
        except TooLarge:
            raise Untraceable(
                f"The step cannot run without data ({self._why_real}), and a real run needs more than the "
                f"{self.budget / 1e6:,.0f} MB that it may take. Use a smaller example, or take .item() and shapes "
                "that depend on values out of the step."
            ) from None
        except Exception as error:
            raise Untraceable(f"The step fails on the example: {_in_short(error)}.") from error
        self.is_real = True
        return trace

    def update(self) -> Update:
        """An optimizer that we cannot run without data counts as AdamW."""
        with self._on_stand_ins(self._blank, is_real=False):
            parameters = {name: p for name, p in self.step.module.named_parameters() if p.requires_grad}
            for parameter in parameters.values():
                parameter.grad = torch.empty_like(parameter)
            with contextlib.suppress(Exception):
                if optimizers := self.step.optimizers():
                    return self._update(optimizers, parameters)
            return self._update([torch.optim.AdamW([{"params": list(parameters.values())}])], parameters)

    def _update(self, optimizers: list[Optimizer], parameters: Mapping[str, Tensor]) -> Update:
        states = dict.fromkeys(map(id, parameters.values()), 0.0)
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            if self.is_for_gpus and group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True  # as torch would, for real tensors
        with Meter() as meter:
            for optimizer in optimizers:
                optimizer.step()
        for optimizer, p in ((each, p) for each in optimizers for p in parameters_of(each)):
            held = sum(tensor.nbytes for tensor in tensors_in(optimizer.state.get(p)) if tensor.ndim >= min(p.ndim, 1))
            states[id(p)] = states.get(id(p), 0) + held / max(p.nbytes, 1)
        reading = meter.read()
        return Update({name: states[id(p)] for name, p in parameters.items()}, reading.rise - reading.change, reading)

    def _trace(
        self,
        size: int | None,
        recomputed: Collection[nn.Module],
        precision: Precision,
        gathered: set[int],
        is_real: bool,
    ) -> Trace:
        root, dtype = self.step.module, precision.inner.param_dtype

        def make(tensor: Tensor) -> Tensor:
            cast = dtype if id(tensor) in gathered and tensor.is_floating_point() else None
            if not is_real:
                return self._blank(tensor, cast)
            return tensor.detach().to(self.device, cast, copy=not isinstance(tensor, nn.Parameter))

        weights = list(root.parameters()) if is_real else []
        held = sum(p.nbytes + (p.numel() * dtype.itemsize if dtype and id(p) in gathered else 0) for p in weights)
        if held > self.budget:
            raise TooLarge
        meter = Meter(self.budget - held, [*weights, *held_by(root.modules())]) if is_real else Meter()
        with self._on_stand_ins(make, is_real), torch.inference_mode(False), torch.enable_grad():
            precision.cast_buffers(root)
            for module in recomputed:
                recompute_in_backward(module)
            recorder = _Recorder(meter, root, self.watched)
            for module in self.watched if dtype and precision.inner.cast_forward_inputs else ():
                module.register_forward_pre_hook(lambda _, *call: _cast(call, dtype), with_kwargs=True)
            with meter:
                batch = self.step.convert_input(self.step.batch(size, make))
                with self.step.precision():
                    loss = self.step.loss(_cast(batch, dtype) if precision.outermost.cast_forward_inputs else batch)
                if loss is not None:
                    recorder.cut(Event.BACKWARD, "")
                    loss.backward()
                return recorder.finish()

    def _blank(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self.device)

    @contextlib.contextmanager
    def _on_stand_ins(self, make: Callable[[Tensor], Tensor], is_real: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeping_random_state(self.device))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(_silenced("torch._subclasses.fake_tensor"))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.device("cpu"))  # the caller may be building on the meta device
            if self.is_for_gpus and self.device.type == "cpu":
                stack.enter_context(as_on_cuda())
            if not is_real:
                stack.enter_context(torch_compat.fake_tensors())
            stack.enter_context(standing_in(self.step.module, make))
            keep_to_one_rank(self.step.module, self.device)
            self.step.prepare(self.device)
            yield


class _Recorder:
    """Its hooks are on stand-ins, and go with them."""

    def __init__(self, meter: Meter, root: nn.Module, watched: Collection[nn.Module]) -> None:
        self._meter, self._segments = meter, [Segment(Event.FORWARD, "")]
        for name, module in root.named_modules():
            if module in watched and module is not root:
                module.register_forward_pre_hook(functools.partial(self._enter, name))
                module.register_forward_hook(functools.partial(self._leave, name))
        for name, parameter in root.named_parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(functools.partial(self._arrive, name))

    def cut(self, event: Event, name: str) -> None:
        self.finish().append(Segment(event, name))

    def finish(self) -> list[Segment]:
        self._segments[-1] = self._segments[-1]._replace(reading=self._meter.read())
        return self._segments

    def _enter(self, name: str, *_: Any) -> None:
        if not torch_compat.in_backward():
            self.cut(Event.FORWARD, name)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if not torch_compat.in_backward():
            self.cut(Event.LEAVE, name)
            for tensor in list(graph_tensors(output))[:1]:
                tensor.register_hook(lambda _: self.cut(Event.BACKWARD, name))

    def _arrive(self, name: str, parameter: Tensor) -> None:
        parameter.grad = None
        self.cut(Event.GRADIENT, name)


def spliced(plain: Trace, recomputing: Trace, blocks: Sequence[str], count: int) -> Trace:
    """The trace in which the first `count` blocks recompute. See Note [Segments]."""
    places, trace, recomputes = {name: place for place, name in enumerate(blocks)}, [], False
    for one, other in _paired(plain, recomputing):
        if one.event is not Event.GRADIENT and one.name in places:
            recomputes = places[one.name] < count
        trace.append(other if recomputes else one)
    return trace


def interpolated(first: Trace, second: Trace, share: float) -> Trace:
    def between(one: Segment, other: Segment) -> Segment:
        pairs = zip(one.reading, other.reading, strict=True)
        return one._replace(reading=Reading(*(a + share * (b - a) for a, b in pairs)))

    return [between(one, other) for one, other in _paired(first, second)]


def _paired(first: Trace, second: Trace) -> Iterator[tuple[Segment, Segment]]:
    if [segment[:2] for segment in first] != [segment[:2] for segment in second]:
        raise Untraceable("The step takes another way through the model from one run to the next.")
    return zip(first, second, strict=True)


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    return apply_to_collection(tree, Tensor, lambda t: t.to(dtype=dtype) if t.is_floating_point() else t)


def _silenced(logger: str) -> Patches:
    patches = Patches()
    patches.set(logging.getLogger(logger), "disabled", True)
    return patches


def _in_short(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200].rstrip('.')}"
