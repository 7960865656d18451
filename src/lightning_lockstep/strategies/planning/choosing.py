"""The planner inside a run: for `sharding_strategy="auto"` and `memory_limit`."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.patches import Patches
from lightning_lockstep.planner.choice import Planner
from lightning_lockstep.planner.layout import Cluster
from lightning_lockstep.planner.limits import MemoryLimit
from lightning_lockstep.planner.predictor import Predictor
from lightning_lockstep.planner.rehearsal import Untraceable
from lightning_lockstep.planner.speeds import Speeds, measure_speeds
from lightning_lockstep.planner.stand_ins import standing_in
from lightning_lockstep.planner.step import Step, size_of
from lightning_lockstep.sharding.model import sharded_models
from lightning_lockstep.sharding.setup.options import ShardingOptions
from lightning_lockstep.sharding.setup.precision import AUTOCAST_DTYPES, Precision
from lightning_lockstep.strategies.planning.estimate import step_for
from lightning_lockstep.strategies.run import Run


@dataclass
class Training:
    """What a front end knows of how a module will be trained. `read_batch` raises if there is none to be had."""

    module: nn.Module
    precision: Any
    read_batch: Callable[[], Any]
    optimizers: Sequence[Optimizer] = ()
    # None if only the user's loop knows.
    accumulation: int | None = None
    # Why the first step may not be the largest.
    caveats: Sequence[str] = ()


@dataclass
class Planning:
    """A strategy's wishes. `earlier` is what the checkpoint that is being resumed has kept."""

    limit: MemoryLimit
    earlier: dict[str, Any] | None = None
    _taken: int = field(default=0, init=False)

    def choose(self, training: Training, run: Run, options: ShardingOptions, chooses_mode: bool) -> dict[str, Any]:
        """The arguments that the user left open. Every rank calls it, and the one with the largest batch decides."""
        context = run.context
        steps, why_none = _steps(training, context)
        mine = (size_of(steps[0].example), -_limit_in_bytes(self.limit, training.module, context))
        sizes, limits = zip(*context.control.sync("comparing examples for the plan", mine), strict=True)
        limit = max(-max(limits) - self._taken, 0)
        dtype = (
            AUTOCAST_DTYPES.get(training.precision.precision) or next(training.module.parameters(), torch.ones(0)).dtype
        )
        speeds = measure_speeds(context, dtype if dtype.is_floating_point else torch.float32, limit)
        outcome: Any = None
        if context.dims.model.rank == sizes.index(max(sizes)):
            try:
                is_sharded = bool(sharded_models(training.module))
                with _alone(context), _blank(training.module) if is_sharded else contextlib.nullcontext():
                    outcome = self._decide(
                        training, run, steps, why_none, options, chooses_mode, limit, speeds, is_sharded
                    )
            except ValueError as error:
                outcome = str(error)
        outcome = next(filter(None, context.control.sync("choosing a plan", outcome)))
        if isinstance(outcome, str):
            raise ValueError(outcome)
        arguments, state, text, caveat = outcome
        if context.speaks_for_all:
            print(text, flush=True)
            if caveat:
                warnings.warn(caveat, stacklevel=2)
        run.plan = {"world_size": context.dims.model.size, "arguments": arguments}
        if training.accumulation is None:  # Fabric may set up further models
            self._taken += state
        return dict(arguments)

    def _decide(
        self,
        training: Training,
        run: Run,
        steps: list[Step],
        why_none: str,
        options: ShardingOptions,
        chooses_mode: bool,
        limit: int,
        speeds: Speeds,
        is_sharded: bool,
    ) -> tuple[dict[str, Any], int, str, str]:
        earlier = None
        if self.earlier and self.earlier["world_size"] == run.context.dims.model.size and not is_sharded:
            earlier = self.earlier["arguments"]
        failures: list[Untraceable] = []
        for step in steps:
            if step.example is None and failures:  # we cannot tell what fits, so we take what most likely does
                chooses_mode, earlier = False, None
            planner = Planner(_predictor(training, step, run, options, limit), limit, speeds, chooses_mode, is_sharded)
            try:
                choice = planner.choose(earlier)
                break
            except Untraceable as error:
                failures.append(error)
        reason = planner.reason(choice)
        if is_sharded:
            reason += " An earlier run has sharded the model, so its mode stays."
        elif training.accumulation is None and options.keep_gradients_sharded is None:
            planner.predictor.accumulation = 2
            if planner.predictor.peak(planner.options(choice.arguments)) > planner.predictor.room_in(limit):
                choice = replace(choice, arguments=choice.arguments | {"keep_gradients_sharded": True})
        basis, caveats = _basis(step, failures, why_none)
        caveat = " ".join([*caveats, *training.caveats])
        verb = "keeps the checkpoint's plan" if choice.arguments == earlier else "chose"
        text = (
            f"lockstep {verb} for {run.context.dims.model.size} ranks and {basis}:\n  FSDPStrategy({choice})\n{reason}"
        )
        state = planner.predictor.layout(planner.options(choice.arguments)).state(planner.predictor.update.states)
        return choice.arguments, state, text, caveat


def _basis(step: Step, failures: list[Untraceable], why_none: str) -> tuple[str, list[str]]:
    """What the plan was made for, and what the user should know if that is not the real step."""
    cause = f"The planner could not rehearse the step. {failures[0]}" if failures else ""
    if step.example is None:
        return "the model's state alone", [
            "The plan counts the model's state alone, and activations come on top of it.",
            cause or f"There is no example batch ({why_none}).",
            "To count them, give the model an example_input_array that forward takes, as large as a real batch.",
        ]
    basis = f"a batch of {step.batch_size}" if step.batch_size else "its example"
    if not step.source:
        return basis, []
    caveat = f"The plan is for {basis} from {step.source}, and a larger batch may not fit."
    return f"{basis}, from {step.source}", [caveat, cause] if cause else []


def _blank(root: nn.Module) -> AbstractContextManager[None]:
    """Inside, the model is unsharded and on the meta device, even if it is in mid-pass."""
    model = next(iter(sharded_models(root)), None)
    dtypes = {id(p): model.usage.parameters.get(name, p).dtype for name, p in root.named_parameters()} if model else {}
    return standing_in(root, lambda t: torch.empty(t.shape, dtype=dtypes.get(id(t), t.dtype), device="meta"))


def _steps(training: Training, context: ParallelContext) -> tuple[list[Step], str]:
    """From the best example to none, and why there is no batch."""
    examples: list[tuple[Any, bool, str]] = []
    why_none, given = "", getattr(training.module, "example_input_array", None)
    try:
        batch = training.read_batch()
        examples.append((batch, True, ""))
    except Exception as error:
        why_none = str(error) if isinstance(error, LookupError) else f"the loader cannot be read ahead: {error}"
    if given is not None:
        examples.append((given, False, "example_input_array"))
    steps = []
    for example, is_batch, source in [*examples, (None, False, "")]:
        steps.append(step := step_for(training.module, example, context.dims.batch.size, is_batch, training.optimizers))
        step.precision, step.convert_input, step.source = *_own_methods(training.precision), source
    return steps, why_none


def _own_methods(precision: Any) -> tuple[Any, Any]:
    """Without our patches, which would take the rehearsal for a real step."""
    return tuple(getattr(type(precision), name).__get__(precision) for name in ("forward_context", "convert_input"))


def _predictor(training: Training, step: Step, run: Run, options: ShardingOptions, budget: int) -> Predictor:
    context, settings = run.context, run.options
    size, is_native = context.dims.batch.size, not context.group(context.dims.batch).transport_is_ours
    cluster = Cluster(
        size, min(context.dims.ranks_per_node, size), context.device.type != "cpu", is_native, settings.shared_memory
    )
    dtypes = Precision.resolve(options.mixed_precision, AUTOCAST_DTYPES.get(training.precision.precision))
    options = replace(options, compression=settings.compression)
    return Predictor(step, options, dtypes, cluster, context.device, budget, training.accumulation or 1)


def _limit_in_bytes(limit: MemoryLimit, module: nn.Module, context: ParallelContext) -> int:
    weights = sum(parameter.nbytes for parameter in module.parameters() if parameter.is_cpu)
    return limit.on(context.device, context.dims.ranks_per_node, weights)


@contextlib.contextmanager
def _alone(context: ParallelContext) -> Iterator[None]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError("the step makes a collective call, which needs the other ranks")

    with Patches() as patches:
        for name in ("sync", "announce", "try_sync"):
            patches.set(context.control, name, refuse)
        yield
