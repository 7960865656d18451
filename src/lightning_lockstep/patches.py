"""Changes to other people's objects that can be taken back, and that no pickle or deep copy takes along."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def reduced_to(value: object) -> tuple[Any, ...]:
    """For `__reduce__`: a pickle or a copy of the object is one of `value`."""
    return next, (iter([value]),)


class _Replacement(functools.partial[Any]):
    """In a copy of its object, it is the method that it replaced. So it is to Lightning's `is_overridden`."""

    __wrapped__: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced_to(self.__wrapped__)


class Patches(contextlib.ExitStack):
    """`close`, or the end of a `with` block, undoes them."""

    def set(self, target: object, name: str, value: object) -> None:
        """Set an attribute of an object, a class or a Python module."""
        if isinstance(target, type):
            self.callback(setattr, target, name, vars(target)[name])
            setattr(target, name, value)
            return
        if name in vars(target):
            self.callback(vars(target).update, {name: vars(target)[name]})
        else:
            self.callback(vars(target).pop, name, None)
        vars(target)[name] = _replacement(target, name, value) if callable(value) else value

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any], *args: object) -> None:
        """Replace a method. `wrapper` gets `args`, then the original method, then that method's arguments."""
        self.set(target, name, functools.partial(wrapper, *args, getattr(target, name)))


def wrap_for_good(target: object, name: str, wrapper: Callable[..., Any], *args: object) -> None:
    """Like `Patches.wrap`, for as long as the object lives. A second call takes the place of the first."""
    method = getattr(target, name)
    if isinstance(method, _Replacement):
        method = vars(target)[name] = method.__wrapped__
    vars(target)[name] = _replacement(target, name, functools.partial(wrapper, *args, method))


class SharedPatch:
    """Wraps a function of a class or a Python module while anything needs it. Its users may end in any order."""

    def __init__(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original function, then that function's arguments."""
        self._target = target
        self._name = name
        self._wrapper = wrapper
        self._patches = Patches()
        self._users = 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if self._users == 0:
            self._install()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self._users == 0:
                self._patches.close()

    def _install(self) -> None:
        original = getattr(self._target, self._name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return self._wrapper(original, *args, **kwargs)

        self._patches.set(self._target, self._name, method)


def _replacement(target: object, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    replacing = _Replacement(function)
    replaced = getattr(target, name)
    replacing.__wrapped__ = replaced.__wrapped__ if isinstance(replaced, _Replacement) else replaced
    return replacing
