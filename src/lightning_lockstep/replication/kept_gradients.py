"""Keeps DDP's buckets from overwriting a gradient that the user has kept.

With `gradient_as_bucket_view`, each `.grad` is a view of a bucket, which the next backward pass fills anew. On one
device, `zero_grad` lets go of a gradient for good. So a pass that finds the views in other hands saves their values,
and puts them back at its end. From then on `.grad` gets a copy, which costs what DDP without views costs.
"""

import sys
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat


class KeptGradients:
    """Watches the views of one reducer, once it has settled on its buckets. Each rank acts alone."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._unseen = list(parameters.values())  # they have had no gradient yet
        self._parameters: list[nn.Parameter] = []
        self._views: list[Tensor] = []
        self._one_of_each_bucket: dict[int, Tensor] = {}
        self._own_references = 0  # as counted while the user can have had none
        self._saved: list[tuple[Tensor, Tensor]] = []
        self._gives_copies = False

    def before_pass(self) -> None:
        if self._count_references() <= self._own_references:
            return
        # A view that is still the gradient is being accumulated into, as on one device.
        pairs = zip(self._parameters, self._views, strict=True)
        self._saved = [(view, view.detach().clone()) for parameter, view in pairs if parameter.grad is not view]
        self._gives_copies |= bool(self._saved)

    def after_pass(self) -> None:
        """Call it when the reducer has finished."""
        if self._unseen:
            self._find_views()
        if not self._gives_copies:
            return
        with torch.no_grad():
            for parameter, view in zip(self._parameters, self._views, strict=True):
                if parameter.grad is view:
                    parameter.grad = view.clone()
            for view, values in self._saved:
                view.copy_(values)
        self._saved = []

    def _find_views(self) -> None:
        if all(parameter.grad is None for parameter in self._unseen):
            return
        users_references = max(self._count_references() - self._own_references, 0)
        found = [parameter for parameter in self._unseen if parameter.grad is not None]
        self._unseen = [parameter for parameter in self._unseen if parameter.grad is None]
        for parameter in found:
            self._watch(parameter)
        self._own_references = self._count_references() - users_references

    def _watch(self, parameter: nn.Parameter) -> None:
        view = parameter.grad
        if view is not None and not view.is_sparse:
            self._parameters.append(parameter)
            self._views.append(view)
            self._one_of_each_bucket.setdefault(view.untyped_storage().data_ptr(), view)

    def _count_references(self) -> int:
        """Count those to the views themselves, and the tensors that share the buckets' memory."""
        sharers = sum(map(torch_compat.count_memory_users, self._one_of_each_bucket.values()))
        return sharers + sum(map(sys.getrefcount, self._views))
