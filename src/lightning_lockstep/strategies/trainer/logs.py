"""Makes `self.log` values and torchmetrics those of the whole batch.

Lightning reduces a value only with `sync_dist`, at once and without its name, so that keys which ranks log in different
orders are averaged into each other. Here a value stays local until the step, the batch or the epoch ends. Names then
travel on the CPU, and values on their device. One that is a formula over means and sums is first computed again for the
whole batch: see Note [Formulas].
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics.formulas import Formula, cells_of, of_whole_batch
from lightning_lockstep.numerics.metrics import syncs_itself
from lightning_lockstep.numerics.recorder import Recorder
from lightning_lockstep.numerics.step import Numerics
from lightning_lockstep.numerics.terms import Number, as_tensor
from lightning_lockstep.sharding.compilation import is_compiled
from lightning_lockstep.trees import rows_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection

T = TypeVar("T")

_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}
# All that Lightning accepts. It tells Python's from torch's when a key is logged again.
_REDUCE_FXS: tuple[Callable[..., Any], ...] = (torch.mean, torch.sum, torch.max, torch.min, sum, max, min)
# Training steps are recorded this many times for each new key, and from then on only if that has changed a value.
_TRIAL_STEPS = 3


@dataclass(frozen=True)
class _LoggedKey:
    """What a rank that did not log a key needs in order to hold its result."""

    hook: str
    name: str
    # Its place in `_REDUCE_FXS`, because a function is not plain data.
    reduce_fx: int
    is_metric: bool
    options: tuple[tuple[str, Any], ...]

    @property
    def reduction(self) -> str:
        return _REDUCE_FXS[self.reduce_fx].__name__


class _Weighed(NamedTuple):
    """A value, multiplied by its weight if it is to be averaged."""

    value: Tensor
    weight: Number = 1


class _Pending(NamedTuple):
    """A value of this batch that is still local."""

    value: Tensor
    formula: Formula | None
    # The samples that it stands for.
    size: Number
    # The epoch's sum before the value was added to it.
    total_before: Number


class Logs:
    def __init__(self, trainer: "Trainer", context: ParallelContext, numerics: Numerics, has_own_reduce: bool) -> None:
        """With `has_own_reduce`, the strategy's `reduce` gets each value with `sync_dist`, as in Lightning."""
        self._trainer = trainer
        self._context = context
        self._numerics = numerics
        self._has_own_reduce = has_own_reduce
        self._entries: dict[str, _LoggedKey] = {}
        # All ranks' keys and numbers of leaves, by the checksums for which they were last gathered.
        self._agreed: dict[tuple[int, ...], dict[str, int]] = {}
        # This rank's samples in the current loop, by the id of the loop's results.
        self._samples: dict[int, int] = {}

        # Of the current batch.
        self._is_in_batch = False
        self._rows = 1
        self._pending: dict[str, _Pending] = {}

        self._recorder: Recorder | None = None
        self._may_record_training = False
        self._tried_keys: set[str] = set()
        self._trial_steps = _TRIAL_STEPS
        self._records_training = False

    @property
    def _results(self) -> "_ResultCollection":
        results = self._trainer._results
        assert results is not None
        return results

    # A batch.

    def start_batch(self, start_batch: Callable[..., None], batch: object, *args: Any, **kwargs: Any) -> None:
        self._is_in_batch = True
        self._rows = rows_of(batch) or 1
        if batch is not None:
            loop = id(self._results)
            self._samples[loop] = self._samples.get(loop, 0) + (
                0 if self._context.current_batch.is_spare else self._rows
            )
        start_batch(batch, *args, **kwargs)

    def record(self, step: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run a step so that the formulas of its values are known."""
        if self._recorder is None:  # the first step
            module = self._trainer.lightning_module
            self._recorder = Recorder(module, self._context.dims.batch.size)
            # A compiled model would be compiled again when the recording ends.
            self._may_record_training = not any(map(is_compiled, module.modules()))
        if self._trainer.training and not (self._may_record_training and (self._records_training or self._trial_steps)):
            return step(*args, **kwargs)
        with self._recorder.recording(self._rows):
            return step(*args, **kwargs)

    def end_batch(self) -> None:
        self._is_in_batch = False
        if self._trainer.training and self._trial_steps:
            self._trial_steps -= 1

    @torch_compat.never_compiled
    def log(
        self, results: "_ResultCollection", log: Callable[..., None], hook: str, name: str, value: Any, **options: Any
    ) -> None:
        is_metric = isinstance(value, Metric)
        is_asked_for = options["sync_dist"]
        is_own_way = is_asked_for and (options["sync_dist_group"] is not None or self._has_own_reduce)
        if options["rank_zero_only"] or is_own_way or (is_metric and not syncs_itself(value)):
            log(hook, name, value, **options)
            return
        if self._context.current_batch.is_spare and not is_metric:
            return
        index = results.dataloader_idx if options["add_dataloader_idx"] else None
        key = f"{hook}.{name}" + ("" if index is None else f".{index}")
        total_before = getattr(results.get(key), "value", 0)
        options |= {"sync_dist": True, "sync_dist_fn": None}
        log(hook, name, value, **options)

        if key not in self._entries:
            kept = {option: options[option] for option in options.keys() - {"sync_dist_fn", "batch_size", "reduce_fx"}}
            kept |= {flag: bool(kept[flag]) for flag in ("prog_bar", "logger")}  # only plain data reaches other ranks
            function = _REDUCE_FXS.index(results[key].meta.reduce_fx)
            self._entries[key] = _LoggedKey(hook, name, function, is_metric, tuple(sorted(kept.items())))
        if is_metric:
            return
        is_mean = self._entries[key].reduction == "mean"
        formula = self._recorder.formula_of(value) if self._recorder and is_mean else None
        may_be_loss = is_mean and hook == "training_step"
        if options["on_step"] or formula is not None or may_be_loss:
            size = options["batch_size"]
            if size is None:  # Lightning has worked it out if the epoch's mean needs it
                size = (options["on_epoch"] and results.batch_size) or self._rows
            self._pending[key] = _Pending(value.detach(), formula, size, total_before)
        if options["on_epoch"] and is_asked_for and not self._is_in_batch:  # the hook may read it back at once
            self._sync_epoch_values({key}, "a hook", f" of {name!r}")

    def step_checksum(self) -> int:
        """Of the keys whose values of this step are still local. It is 0 if there are none."""
        return self._checksum(_numbers_of_leaves(self._pending))

    def sync_step_values(self, checksums: Sequence[int], loss: Tensor | None = None) -> None:
        """Combine what was logged for this step, right after a sync point that carried each rank's `step_checksum`.

        `loss` is the step's, if it has just been weighed.
        """
        if not any(checksums):
            return
        pending, self._pending = self._pending, {}
        leaves = self._agree_on_keys(_numbers_of_leaves(pending), checksums)
        local = {key: self._weighed(key, each, loss) for key, each in pending.items()}
        exact = self._evaluate_formulas(pending, {key: number for key, number in leaves.items() if number})
        combined = self._combine(list(leaves), local | exact)
        if self._trainer.training and self._trial_steps and any(leaves.values()):
            plain = self._combine(list(leaves), local)
            self._records_training |= not all(plain[key].allclose(combined[key], 1e-4, equal_nan=True) for key in plain)
        if self._trainer.training and not self._tried_keys.issuperset(leaves):
            self._tried_keys.update(leaves)
            self._trial_steps = _TRIAL_STEPS
        for key, value in combined.items():
            self._replace(key, value, pending.get(key))

    def _weighed(self, key: str, pending: _Pending, loss: Tensor | None) -> _Weighed:
        """Without a formula, a value counts by its samples. A copy of the loss, told by its value, counts as that."""
        if self._entries[key].reduction != "mean":
            return _Weighed(pending.value)
        device = self._trainer.strategy.root_device
        value = pending.value.to(device, torch.float64, non_blocking=device.type != "cpu")
        size = pending.size
        if loss is None or loss.device != value.device or not self._numerics.weights.has_factors:
            if not isinstance(size, Tensor):
                return _Weighed(value * size if size else torch.zeros_like(value), size)
            weight = size.to(value, non_blocking=device.type != "cpu")
        else:
            loss = loss.detach().reshape(())
            is_loss = (value == loss) | (value.isnan() & loss.isnan())
            weight = torch.where(is_loss, self._numerics.weights.last_weight, as_tensor([[size]], device).reshape(()))
        return _Weighed(torch.where(weight > 0, value * weight, 0), weight)

    def _evaluate_formulas(self, pending: dict[str, _Pending], leaves: dict[str, int]) -> dict[str, _Weighed]:
        """Compute this rank's recorded values again for the whole batch. `leaves` has all ranks' keys of such."""
        if not leaves:
            return {}
        formulas = {key: each.formula for key, each in pending.items() if each.formula is not None}
        rows = [cells_of(formulas.get(key), number) for key, number in leaves.items()]
        tables = self._gather([cell for row in rows for cell in row]).split(list(map(len, rows)), 1)
        exact = {}
        for key, everyones in zip(leaves, tables, strict=True):
            if key in formulas:
                own = everyones[self._context.dims.batch.rank]
                value = of_whole_batch(formulas[key], pending[key].value, everyones, own)
                exact[key] = _Weighed(value * pending[key].size, pending[key].size)
        return exact

    def _replace(self, key: str, value: Tensor, own: _Pending | None) -> None:
        """Put the combined value in the place of this rank's own."""
        result = self._results[key]
        value = value.to(result.value.dtype)
        if result.meta.on_step:
            result._forward_cache = value
        if not result.meta.on_epoch:
            result.value = value
        elif own is not None and result.meta.is_mean_reduction:
            result.value = own.total_before + value * own.size

    # The end of an epoch.

    def end_epoch(self, end_epoch: Callable[[], None]) -> None:
        self._is_in_batch = False
        self._sync_epoch()
        end_epoch()

    def before_deciding(self, hook: Callable[..., None], *args: object) -> None:
        """Checkpoints and early stopping read what an epoch's other hooks have logged, before the epoch has ended."""
        self._sync_epoch()
        hook(*args)

    def end_loop(self, end_loop: Callable[[], None]) -> None:
        self.end_epoch(end_loop)
        self._samples.pop(id(self._results), None)

    def _sync_epoch(self) -> None:
        items = self._results.valid_items()
        self._sync_epoch_values({key for key, item in items if key in self._entries and item.meta.on_epoch}, "an epoch")

    def _sync_epoch_values(self, mine: set[str], place: str, detail: str = "") -> None:
        """Combine the keys that any rank names. Each rank adds what it has logged under them, now or earlier."""
        results = self._results
        own = dict.fromkeys(sorted(mine), 0)
        checksums = self._context.control.sync(f"self.log in {place}", self._checksum(own), detail=detail)
        keys = self._agree_on_keys(own, checksums)
        plain = [key for key in keys if not self._entries[key].is_metric]
        for key, value in self._combine(plain, {key: self._of_epoch(key) for key in plain}).items():
            results[key]._computed = value.to(results[key].value.dtype)
        for key in keys:
            if self._entries[key].is_metric:
                results[key].compute()  # a collective of the metric's own, so all ranks take them in one order

    def _of_epoch(self, key: str) -> _Weighed:
        result = self._results[key]
        entry = self._entries[key]
        if entry.reduction != "mean":
            return _Weighed(result.value)
        # Such a hook logs what the module has worked out from all of this rank's samples.
        samples = self._samples.get(id(self._results), 1) if entry.hook.endswith("epoch_end") else 1
        return _Weighed(result.value.double() * samples, result.cumulated_batch_size * samples)

    # Matching and combining.

    def _checksum(self, leaves: dict[str, int]) -> int:
        lines = (f"{key} {self._entries[key].reduction} {number}" for key, number in leaves.items())
        return zlib.crc32("\n".join(lines).encode())

    def _agree_on_keys(self, mine: dict[str, int], checksums: Sequence[int]) -> dict[str, int]:
        """All ranks' keys, sorted, with their most leaves. This rank gets an empty result for those that it lacks."""
        if len(set(checksums)) == 1:
            return mine
        if tuple(checksums) not in self._agreed:
            self._agreed = {tuple(checksums): self._gather_keys(mine)}
        leaves = self._agreed[tuple(checksums)]
        for key in leaves.keys() - mine:
            self._hold(key, self._entries[key])
        return leaves

    def _gather_keys(self, mine: dict[str, int]) -> dict[str, int]:
        entries: dict[str, _LoggedKey] = {}
        leaves: dict[str, int] = {}
        offered = {key: (self._entries[key], number) for key, number in mine.items()}
        for theirs in self._context.world.channel.gather_objects(offered):
            for key, (entry, number) in theirs.items():
                if entries.setdefault(key, entry).reduction != entry.reduction:
                    raise LockstepError(f"Ranks log {entry.name!r} with different reduce_fx. Use the same on all.")
                leaves[key] = max(number, leaves.get(key, 0))
        for key, entry in entries.items():
            self._entries.setdefault(key, entry)
        return dict(sorted(leaves.items()))

    def _hold(self, key: str, entry: _LoggedKey) -> None:
        """Give this rank an empty result for a key that only others have logged."""
        results = self._results
        module = self._trainer.lightning_module
        if key in results and not results[key].has_reset:
            return
        options: dict[str, Any] = dict(entry.options, reduce_fx=_REDUCE_FXS[entry.reduce_fx])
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
        cells = [cell for key in keys for cell in mine.get(key) or (_NEUTRAL[self._entries[key].reduction], 0)]
        values, weights = self._gather(cells).unflatten(1, (-1, 2)).unbind(2)
        needed = {self._entries[key].reduction for key in keys}
        reductions = {
            "mean": lambda: values.sum(0) / weights.sum(0),
            "sum": lambda: values.sum(0),
            "max": lambda: values.amax(0),
            "min": lambda: values.amin(0),
        }
        combined = {reduction: reductions[reduction]().unbind() for reduction in needed}
        return {key: combined[self._entries[key].reduction][index] for index, key in enumerate(keys)}

    @torch.no_grad()
    def _gather(self, cells: Sequence[Number]) -> Tensor:
        """A row for each rank, on the device."""
        device = self._trainer.strategy.root_device
        group = self._context.group(self._context.dims.batch, device)
        row = as_tensor([cells], device)
        table = row.new_empty((group.size, len(cells)))
        group.all_gather(table, row)
        return table


def _numbers_of_leaves(pending: dict[str, _Pending]) -> dict[str, int]:
    """The keys in order, each with the number of leaves in its formula."""
    return {key: len(each.formula.leaves) if each.formula else 0 for key, each in sorted(pending.items())}
