"""Changes to single objects that can be taken back. No class is changed, so other Trainers never notice."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def set(self, target: Any, name: str, value: Any) -> None:
        self._undo.callback(_restore, target, name, vars(target).get(name, _ABSENT))
        vars(target)[name] = value

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original method as its first argument."""
        self.set(target, name, functools.partial(wrapper, getattr(target, name)))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def undo(self) -> None:
        self._undo.close()


def _restore(target: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value
