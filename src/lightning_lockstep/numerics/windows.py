"""The batches that each optimizer has accumulated since its last step.

Note [Running mean]
Before a backward pass with `weighted` terms, the gradients so far are scaled down by the new batch's share of the
window, and the new batch's by that share. So they are always the mean over all items so far: a window may end at any
time, and compressors, loss scalers and clipping see gradients of the usual size. Several terms share the first one's
weights, because their gradients are added up. A pass that reaches several optimizers takes the largest of their shares,
and the others' gradients are corrected after it.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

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


class _Accumulated(NamedTuple):
    parameters: set[int]
    items: Tensor | float = 0.0
    passes: Tensor | float = 0.0


class Windows:
    """A model's parameters that no optimizer of the strategy holds have a window too."""

    def __init__(self, patches: Patches) -> None:
        self._open: weakref.WeakKeyDictionary[Owner, _Accumulated] = weakref.WeakKeyDictionary()
        self._patches, self._sees_steps = patches, False

    def join(
        self,
        loss: Tensor,
        count: Tensor,
        counts: Tensor,
        parts: Sequence[Parallel],
        optimizers: Sequence[Optimizer],
        after_pass: contextlib.ExitStack,
    ) -> Tensor:
        """Returns the factor for this pass, of `count` items. It `counts` unless no rank has a weighted term."""
        if not self._sees_steps:  # also of optimizers that Fabric has not set up
            self._sees_steps = True
            self._patches.callback(register_optimizer_step_post_hook(lambda stepped, *_: self.end(stepped)).remove)
        joined = []
        for owner, parameters in _reached(loss, parts, optimizers).items():
            gradients = _gradients(parts, parameters) if owner in self._open else []
            _, items, passes = (
                self._open[owner] if gradients else _Accumulated(parameters)
            )  # `zero_grad` may have ended it
            window = self._open[owner] = _Accumulated(parameters, items + count, passes + counts.double())
            share = torch.where(count + items > 0, count / window.items, 1 / window.passes)
            joined.append((parameters, torch.where(counts, share, 1), bool(gradients)))
        if not joined:
            return torch.ones_like(count)
        factor = torch.stack([share for _, share, _ in joined]).amax()
        needs_correction = len(joined) > 1 and any(was_open for *_, was_open in joined)
        for parameters, share, was_open in joined:
            correction = torch.where(share > 0, share / factor, 1)
            kept = torch.where(counts & was_open, 1 - share, 1)
            if was_open or needs_correction:
                _scale(parts, parameters, kept / correction)
            if needs_correction:
                after_pass.callback(_scale, parts, parameters, correction)
        return factor

    def end(self, optimizer: Optimizer) -> None:
        stepped = set(map(id, parameters_of(optimizer))) if self._open else set()
        for owner, window in list(self._open.items()):
            if not stepped.isdisjoint(window.parameters):
                del self._open[owner]


def _reached(loss: Tensor, parts: Sequence[Parallel], optimizers: Sequence[Optimizer]) -> dict[Owner, set[int]]:
    """The ids of each owner's parameters. The graph is searched only if there is a choice."""
    left = {part: {id(p) for p in part.usage.parameters.values() if p.requires_grad} for part in parts}
    owners: dict[Owner, set[int]] = {}
    for optimizer in optimizers:
        held = set(map(id, parameters_of(optimizer)))
        owners[optimizer] = {number for own in left.values() for number in own & held}
        left = {part: own - held for part, own in left.items()}
    owners = {owner: parameters for owner, parameters in (*owners.items(), *left.items()) if parameters}
    if len(owners) == 1:
        return owners
    used = set(map(id, parameters_before(loss)))
    return {owner: parameters for owner, parameters in owners.items() if not used.isdisjoint(parameters)}


def _gradients(parts: Sequence[Parallel], parameters: Collection[int]) -> list[Tensor]:
    return [gradient for part in parts for parameter, gradient in part.gradients() if id(parameter) in parameters]


@torch.no_grad()
def _scale(parts: Sequence[Parallel], parameters: Collection[int], factor: Tensor) -> None:
    by_kind = defaultdict(list)
    for gradient in _gradients(parts, parameters):
        by_kind[gradient.device, torch.promote_types(gradient.dtype.to_real(), torch.float32)].append(gradient)
    for (device, dtype), alike in by_kind.items():
        torch_compat.scale_(alike, factor.to(device, dtype))
