"""What the Trainer's and Fabric's checkpoints have in common."""

import contextlib
import logging
import os
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Generic, Protocol, TypeVar
from warnings import warn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lockstep.checkpoint import saving
from lightning_lockstep.checkpoint.format import FORMAT, check_format
from lightning_lockstep.checkpoint.loading import open_checkpoint
from lightning_lockstep.checkpoint.participants import all_ranks, alone, collect, on_rank_0_alone, together
from lightning_lockstep.checkpoint.saving import Path
from lightning_lockstep.checkpoint.state.compression import compressor_state, load_compressor, residual_pieces
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.comm import Group, LockstepError
from lightning_lockstep.layout import has_sharded_parameters, is_sharded
from lightning_lockstep.sharding.plain import whole_copy
from lightning_lockstep.strategies.models import compressor_of, parallel_parts, unwrap
from lightning_lockstep.strategies.options import StrategyOptions
from lightning_lockstep.strategies.run import Run
from lightning_lockstep.trees import leaves, map_leaves

log = logging.getLogger(__name__)

OURS, RESIDUALS = "lockstep", "lockstep_residuals"


class Strategy(Protocol):
    @property
    def checkpoint_io(self) -> Any: ...
    @property
    def is_global_zero(self) -> bool: ...
    def barrier(self, name: str | None = None) -> None: ...


S = TypeVar("S", bound=Strategy)


class Checkpoints(Generic[S]):
    def __init__(self, strategy: S, run: Run) -> None:
        self._strategy = strategy
        self._run = run
        # The optimizers that have stepped under `async_save`, and whether they had state by then.
        self._stepped: weakref.WeakKeyDictionary[Optimizer, bool] | None = None

    @property
    def _options(self) -> StrategyOptions:
        return self._run.options

    def remove(self, path: Path) -> None:
        remove = self._strategy.checkpoint_io.remove_checkpoint if self._has_custom_io() else saving.remove
        if self._strategy.is_global_zero:
            saving.after_saves(partial(remove, path), self._saves_in_background())

    def after_optimizer_step(self, optimizer: Optimizer, module: nn.Module | None = None) -> None:
        """Now the state's size is known. Fresh memory would make the first save block several times as long."""
        if not self._options.async_save:
            return
        stepped = self._stepped = self._stepped or weakref.WeakKeyDictionary()
        if stepped.get(optimizer) != (has_state := bool(optimizer.state)):
            stepped[optimizer] = has_state
            state = [[] if module is None else list(module.parameters()), *((o.param_groups, o.state) for o in stepped)]
            is_spread = self._options.state_dict_type == "sharded"
            saving.reserve_snapshot(
                state, 1 / self._run.context.dims.model.size if is_spread else self._strategy.is_global_zero
            )

    def _save(
        self,
        checkpoint: dict[str, Any],
        path: Path,
        storage_options: Any,
        bulk: Collection[str],
        modules: Mapping[str, nn.Module],
        rank_state: Callable[[], dict[str, Any]] | None,
    ) -> None:
        """`rank_state` gives what this rank needs to resume. It is None if training cannot resume from this anyway."""
        save = partial(self._save_with, checkpoint, path, storage_options, bulk, modules, rank_state)
        if (group := self._ranks_to_save()) is not None:
            save(group)
        elif any(is_sharded(leaf) for _, leaf in leaves(checkpoint)):
            if self._strategy.is_global_zero:
                log.error(f"{path} was not saved: the model is sharded, and not all ranks are there with their shards.")
        else:
            with contextlib.suppress(Exception):  # the writer has logged it, and it must not prevent this save
                saving.wait_for_saves()
            on_rank_0_alone(self._run.context.world, partial(save, alone()))

    def _save_with(
        self,
        checkpoint: dict[str, Any],
        path: Path,
        storage_options: Any,
        bulk: Collection[str],
        modules: Mapping[str, nn.Module],
        rank_state: Callable[[], dict[str, Any]] | None,
        group: Group,
    ) -> None:
        options = self._save_options(path, storage_options)
        compressors = {}
        if self._run.is_connected:
            for part in [part for module in modules.values() for part in parallel_parts(module)]:
                part.sync_buffers()
            self._run.check_drift()
            checkpoint = map_leaves(partial(_without_shards, group.rank == 0), checkpoint)
            compressors = {key: (c, unwrap(m)) for key, m in modules.items() if (c := compressor_of(m))}
        if rank_state is not None:

            def own_state() -> dict[str, Any]:
                states = {key: compressor_state(*pair) for key, pair in compressors.items()}
                return map_leaves(_to_cpu, {**rank_state(), "compressors": states})  # type: ignore[no-any-return]

            checkpoint = {**checkpoint, OURS: {"format": FORMAT, "ranks": collect(group, "Saving", own_state)}}
            if group.size > 1 and self._run.context.dims.layer.size > 1:
                checkpoint[OURS]["batch_ranks"] = list(self._run.context.dims.batch.rows[0])
            if self._run.plan is not None:
                checkpoint[OURS]["plan"] = self._run.plan
            if compressors:
                checkpoint[RESIDUALS] = {key: residual_pieces(*pair, group) for key, pair in compressors.items()}
        saving.save(checkpoint, path, bulk, group, options)

    def _load(self, path: Path, weights_only: bool | None) -> Any:
        """Its tensors may still be on disk."""
        if self._run.is_connected and self._run.context.device.type != "cpu":
            torch.accelerator.empty_cache()
        group = all_ranks("load_checkpoint")
        saving.wait_for_saves()
        if self._has_custom_io() and not any(group.gather_objects(_is_our_folder(path))):
            load = partial(self._strategy.checkpoint_io.load_checkpoint, path, weights_only=weights_only)
            checkpoint = together(group, f"Loading {path}", load)
        else:
            checkpoint = open_checkpoint(path, group, weights_only)
        if isinstance(checkpoint, dict) and isinstance(checkpoint.get(OURS), dict):
            check_format(str(path), checkpoint[OURS].get("format"))
        return checkpoint

    def _restore_compressors(self, checkpoint: Mapping[str, Any], modules: Mapping[str, nn.Module]) -> None:
        ranks = checkpoint[OURS]["ranks"]
        for key, saved in ranks[0]["compressors"].items():
            if key not in modules:
                continue
            compressor, residuals = compressor_of(modules[key]), checkpoint[RESIDUALS][key]
            if compressor is not None and type(compressor).__name__ == saved["kind"]:
                states = [rank["compressors"][key] for rank in ranks]
                load_compressor(compressor, unwrap(modules[key]), residuals, states, all_ranks("load_checkpoint"))
            elif residuals:
                warn(f"This run does not use {saved['kind']}, so the checkpoint's residuals are dropped.", stacklevel=2)

    def _ranks_to_save(self) -> Group | None:
        """None if the job is ending, and the ranks cannot be brought together any more."""
        if not self._run.is_alone:
            is_handling_exception = sys.exc_info()[1] is not None
            try:
                return all_ranks("save_checkpoint")
            except LockstepError as error:
                if not (is_handling_exception and self._is_interrupted()):
                    raise
                self._run.is_alone = True
                # Its error tells the watchdog that this rank knows, so that a slow save is not taken for a hang.
                self._run.context.world.health.error(str(error))
        return None

    def _is_interrupted(self) -> bool:
        return False

    def _save_options(self, path: Path, storage_options: Any) -> saving.SaveOptions:
        sharded = self._options.state_dict_type == "sharded"
        # On SLURM, Lightning requeues the job as soon as this save returns.
        background = self._saves_in_background() and not os.path.basename(path).startswith("hpc_ckpt_")
        if not self._has_custom_io():
            if storage_options is not None:
                raise TypeError(
                    "storage_options are for a CheckpointIO plugin of your own. Add one, or leave them out."
                )
            return saving.SaveOptions(sharded, background)
        if sharded:
            raise ValueError(
                f'{type(self._strategy.checkpoint_io).__name__} stores single files, not "sharded" folders. '
                'Use "full", or drop the plugin: async_save=True and fsspec URLs need none.'
            )

        def write(checkpoint: dict[str, Any]) -> None:
            self._strategy.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

        return saving.SaveOptions(sharded, background, write)

    def _saves_in_background(self) -> bool:
        return self._options.async_save and not self._run.is_alone

    def _has_custom_io(self) -> bool:
        kind = type(self._strategy.checkpoint_io)
        return not (kind.__name__ == "TorchCheckpointIO" and kind.__module__.endswith(".plugins.io.torch_io"))


def states_by_batch(checkpoint: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What one saving rank for each share of the data needs to resume. A checkpoint that is not ours has none."""
    ours = checkpoint.get(OURS, {})
    states = ours.get("ranks", [])
    return [states[rank] for rank in ours.get("batch_ranks", range(len(states)))]


def _is_our_folder(path: Path) -> bool:
    # A plugin may use URLs that fsspec does not know.
    return "://" not in str(path) and (Location.of(path) / ".metadata").is_file()


def _without_shards(is_kept: bool, keys: object, value: Any) -> Any:
    """A network among the hyperparameters is the very one that has been sharded."""
    if not isinstance(value, nn.Module) or not has_sharded_parameters(value):
        return value
    copied = whole_copy(value)
    return copied if is_kept else None


def _to_cpu(keys: object, value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
