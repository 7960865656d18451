"""The batches that each optimizer has accumulated since its last step.

Note [Running mean]
A window is the batches between two steps of an optimizer. Before a backward pass with `weighted` terms, the new batch
gets its fraction of the window's items as its weight, and the gradients so far are scaled down to the rest. So they are
always the mean over all items so far: a window may end at any time, and compressors, loss scalers and clipping see
gradients of the usual size. Several terms all go by the first one's counts, because their gradients are added up. A
pass that reaches several optimizers takes the largest of their fractions, and the others' gradients are corrected
after it.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_lockstep import torch_compat
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.numerics.graph import parameters_before
from lightning_lockstep.optim.combined import parameters_of
from lightning_lockstep.patches import Patches

Owner = Optimizer | Parallel


class _Window(NamedTuple):
    parameters: set[int]  # their ids
    items: Tensor | float = 0.0
    passes: Tensor | float = 0.0


class _Joined(NamedTuple):
    """A window that the coming pass adds to."""

    parameters: set[int]
    fraction: Tensor  # the pass's weight in it
    was_open: bool  # it has gradients of earlier passes


class Windows:
    """Each optimizer's open window. A model's parameters that no optimizer of the strategy holds have one too."""

    def __init__(self, patches: Patches) -> None:
        self._open: weakref.WeakKeyDictionary[Owner, _Window] = weakref.WeakKeyDictionary()
        self._restored: list[_Window] = []  # from a checkpoint, which knows their parameters but not their owners
        self._patches = patches
        self._sees_steps = False

    def join(
        self,
        loss: Tensor,
        count: Tensor,
        has_terms: Tensor,
        models: Sequence[Parallel],
        optimizers: Sequence[Optimizer],
        after_pass: contextlib.ExitStack,
    ) -> Tensor:
        """Add the coming pass, of `count` items, to the windows that it reaches. Return the factor for its gradient.

        `has_terms` says, on the device, whether any rank has a weighted term. If none has, nothing is scaled.
        """
        if not self._sees_steps:  # also of optimizers that Fabric has not set up
            self._sees_steps = True
            self._patches.callback(register_optimizer_step_post_hook(lambda stepped, *_: self.end(stepped)).remove)
        joined = [
            self._add_pass(owner, parameters, count, has_terms, models)
            for owner, parameters in _reached(loss, models, optimizers).items()
        ]
        if not joined:
            return torch.ones_like(count)
        factor = torch.stack([window.fraction for window in joined]).amax()
        needs_correction = len(joined) > 1 and any(window.was_open for window in joined)
        for parameters, fraction, was_open in joined:
            correction = torch.where(fraction > 0, fraction / factor, 1)
            kept = torch.where(has_terms & was_open, 1 - fraction, 1)
            if was_open or needs_correction:
                _scale(models, parameters, kept / correction)
            if needs_correction:
                after_pass.callback(_scale, models, parameters, correction)
        return factor

    def _add_pass(
        self, owner: Owner, parameters: set[int], count: Tensor, has_terms: Tensor, models: Sequence[Parallel]
    ) -> _Joined:
        for window in self._take_restored(parameters):
            self._open[owner] = window
        was_open = owner in self._open and bool(_gradients(models, parameters))  # `zero_grad` may have ended it
        before = self._open[owner] if was_open else _Window(parameters)
        items = before.items + count
        passes = before.passes + has_terms.double()
        self._open[owner] = _Window(parameters, items, passes)
        fraction = torch.where(items > 0, count / items, 1 / passes)
        return _Joined(parameters, torch.where(has_terms, fraction, 1), was_open)

    def end(self, optimizer: Optimizer) -> None:
        """Close the windows that have any of the optimizer's parameters."""
        if not self._open and not self._restored:
            return
        stepped = set(map(id, parameters_of(optimizer)))
        self._take_restored(stepped)
        for owner, window in list(self._open.items()):
            if not stepped.isdisjoint(window.parameters):
                del self._open[owner]

    def state_dict(self, names: Mapping[int, str]) -> list[dict[str, Any]]:
        """The open windows of the parameters that have `names`, by their ids. The host waits for the device."""
        state = []
        for window in (*self._open.values(), *self._restored):
            if known := sorted(names[number] for number in window.parameters if number in names):
                state.append({"parameters": known, "items": float(window.items), "passes": float(window.passes)})
        return state

    def load_state_dict(self, state: Sequence[Mapping[str, Any]], names: Mapping[int, str]) -> None:
        self._take_restored(set(names))
        for saved in state:
            known = set(saved["parameters"])
            parameters = {number for number, name in names.items() if name in known}
            self._restored.append(_Window(parameters, saved["items"], saved["passes"]))

    def _take_restored(self, parameters: set[int]) -> list[_Window]:
        taken = [window for window in self._restored if not parameters.isdisjoint(window.parameters)]
        self._restored = [window for window in self._restored if parameters.isdisjoint(window.parameters)]
        return taken


def _reached(loss: Tensor, models: Sequence[Parallel], optimizers: Sequence[Optimizer]) -> dict[Owner, set[int]]:
    """Return the owners that the loss has gradients for, each with the ids of its parameters.

    The graph is searched only if there is a choice.
    """
    left = {model: {id(p) for p in model.usage.parameters.values() if p.requires_grad} for model in models}
    owners: dict[Owner, set[int]] = {}
    for optimizer in optimizers:
        held = set(map(id, parameters_of(optimizer)))
        owners[optimizer] = {number for own in left.values() for number in own & held}
        left = {model: own - held for model, own in left.items()}
    owners = {owner: parameters for owner, parameters in (*owners.items(), *left.items()) if parameters}
    if len(owners) == 1:
        return owners
    used = set(map(id, parameters_before(loss)))
    return {owner: parameters for owner, parameters in owners.items() if not used.isdisjoint(parameters)}


def _gradients(models: Sequence[Parallel], parameters: Collection[int]) -> list[Tensor]:
    return [gradient for model in models for parameter, gradient in model.gradients() if id(parameter) in parameters]


@torch.no_grad()
def _scale(models: Sequence[Parallel], parameters: Collection[int], factor: Tensor) -> None:
    by_kind = defaultdict(list)
    for gradient in _gradients(models, parameters):
        by_kind[gradient.device, torch.promote_types(gradient.dtype.to_real(), torch.float32)].append(gradient)
    for (device, dtype), alike in by_kind.items():
        torch_compat.scale_(alike, factor.to(device, dtype))
