"""Combines `self.log(sync_dist=True)` values and torchmetrics by name.

Lightning reduces each value at once and without its name, so that keys which ranks log in different orders are averaged
into each other. Here a value stays local until the step, the batch or the epoch ends. Names then travel on the CPU and
the values on their device, all in one collective.
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.evaluation.spare import Padding, current_padding
from lightning_lockstep.numerics.metrics import syncs_itself
from lightning_lockstep.numerics.weights import LossReading

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection

_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}


@dataclass(frozen=True)
class _LoggedKey:
    """What a rank that did not log a key needs in order to hold its result."""

    hook: str
    name: str
    reduction: str
    is_metric: bool
    options: tuple[tuple[str, Any], ...]


class _Weighed(NamedTuple):
    """A value, multiplied by its weight if it is to be averaged. None counts as a weight of one."""

    value: Tensor
    weight: Tensor | None


class Logs:
    def __init__(self, trainer: "Trainer", context: ParallelContext, has_own_reduce: bool) -> None:
        """With `has_own_reduce`, the strategy's `reduce` gets each value, as in Lightning."""
        self._trainer = trainer
        self._context = context
        self._has_own_reduce = has_own_reduce
        self._is_in_batch = False
        self._entries: dict[str, _LoggedKey] = {}
        self._step_keys: set[str] = set()
        self._unmatched_keys: set[str] = set()

    @property
    def _results(self) -> "_ResultCollection":
        results = self._trainer._results
        assert results is not None
        return results

    def step_checksum(self) -> int:
        """Of the keys whose values of this step are still local. It is 0 if there are none."""
        return self._checksum(sorted(self._step_keys))

    def sync_step_values(self, checksums: Sequence[int], loss: LossReading | None) -> None:
        """Combine what was logged for this step, right after a sync point that carried each rank's `step_checksum`."""
        if not any(checksums):
            return
        results = self._results
        mine, self._step_keys = self._step_keys, set()
        values = {}
        for key in mine:
            is_mean = self._entries[key].reduction == "mean"
            values[key] = _with_weight(results[key]._forward_cache, loss if is_mean else None)
        for key, value in self._combine(self._agree_on_keys(mine, checksums), values).items():
            results[key]._forward_cache = value
            if not results[key].meta.on_epoch:
                results[key].value = value

    def start_batch(self, start_batch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._is_in_batch = True
        start_batch(*args, **kwargs)

    def end_batch(self) -> None:
        self._is_in_batch = False

    def end_epoch(self, end_epoch: Callable[[], None]) -> None:
        self._is_in_batch = False
        self._unmatched_keys = set()
        items = self._results.valid_items()
        self._sync_epoch_values({key for key, item in items if key in self._entries and item.meta.on_epoch}, "an epoch")
        end_epoch()

    @torch_compat.never_compiled
    def log(
        self, results: "_ResultCollection", log: Callable[..., None], hook: str, name: str, value: Any, **options: Any
    ) -> None:
        is_metric = isinstance(value, Metric)
        by_lightning = options["rank_zero_only"] or options["sync_dist_group"] is not None or self._has_own_reduce
        if not (by_lightning or is_metric or options["sync_dist"]) and self._is_monitored(name, results):
            options["sync_dist"] = True
        if by_lightning or not (syncs_itself(value) if is_metric else options["sync_dist"]):
            log(hook, name, value, **options)
            return
        if current_padding() is Padding.SPARE_BATCH and not is_metric:
            return
        log(hook, name, value, **(options | {"sync_dist_fn": None}))
        index = results.dataloader_idx if options["add_dataloader_idx"] else None
        key = f"{hook}.{name}" + ("" if index is None else f".{index}")
        if key not in self._entries:
            kept = {option: options[option] for option in options.keys() - {"sync_dist_fn", "batch_size"}}
            reduction = results[key].meta.reduce_fx.__name__
            self._entries[key] = _LoggedKey(hook, name, reduction, is_metric, tuple(sorted(kept.items())))
        if options["on_step"] and not is_metric:
            self._step_keys.add(key)
        if self._is_in_batch or is_metric:
            return
        # Checkpointing and early stopping read what an epoch's hooks logged before the epoch has ended.
        if options["on_epoch"]:
            self._unmatched_keys.add(key)
            self._sync_epoch_values(self._unmatched_keys, "a hook", f" of {name!r}")

    def _is_monitored(self, name: str, results: "_ResultCollection") -> bool:
        """Schedulers, early stopping and checkpoints must all decide by the same value."""
        trainer = self._trainer
        deciders = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks, *trainer.lr_scheduler_configs)
        loader = "" if results.dataloader_idx is None else f"/dataloader_idx_{results.dataloader_idx}"
        names = [name + part + end for part in ("", "_step", "_epoch") for end in ("", loader)]
        monitors = (getattr(each, "monitor", None) for each in deciders)
        return any(isinstance(monitor, str) and monitor in names for monitor in monitors)

    def _sync_epoch_values(self, mine: set[str], place: str, detail: str = "") -> None:
        results = self._results
        checksums = self._context.control.sync(
            f"self.log(sync_dist=True) in {place}", self._checksum(sorted(mine)), detail=detail
        )
        keys = self._agree_on_keys(mine, checksums)
        plain = [key for key in keys if not self._entries[key].is_metric]
        values = {
            key: _Weighed(results[key].value, getattr(results[key], "cumulated_batch_size", None)) for key in plain
        }
        for key, value in self._combine(plain, values).items():
            results[key]._computed = value
        for key in keys:
            if self._entries[key].is_metric:
                results[key].compute()  # a collective of the metric's own, so all ranks take them in one order

    def _checksum(self, keys: list[str]) -> int:
        return zlib.crc32("\n".join(f"{key} {self._entries[key].reduction}" for key in keys).encode())

    def _agree_on_keys(self, mine: set[str], checksums: Sequence[int]) -> list[str]:
        """All ranks' keys, sorted. This rank gets an empty result for those that it did not log."""
        keys = sorted(mine)
        if len(set(checksums)) == 1:
            if mine is self._unmatched_keys:
                mine.clear()
            return keys
        entries: dict[str, _LoggedKey] = {}
        for theirs in self._context.world.channel.gather_objects({key: self._entries[key] for key in keys}):
            for key, entry in theirs.items():
                if entries.setdefault(key, entry).reduction != entry.reduction:
                    raise LockstepError(f"Ranks log {entry.name!r} with different reduce_fx. Use the same on all.")
        for key in entries.keys() - mine:
            self._hold(key, entries[key])
        return sorted(entries)

    def _hold(self, key: str, entry: _LoggedKey) -> None:
        """Give this rank an empty result for a key that only others have logged."""
        results = self._results
        module = self._trainer.lightning_module
        self._entries[key] = entry
        if key in results and not results[key].has_reset:
            return
        options = dict(entry.options)
        value: Any
        if entry.is_metric:
            value = module.get_submodule(options["metric_attribute"])
        else:
            value = torch.full((), _NEUTRAL[entry.reduction], device=module.device)
        type(results).log(results, entry.hook, entry.name, value, sync_dist_fn=None, batch_size=0, **options)

    def _combine(self, keys: list[str], mine: Mapping[str, _Weighed]) -> dict[str, Tensor]:
        """Reduce the keys' values over the ranks, in one collective. A key that `mine` lacks has no weight here."""
        if not keys:
            return {}
        device = self._trainer.strategy.root_device
        one = torch.ones((), device=device)
        zero = torch.zeros((), device=device)
        cells = []
        for key in keys:
            value, weight = mine.get(key) or (one * _NEUTRAL[self._entries[key].reduction], zero)
            cells += [value.detach().to(device), one if weight is None else weight.to(device)]
        row = torch.stack([cell.double() for cell in cells])
        group = self._context.group(self._context.dims.loss, device)
        table = row.new_empty((group.size, len(keys), 2))
        group.all_gather(table, row)
        values, weights = table.unbind(2)
        needed = {self._entries[key].reduction for key in keys}
        reductions = {
            "mean": lambda: values.sum(0) / weights.sum(0),
            "sum": lambda: values.sum(0),
            "max": lambda: values.amax(0),
            "min": lambda: values.amin(0),
        }
        combined = {reduction: reductions[reduction]().unbind() for reduction in needed}
        return {
            key: combined[self._entries[key].reduction][index].to(cells[2 * index].dtype)
            for index, key in enumerate(keys)
        }


def _with_weight(value: Tensor, loss: LossReading | None) -> _Weighed:
    """A logged copy of the loss is weighed as the loss is. The device tells by its value whether it is one."""
    if loss is None or loss.denominator is None:
        return _Weighed(value, None)
    count = loss.denominator.to(value.dtype)
    value = value.detach().to(count.device)
    is_loss = (value == loss.loss.detach().reshape(())) | (value.isnan() & (count == 0))
    weight = torch.where(is_loss, count, 1)
    return _Weighed(torch.where(weight > 0, value * weight, 0), weight)
