"""Counts the items of a loss that we cannot see into, such as a fused or a compiled one.

A Transformers model is given its `labels`. Otherwise the batch may show that the ranks' targets differ in number.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep.numerics.means import is_custom
from lightning_lockstep.numerics.terms import Kind, Term
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.setup.transformers_models import all_transformers_models
from lightning_lockstep.trees import search

# The name of a term that stops the run if the ranks' targets differ in number.
SUSPECT = "a loss that we cannot see into"
# torch's default `ignore_index`, which Transformers uses too.
_IGNORED = -100
_ARGUMENTS = ("labels", "shift_labels", "num_items_in_batch")


class Targets:
    """Keeps the batch and the labels from the forward pass until the loss is read."""

    def __init__(self) -> None:
        self._watched: set[type] = set()
        self._batch: object = None
        self._calls: list[tuple[nn.Module, dict[str, Any]]] = []

    def watch(self, module: nn.Module, patches: Patches) -> None:
        """See the arguments of the outermost Transformers models in `module`.

        The class is patched, because PEFT calls `forward` directly, and a copy of the model must not take us along.
        """
        inner: set[nn.Module] = set()
        for model in all_transformers_models(module):
            home = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
            if model not in inner and home is not nn.Module and home not in self._watched:
                self._watched.add(home)
                patches.set(home, "forward", self._watching(vars(home)["forward"]))
            inner.update(model.modules())

    def _watching(self, stock: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(stock)
        def forward(model: nn.Module, *args: object, **kwargs: object) -> object:
            if kwargs.get("labels") is not None and torch.is_grad_enabled():
                self._calls = [*self._calls[-1:], (model, {name: kwargs.get(name) for name in _ARGUMENTS})]
            return stock(model, *args, **kwargs)

        return forward

    def note_batch(self, batch: object) -> None:
        self._batch = batch

    def count(self, terms: list[Term]) -> None:
        """Give the opaque terms a count, unless another term is a mean over the targets. Then forget the batch."""
        batch, self._batch = self._batch, None
        calls, self._calls = self._calls, []
        opaque = list(filter(is_custom, terms))
        if not opaque or any(term.kind is Kind.MARKED or isinstance(term.count, Tensor) for term in terms):
            return
        if any(arguments["num_items_in_batch"] is not None for _, arguments in calls):  # the user has seen to it
            return
        labels = _labels(*calls[0]) if len(calls) == 1 else None
        candidates = [tensor for tensor in search(batch, Tensor, depth=3) if _can_be_targets(tensor)]
        for term in opaque:
            if labels is not None:
                term.kind = Kind.MEAN
                term.count = (labels != _IGNORED).sum()
            elif candidates:
                term.name = SUSPECT
                term.kind, term.count = _visible_targets(candidates)


def _labels(model: nn.Module, arguments: dict[str, Any]) -> Tensor | None:
    """Those that the model's loss is a mean over. A causal model predicts all but the first of each row."""
    labels = arguments["labels"]
    if arguments["shift_labels"] is not None:
        labels = arguments["shift_labels"]
    elif _can_be_targets(labels) and _is_causal(model):
        labels = labels[..., 1:]
    return labels if _can_be_targets(labels) else None


def _is_causal(model: nn.Module) -> bool:
    if getattr(model.config, "is_encoder_decoder", False):
        return False
    return any(part in cls.__name__ for cls in type(model).__mro__ for part in ("CausalLM", "LMHead", "Generation"))


def _can_be_targets(tensor: object) -> bool:
    return type(tensor) is Tensor and tensor.dtype in (torch.int64, torch.int32) and tensor.layout == torch.strided


def _visible_targets(candidates: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The kind and the count of a term, by the tensor that has the most ignored entries."""
    ignored = [(tensor == _IGNORED).sum() for tensor in candidates]
    counts = torch.stack([tensor.numel() - number for tensor, number in zip(candidates, ignored, strict=True)])
    most, which = torch.stack(ignored).max(0, keepdim=True)
    return torch.where(most > 0, int(Kind.SUSPECT), int(Kind.PER_SAMPLE)), counts.gather(0, which)
