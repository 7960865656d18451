"""Changes to other people's objects that can be taken back, and that no pickle or deep copy takes along."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


def reduced_to(value: Any) -> Any:
    """For `__reduce__`: a pickle or a copy of the object is one of `value`."""
    return next, (iter([value]),)


class _Replacement(functools.partial[Any]):
    """In a copy of its object, it is the method that it replaced. So it is to Lightning's `is_overridden`."""

    __wrapped__: Any

    def __reduce__(self) -> Any:
        return reduced_to(self.__wrapped__)


class Patches(contextlib.ExitStack):
    """`close`, or the end of a `with` block, undoes them."""

    def set(self, target: Any, name: str, value: Any) -> None:
        """On an object, a class or a Python module."""
        if isinstance(target, type):
            self.callback(setattr, target, name, vars(target)[name])
            setattr(target, name, value)
            return
        if name in vars(target):
            self.callback(vars(target).update, {name: vars(target)[name]})
        else:
            self.callback(vars(target).pop, name, None)
        vars(target)[name] = replacement(target, name, value) if callable(value) else value

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any], *args: Any) -> None:
        """`wrapper` gets `args`, then the original method, then that method's arguments."""
        self.set(target, name, functools.partial(wrapper, *args, getattr(target, name)))


def replacement(target: Any, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    replacing = _Replacement(function)
    replacing.__wrapped__ = getattr(target, name)
    return replacing
