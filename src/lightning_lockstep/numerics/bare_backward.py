"""Weighs a loss whose `backward` a loop calls itself, as it would be weighed in `fabric.backward`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.control.places import is_main_thread
from lightning_lockstep.numerics.step import Numerics
from lightning_lockstep.patches import SharedPatch

# Those of the runs that are going on. The last one counts.
_runs: list[Numerics] = []


@contextlib.contextmanager
def weighing_bare_backward(numerics: Numerics) -> Iterator[None]:
    _runs.append(numerics)
    try:
        with _patch.in_use():
            yield
    finally:
        _runs.remove(numerics)


@torch_compat.never_compiled
def _backward(
    stock: Callable[..., None], loss: Tensor, gradient: Tensor | None = None, *args: Any, **kwargs: Any
) -> None:
    numerics = _runs[-1]
    is_users_loss = not (numerics.is_in_backward or torch_compat.in_backward() or kwargs.get("inputs"))
    is_weighed = is_users_loss and loss.grad_fn is not None and is_main_thread()
    with numerics.backward(loss, 1, is_scaled=gradient is not None) if is_weighed else contextlib.nullcontext():
        stock(loss, gradient, *args, **kwargs)


_patch = SharedPatch(Tensor, "backward", _backward)
