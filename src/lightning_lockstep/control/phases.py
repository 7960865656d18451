"""The phases of a training step, and in which of them a scheduled call may go unchecked.

A training loop only reports where it is, and where the user has hooks. This module draws the conclusions.
Wherever the user's code runs, one rank may run a sharded model alone. So calls there are checked, unless that rank
could catch up with them: see Note [Catching up].
"""

import enum


class Hooks(enum.Flag):
    """The places between a step's loss and its end where the user's code runs."""

    NONE = 0
    BEFORE_BACKWARD = enum.auto()
    AFTER_BACKWARD = enum.auto()
    IN_UPDATE = enum.auto()
    ANYWHERE = BEFORE_BACKWARD | AFTER_BACKWARD | IN_UPDATE


class Phase(enum.Enum):
    """What the ranks do next. After a sync point it is `USER_CODE`, until the loop reports another."""

    # Fetching a batch, the forward pass, callbacks, and all else that follows.
    USER_CODE = enum.auto()
    # From the loss through the backward pass.
    AFTER_LOSS = enum.auto()
    # Inside a backward pass.
    BACKWARD = enum.auto()
    # From the end of the backward pass through the optimizer's step.
    AFTER_BACKWARD = enum.auto()
    # Clipping, and the optimizer's step.
    UPDATE = enum.auto()
    # No usual part of a step: the rest of a skipped batch, or the way to an evaluation or to the end of training.
    BETWEEN_STEPS = enum.auto()

    def runs_user_code(self, hooks: Hooks) -> bool:
        """Whether the user's code may run in this phase of a step that has `hooks`."""
        match self:
            case Phase.BACKWARD:
                return False
            case Phase.AFTER_LOSS:
                return Hooks.BEFORE_BACKWARD in hooks
            case Phase.AFTER_BACKWARD:
                return hooks != Hooks.NONE
            case Phase.UPDATE:
                return Hooks.IN_UPDATE in hooks
            case _:
                return True
