"""Tells the random streams when the Trainer or a Fabric loop works on samples, and when on the weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from lightning_lockstep.control.places import is_main_thread
from lightning_lockstep.data.draws import Draws
from lightning_lockstep.data.streams import Stage, Streams, running
from lightning_lockstep.patches import SharedPatch
from lightning_lockstep.strategies.contract import Namespace
from lightning_lockstep.strategies.run import Run
from lightning_lockstep.trees import rows_of

if TYPE_CHECKING:
    from lightning_lockstep.strategies.fabric.strategy import FabricStrategy

_Stock = Callable[..., Any]


# In the Trainer a step begins with the hooks that move its batch, and ends with `training_step` or the like.


def begin_batch(streams: Streams, convert_input: _Stock, batch: object) -> object:
    if batch is not None:
        streams.context.current_batch.rows = rows_of(batch)
        streams.enter(Stage.STEP)
    return convert_input(batch)


def end_hooks(streams: Streams, stock: _Stock, *args: Any, **kwargs: Any) -> object:
    streams.enter(Stage.OUTSIDE)
    return stock(*args, **kwargs)


def in_stage(streams: Streams, stage: Stage, stock: _Stock, *args: Any, **kwargs: Any) -> object:
    with streams.inside(stage):
        return stock(*args, **kwargs)


def trainers_update(streams: Streams, stock: _Stock, optimizer: object, closure: _Stock, *args: Any, **kw: Any) -> Any:
    if streams.stage is Stage.STEP:  # in manual optimization the closure is part of the step
        closure = functools.partial(in_stage, streams, Stage.STEP, closure)
    return in_stage(streams, Stage.UPDATE, stock, optimizer, closure, *args, **kw)


def evaluation_step(streams: Streams, stock: _Stock, *args: Any, **kwargs: Any) -> object:
    streams.enter(Stage.STEP)
    try:
        return stock(*args, **kwargs)
    finally:
        streams.enter(Stage.OUTSIDE)


def mark_fabrics_stages(strategy: "FabricStrategy", run: Run) -> None:
    """A step is the body of a loop over a loader that Fabric has set up. Elsewhere it is a forward pass."""
    if run.draws is None:
        return
    run.patches.enter_context(_patch_of_loaders(strategy.namespace).in_use())
    run.patches.wrap(strategy, "setup_optimizer", _set_up_optimizer, run.draws)
    run.patches.wrap(strategy.precision, "forward_context", _forward_context, run.draws.streams)
    run.patches.wrap(strategy, "optimizer_step", _fabrics_update, run.draws.streams)


def _set_up_optimizer(draws: Draws, stock: _Stock, optimizer: object) -> object:
    draws.has_unmarked_steps = True
    return stock(optimizer)


@contextlib.contextmanager
def _forward_context(streams: Streams, stock: _Stock) -> Iterator[None]:
    with contextlib.nullcontext() if torch.compiler.is_compiling() else streams.inside(Stage.STEP), stock():
        yield


def _fabrics_update(streams: Streams, stock: _Stock, optimizer: object, **kwargs: Any) -> object:
    if kwargs.get("closure") is not None:
        kwargs["closure"] = functools.partial(in_stage, streams, streams.stage, kwargs["closure"])
    before = streams.stage
    streams.enter(Stage.UPDATE)
    try:
        return stock(optimizer, **kwargs)
    finally:
        streams.enter(before, aside=True)


@functools.cache
def _patch_of_loaders(namespace: Namespace) -> SharedPatch:
    return SharedPatch(namespace.find("wrappers:_FabricDataLoader"), "__iter__", _steps_over)


def _steps_over(stock: _Stock, loader: object) -> Iterator[Any]:
    """Yield a loader's batches. What the caller does with each is a step, until the last pass that is open ends."""
    if not running or not is_main_thread():
        yield from stock(loader)
        return
    streams = running[-1]
    streams.open_passes += 1
    try:
        streams.enter(Stage.OUTSIDE)
        for batch in stock(loader):
            streams.context.current_batch.rows = rows_of(batch)
            streams.enter(Stage.STEP)
            yield batch
            streams.enter(Stage.OUTSIDE)
    finally:
        streams.open_passes -= 1
        streams.enter(Stage.STEP if streams.open_passes else Stage.OUTSIDE)
