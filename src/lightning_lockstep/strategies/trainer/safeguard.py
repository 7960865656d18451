"""What the Trainer's safeguards have in common."""

from typing import Any

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.patches import Patches


class Safeguard(Patches):
    """It installs itself on one Trainer as it is made, and `close` removes it."""

    def __init__(self, trainer: Any, context: ParallelContext) -> None:
        super().__init__()
        self.trainer, self.context = trainer, context
