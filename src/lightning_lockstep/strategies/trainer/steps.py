"""The sync points of a Trainer's training step, and what each of them carries.

1. The end of `training_step`: whether to skip the batch, the form of the loss, what was logged, and the loop's news.
2. The end of the backward pass, in the replicated or sharded model: which parameters were used.
3. The end of the batch: the values and the news of the hooks since, such as `should_stop` or a signal.

Hooks between the first and the optimizer's step can log, or run the model on one rank. If there are any, one more
comes after them. Manual optimization has the first after its backward passes.
"""

import enum
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics.step import Numerics
from lightning_lockstep.numerics.weights import PLAIN, Reading
from lightning_lockstep.strategies.trainer.batches import EvenBatches, News
from lightning_lockstep.strategies.trainer.logs import Logs
from lightning_lockstep.strategies.trainer.safeguard import Safeguard

_UNEVEN_EVALUATION = (
    "Where the ranks' own loaders have unequal numbers of evaluation batches, a step or batch hook must make no "
    "collective call."
)
# The modules whose hooks do nothing, or nothing to training.
_BYSTANDERS = re.compile(
    r"lightning_lockstep\.|(lightning\.pytorch|pytorch_lightning)\."
    r"(core\.(hooks|module)|callbacks\.(callback|progress|lr_monitor|model_checkpoint|timer))"
)


class _Hooks(enum.IntFlag):
    BEFORE_BACKWARD = enum.auto()
    AFTER_BACKWARD = enum.auto()
    IN_OPTIMIZER_STEP = enum.auto()


_HOOK_NAMES = {
    _Hooks.BEFORE_BACKWARD: ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward"),
    _Hooks.AFTER_BACKWARD: ("on_after_backward", "on_before_optimizer_step"),
    _Hooks.IN_OPTIMIZER_STEP: ("configure_gradient_clipping", "optimizer_step"),
}


class Steps(Safeguard):
    def __init__(
        self,
        trainer: Any,
        context: ParallelContext,
        batches: EvenBatches | None,
        logs: Logs | None,
        numerics: Numerics,
        on_skip: Callable[[], None],
    ) -> None:
        super().__init__(trainer, context)
        self._batches, self._logs, self._numerics, self._on_skip = batches, logs, numerics, on_skip
        self._form = PLAIN  # of the last loss, on any rank
        self._call_strategy_hook = trainer.strategy.namespace.find("trainer.call:_call_strategy_hook")
        self._epoch_loop = epoch_loop = trainer.fit_loop.epoch_loop
        self._callbacks: list[Any] | None = None
        self._own_hooks, self._hooks = _Hooks(0), ~_Hooks(0)  # this rank's, and any rank's
        self.wrap(epoch_loop.automatic_optimization, "_training_step", self._training_step)
        self.wrap(trainer.precision_plugin, "_clip_gradients", self._before_optimizer_step)
        self.wrap(epoch_loop.automatic_optimization, "run", self._optimize)
        self.wrap(epoch_loop.manual_optimization, "run", self._then_share, "the end of a training step")
        self.wrap(trainer._logger_connector, "on_batch_end", self._end_batch)
        if batches is not None:
            self.wrap(epoch_loop.val_loop, "run", self._then_share, "the end of validation")
            self.wrap(trainer.fit_loop, "on_advance_end", self._then_share, "the end of an epoch")

    def _training_step(self, stock: Callable[[Any], Any], kwargs: Any) -> Any:
        """As Lightning's own, which refuses a None when there are several ranks."""
        trainer, loop = self.trainer, self._epoch_loop.automatic_optimization
        output = self._call_strategy_hook(trainer, "training_step", *kwargs.values())
        trainer.strategy.post_training_step()
        if output is None and not self.context.safeguards.skip_together:
            raise RuntimeError(
                "Skipping the `training_step` by returning None in distributed training is not supported with "
                "Safeguards(skip_together=False)."
            )
        loss = output.get("loss") if isinstance(output, Mapping) else output
        reading = self._numerics.read(loss) if isinstance(loss, Tensor) else None
        news = News.SKIP if output is None else News(0)
        direct = _Hooks.BEFORE_BACKWARD not in self._hooks
        if News.SKIP in self._share(self._name_of_step(), news, reading, direct=direct):
            output = None
            self._on_skip()
            self.context.control.log.expect_nothing()
        elif reading is not None:
            self._numerics.weigh(reading, self._form, trainer.accumulate_grad_batches)
        self.context.control.steps_next = not self._hooks
        return loop.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)

    def _name_of_step(self) -> str:
        """The backward pass that follows has another schedule while it accumulates."""
        return "the end of training_step" + (", accumulating" if self._epoch_loop._should_accumulate() else "")

    def _before_optimizer_step(self, clip: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._hooks and self.trainer.lightning_module.automatic_optimization:
            self._share("the optimizer's step", direct=_Hooks.IN_OPTIMIZER_STEP not in self._hooks)
        clip(*args, **kwargs)

    def _optimize(self, run: Callable[..., Any], *args: Any) -> Any:
        result = run(*args)
        self.context.control.end_direct_calls()
        if _Hooks.IN_OPTIMIZER_STEP in self._hooks:  # before ModelCheckpoint reads what they logged
            self._share("the end of a training step")
        return result

    def _then_share(self, call: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self._share(call)
        return result

    def _end_batch(self, end_batch: Callable[[], None]) -> None:
        if self.trainer.training:
            news = self._share("the end of a batch", self._batches.timed_validation() if self._batches else News(0))
        else:
            news = self._share("the end of an evaluation batch", advice=_UNEVEN_EVALUATION)
        if self._logs:
            self._logs.in_batch = False
        end_batch()
        if self._batches:
            self._batches.end_batch(news)

    def _share(self, call: str, news: News = News(0), loss: Reading | None = None, **options: Any) -> News:  # noqa: B008
        """One sync point. Returns all ranks' news together."""
        batches, logs = self._batches, self._logs
        if self._callbacks != self.trainer.callbacks:
            self._callbacks = list(self.trainer.callbacks)
            self._own_hooks = _Hooks(
                sum(kind for kind, names in _HOOK_NAMES.items() if hooks_in_use(self.trainer, *names))
            )
        note = (
            int(news | batches.news() if batches else news),
            logs.step_checksum() if logs else 0,
            int(self._own_hooks),
            PLAIN if loss is None else loss.form,
        )
        everyones, checksums, hooks, forms = zip(*self.context.control.sync(call, note, **options), strict=True)
        self._hooks = _Hooks(functools.reduce(operator.or_, hooks))
        self._form = max(forms)
        if logs:
            logs.sync_step_values(checksums, loss if min(forms) != PLAIN else None)
        news = News(functools.reduce(operator.or_, everyones))
        if batches:
            self.trainer.should_stop |= News.STOP in news
        return news


def hooks_in_use(trainer: Any, *names: str) -> list[str]:
    """Those of the module and the callbacks that may affect training."""
    hooks = [(o, name) for o in (trainer.lightning_module, *trainer.callbacks) for name in names if hasattr(o, name)]
    homes = {f"{type(o).__name__}.{name}": getattr(getattr(o, name), "__module__", "") for o, name in hooks}
    return [hook for hook, home in homes.items() if not _BYSTANDERS.match(str(home))]
