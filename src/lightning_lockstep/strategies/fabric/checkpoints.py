"""`fabric.save` and `fabric.load`."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from lightning_lockstep.checkpoint.saving import Path
from lightning_lockstep.checkpoint.state.modules import module_state, parameter_names
from lightning_lockstep.checkpoint.state.optimizers import load_optimizer_state, with_names
from lightning_lockstep.checkpoint.state.own_values import put_own_values, unlike_first
from lightning_lockstep.checkpoint.stored import in_memory
from lightning_lockstep.comm import Group
from lightning_lockstep.data.position import is_stateful, warn_of_new_random_numbers, warn_of_shared_state
from lightning_lockstep.data.randomness import random_state, set_random_state, takes_first_state
from lightning_lockstep.data.resumable import ResumableLoader, passes_of, without_random_state
from lightning_lockstep.strategies.checkpoints import (
    GRADIENTS,
    OURS,
    RESIDUALS,
    Checkpoints,
    Resumable,
    SaveRequest,
    states_by_batch,
)
from lightning_lockstep.strategies.models import unwrap

if TYPE_CHECKING:
    from lightning.fabric.strategies.ddp import DDPStrategy  # noqa: F401


class FabricCheckpoints(Checkpoints["DDPStrategy"]):
    def save(
        self,
        path: Path,
        state: dict[str, Any],
        storage_options: object,
        filter: dict[str, Callable[[str, Any], bool]] | None,
        own_module_state: Callable[[nn.Module], dict[str, Any]] | None,
    ) -> None:
        """Unless a subclass has `own_module_state`, shards are gathered one at a time, as they are written."""
        modules = _only(nn.Module, state)
        optimizers = _only(Optimizer, state)
        loaders = _loaders(state)
        checkpoint = {}
        for key, value in state.items():
            if key in modules:
                value = own_module_state(value) if own_module_state else module_state(unwrap(value))
            elif key in optimizers:
                value = with_names(self._strategy.get_optimizer_state(value), value, _names(value, modules))
            elif is_stateful(value):
                value = value.state_dict()
            if filter and key in filter and isinstance(value, dict):
                value = {name: item for name, item in value.items() if filter[key](name, item)}
            checkpoint[key] = value

        def resumable(group: Group) -> Resumable:
            others = {(key,): checkpoint[key] for key in checkpoint if key not in (*modules, *optimizers, *loaders)}
            own = unlike_first(others if self._options.safeguards.exact_resume else {}, group)

            def rank_state() -> dict[str, Any]:
                return {
                    "random": random_state(self._strategy.root_device),
                    "loaders": {key: checkpoint[key] for key in loaders},
                    "passes": {key: passes.state_dict() for key in loaders if (passes := passes_of(state[key]))},
                    "own": own,
                }

            return Resumable(rank_state, optimizers.values())

        bulk = {*modules, *optimizers}
        self._save(
            SaveRequest(checkpoint, path, storage_options, bulk, modules, resumable if optimizers or loaders else None)
        )

    def load(self, path: Path, state: Any, strict: bool, weights_only: bool | None) -> dict[str, Any]:
        checkpoint = self._load(path, weights_only)
        if isinstance(state, nn.Module):
            self._strategy.load_module_state_dict(state, checkpoint, strict)
            return {}
        if isinstance(state, Optimizer):
            load_optimizer_state(state, checkpoint, None)
            return {}
        if state:
            self._restore(state, checkpoint, strict)
        if isinstance(checkpoint, dict):
            for key in (OURS, RESIDUALS, GRADIENTS):
                checkpoint.pop(key, None)
        remainder: dict[str, Any] = in_memory(checkpoint)
        return remainder

    def _restore(self, state: dict[str, Any], checkpoint: dict[str, Any], strict: bool) -> None:
        absent = [key for key in state if key not in checkpoint]
        if strict and absent:
            raise KeyError(
                f"The requested state contains a key '{absent[0]}' that does not exist in the loaded checkpoint. "
                "To disable strict loading, set `strict=False`."
            )
        found = {key: value for key, value in state.items() if key in checkpoint}
        modules = _only(nn.Module, found)
        optimizers = _only(Optimizer, found)
        loaders = _loaders(found)
        ranks = in_memory(states_by_batch(checkpoint))
        batch = self._run.context.dims.batch if self._run.is_connected else None
        rank, size = (0, 1) if batch is None else (batch.rank, batch.size)
        own = ranks[rank] if len(ranks) == size else None
        is_exact = self._options.safeguards.exact_resume
        if own is not None and is_exact:
            put_own_values(checkpoint, own.get("own", {}), size)
        saved = [each["random"] for each in ranks]
        present = [found[key] for key in loaders]
        takes_first = own is None and bool(ranks) and takes_first_state(saved, self._run.context, present)
        for key, module in modules.items():
            self._strategy.load_module_state_dict(module, checkpoint.pop(key), strict)
        for key, optimizer in optimizers.items():
            load_optimizer_state(optimizer, checkpoint.pop(key), _names(optimizer, _only(nn.Module, state)))
        for key in [key for key in found if key in checkpoint]:
            value = in_memory(checkpoint.pop(key))
            if key in loaders and own is not None:
                value = own["loaders"].get(key, value)
            elif isinstance(found[key], ResumableLoader):
                value = value if takes_first or rank == 0 else without_random_state(value)
            elif key in loaders and ranks:
                warn_of_shared_state(len(ranks), size)
            if isinstance(found[key], ResumableLoader) and _has_stream_among(found[key], found.values()):
                value = {**value, "current": value["current"] and {**value["current"], "batches": 0}}
            if is_stateful(found[key]):
                found[key].load_state_dict(value)
            else:
                state[key] = value
        saved_passes = (own or ranks[0]).get("passes", {}) if ranks else {}
        for key in loaders:
            if key in saved_passes and (passes := passes_of(found[key])):
                takes_random = own is not None or takes_first
                passes.load_state_dict(saved_passes[key] if takes_random else without_random_state(saved_passes[key]))
        # Loading weights alone begins something new. With an optimizer or a loader, it resumes.
        if ranks and optimizers:
            self._restore_compressors(checkpoint, modules)
        if optimizers and is_exact:
            self._restore_gradients(checkpoint.get(GRADIENTS, {}), modules)
        if (optimizers or loaders) and is_exact:
            if own is None:
                warn_of_new_random_numbers(len(ranks), size)
            if own is not None or takes_first:
                set_random_state((own or ranks[0])["random"], self._strategy.root_device)


def _only(kind: type, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if isinstance(value, kind)}


def _loaders(state: Mapping[str, Any]) -> list[str]:
    iterables = _only(Iterable, state).items()
    return [key for key, value in iterables if is_stateful(value) and not isinstance(value, nn.Module)]


def _has_stream_among(loader: ResumableLoader, restored: Iterable[object]) -> bool:
    """Whether the loader's stream gets its own position back, so that none of its batches must be dropped."""
    stream = getattr(loader, "dataset", None)
    return isinstance(stream, IterableDataset) and is_stateful(stream) and any(each is stream for each in restored)


def _names(optimizer: Optimizer, modules: Mapping[str, nn.Module]) -> dict[Any, str] | None:
    """The names of an optimizer's parameters. Where it trains several modules, they begin with the module's key."""
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    named = {key: parameter_names(unwrap(module)) for key, module in modules.items()}
    owners = {key: names for key, names in named.items() if not trained.isdisjoint(names)}
    if len(owners) <= 1:
        return next(iter(owners.values()), None)
    return {parameter: f"{key}.{name}" for key in sorted(owners) for parameter, name in owners[key].items()}
