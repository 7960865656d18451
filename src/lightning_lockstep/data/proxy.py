"""A loader that differs from the user's only in how it is iterated."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning_lockstep.patches import reduced_to


class LoaderProxy:
    """It has the loader's attributes, passes for its class, and is pickled and copied as the loader."""

    __slots__ = ("__dict__", "__weakref__", "_begin_pass", "_count", "proxied")

    def __init__(self, loader: Any, begin_pass: Callable[[], Iterator[Any]], count: Callable[[], int]) -> None:
        object.__setattr__(self, "proxied", loader)
        object.__setattr__(self, "_begin_pass", begin_pass)
        object.__setattr__(self, "_count", count)
        object.__setattr__(self, "__dict__", getattr(loader, "__dict__", {}))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind: type = self.proxied.__class__
        return kind

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._begin_pass()
        return batches

    def __len__(self) -> int:
        count: int = self._count()
        return count

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.proxied, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.proxied, name, value)

    def __reduce_ex__(self, protocol: object) -> Any:
        return reduced_to(self.proxied)


def unproxied(loader: Any) -> Any:
    return unproxied(loader.proxied) if type(loader) is LoaderProxy else loader
