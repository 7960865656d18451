"""`pytorch_lightning` and `lightning_fabric`, which may be of any version beside `lightning`.

`lightning` requires them without a version, so an upgrade leaves old ones installed. We never import those: they may
fail to, and a user of `lightning` does not need them. A program that asks for us in one gets an error.
"""

import contextlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from packaging.specifiers import SpecifierSet

from lightning_lockstep.patches import wrap_for_good
from lightning_lockstep.strategies.contract import Namespace
from lightning_lockstep.strategies.lightning_compat import strategy_registry

_SUPPORTED = SpecifierSet(">=2.6,<2.7", prereleases=True)


def why_unusable(namespace: Namespace) -> str | None:
    """Say why our strategies cannot serve this namespace, and what to do. None if they can."""
    if importlib.util.find_spec(namespace.name) is None:
        return f"{namespace.name} is not installed. Run `pip install 'pytorch-lightning{_SUPPORTED}'`."
    for distribution in (namespace.name.replace("_", "-"), "pytorch-lightning"):  # the second has both packages
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(distribution)
            if version in _SUPPORTED:
                return None
            return (
                f"lightning-lockstep does not work with {namespace.name} {version}. Run "
                f"`pip install '{distribution}{_SUPPORTED}'`, or import `lightning` in its place."
            )
    return None


def require_usable(namespace: Namespace) -> None:
    reason = why_unusable(namespace)
    if reason is not None:
        raise ImportError(reason)


def refuse_use(namespace: Namespace, own_names: tuple[str, ...], has_taken_over: Callable[[], bool]) -> None:
    """Have an unusable namespace raise for our names, and for any parallel strategy once we have taken over."""

    def refuse() -> NoReturn:
        raise RuntimeError(why_unusable(namespace))

    def install() -> None:
        for name in own_names:
            strategy_registry(namespace).register(name, refuse, override=True)
        parallel = namespace.find("strategies.parallel:ParallelStrategy")
        init = parallel.__init__

        def init_unless_taken_over(*args: Any, **kwargs: Any) -> None:
            if has_taken_over():
                refuse()
            init(*args, **kwargs)

        parallel.__init__ = init_unless_taken_over

    def try_to_install() -> None:
        with contextlib.suppress(ImportError, AttributeError):  # it is too old to have strategies
            install()

    if namespace.name in sys.modules:
        try_to_install()
    else:
        sys.meta_path.insert(0, _AfterImport(namespace.name, try_to_install))


class _AfterImport:
    """An import hook that calls `action` when the program has imported a package."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._package = package
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._package:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            wrap_for_good(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._package:  # one loader may serve many
            self._action()
