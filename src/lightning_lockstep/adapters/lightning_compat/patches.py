"""Changes to single objects that can be taken back. No class is changed, so other Trainers never notice."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from lightning_lockstep.context import ParallelContext


class Patches(contextlib.ExitStack):
    """`close`, or the end of a `with` block, undoes them."""

    def set(self, target: Any, name: str, value: Any) -> None:
        if name in vars(target):
            self.callback(vars(target).update, {name: vars(target)[name]})
        else:
            self.callback(vars(target).pop, name, None)
        vars(target)[name] = value

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any], *args: Any) -> None:
        """`wrapper` gets `args`, then the original method, then that method's arguments."""
        self.set(target, name, functools.partial(wrapper, *args, getattr(target, name)))


class Safeguard(Patches):
    """It installs itself on one Trainer as it is made, and `close` removes it."""

    def __init__(self, trainer: Any, context: ParallelContext) -> None:
        super().__init__()
        self.trainer, self.context = trainer, context
