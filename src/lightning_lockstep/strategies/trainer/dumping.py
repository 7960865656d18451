"""Lets the Trainer collect a checkpoint with shards in it. They are gathered one at a time, as the file is written.

The Trainer asks the strategy's public methods for the state, and those must give whole tensors to the user's code,
which also runs while a checkpoint is collected. So we answer in their place, but only for the Trainer's own calls.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from lightning_lockstep.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

State = dict[str, Any]


def dump_with_shards(
    trainer: "Trainer",
    dump: Callable[[bool | None], State],
    weights_only: bool | None,
    module_state: Callable[[], State] | None,
    optimizer_state: Callable[[Optimizer], State] | None,
) -> State:
    """Run Lightning's `dump`. The last two arguments give shards, and are None where a subclass has its own method."""
    with Patches() as patches:
        if module_state is not None:
            patches.set(trainer._checkpoint_connector, "_get_lightning_module_state_dict", module_state)
        if optimizer_state is not None and trainer.optimizers and not weights_only:
            # The Trainer asks the callbacks for their states, and right after that each optimizer for its own.
            _after_callback_states(trainer, patches, lambda: _answer_for_optimizers(trainer, patches, optimizer_state))
        return dump(weights_only)


def _after_callback_states(trainer: "Trainer", patches: Patches, action: Callable[[], None]) -> None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if not callbacks:
        action()
        return
    once = patches.enter_context(Patches())

    def state_dict(stock: Callable[[], State]) -> State:
        once.close()
        state = stock()
        action()
        return state

    once.wrap(callbacks[-1], "state_dict", state_dict)


def _answer_for_optimizers(trainer: "Trainer", patches: Patches, answer: Callable[[Optimizer], State]) -> None:
    """Take the place of the strategy's `optimizer_state`, for one call for each optimizer."""
    waiting = list(trainer.optimizers)
    until_last = patches.enter_context(Patches())

    def optimizer_state(optimizer: Optimizer) -> State:
        waiting.pop()
        if not waiting:
            until_last.close()
        return answer(optimizer)

    until_last.set(trainer.strategy, "optimizer_state", optimizer_state)
