"""What the strategies do to a module that has been set up, whichever way that was."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Muon, Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.compression import Compressor
from lightning_lockstep.numerics import Parallel as Parallel
from lightning_lockstep.optim import muon
from lightning_lockstep.optim.combined import parameters_of, parts_of
from lightning_lockstep.patches import Patches
from lightning_lockstep.replication.gradients import Averager
from lightning_lockstep.replication.wrapper import ReplicatedModule
from lightning_lockstep.sharding.model import ShardedModel, sharded_models

# By unwrapped module: error feedback outlives the wrapper of one `fit`, for a checkpoint or the next `fit`.
averagers: weakref.WeakKeyDictionary[nn.Module, Averager] = weakref.WeakKeyDictionary()


def parallel_parts(module: nn.Module) -> list[Parallel]:
    """The replicated and sharded models in `module`."""
    return [*(inner for inner in module.modules() if isinstance(inner, ReplicatedModule)), *sharded_models(module)]


def unwrap(module: nn.Module) -> nn.Module:
    module = torch_compat.uncompiled(module)
    return unwrap(module.module) if isinstance(module, DistributedDataParallel) else module


def compressor_of(module: nn.Module) -> Compressor | None:
    averager = next((part.averager for part in parallel_parts(module)), None) or averagers.get(unwrap(module))
    return averager.compressor if averager else None


def sync_left_over_gradients(parts: Iterable[Parallel], optimizer: Optimizer, only_its_own: bool = False) -> None:
    """Never step on gradients that only this rank has."""
    parameters = parameters_of(optimizer)
    for part in parts:
        has_newcomers = part.usage.adopt_newcomers(parameters, part.context)
        unsynced = set(map(id, part.unsynced_parameters()))
        if has_newcomers or (unsynced and not (only_its_own and unsynced.isdisjoint(map(id, parameters)))):
            part.sync_gradients()
        context = part.context
        if context.safeguards.average_assigned and part.keeps_ranks_equal and context.dims.loss.size > 1:
            Averager(None).average(part.usage.assigned(parameters, context.control), context.group(context.dims.loss))


@contextlib.contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Accumulate gradients on each rank. The first backward pass after the context averages them all."""
    replicated = [inner for inner in module.modules() if isinstance(inner, DistributedDataParallel)]
    parts: list[DistributedDataParallel | ShardedModel] = [*replicated, *sharded_models(module)]
    if not parts:
        raise TypeError(
            f"no_sync needs a module that is wrapped in `DistributedDataParallel` or sharded, not a plain "
            f"{type(module).__name__}. Pass what fabric.setup or lockstep.shard returned, or trainer.strategy.model."
        )
    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.enter_context(part.no_sync())
        yield


@contextlib.contextmanager
def sharing_muons_work(parts: Iterable[Parallel], optimizer: Optimizer) -> Iterator[None]:
    """Among replicas that are sure to have the same gradients, which a hook such as local SGD's does not promise."""
    with Patches() as patches:
        if muons := [part for part in parts_of(optimizer) if isinstance(part, Muon)]:
            wrappers = [part for part in parts if isinstance(part, ReplicatedModule) and not part.has_users_hook]
            everywhere = (part for part in wrappers if part.keeps_ranks_equal and part.context.dims.loss.size > 1)
            replicated = {id(parameter) for part in everywhere for parameter in part.usage.whole.values()}
            for each in muons if replicated else ():
                muon.share_work(each, patches, replicated)
        yield
