"""Applies `defer_logits` and `context_parallel_size` to a module that has been set up, for one run."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.control.places import call_site
from lightning_lockstep.data.streams import TorchStream
from lightning_lockstep.layers.logits.heads import defer_logits, find_heads
from lightning_lockstep.layers.tokens.blocks import TokenSplitter
from lightning_lockstep.layers.tokens.exchange import ConnectedRanks
from lightning_lockstep.sharding.model import sharded_models

if TYPE_CHECKING:
    from lightning_lockstep.strategies.run import Run

_WHOLE_LOGITS = (
    "The whole logits are computed after all, because `{use}` at {site} needs them. The result is right, but "
    "defer_logits saves no memory there. cross_entropy, log_softmax, logsumexp, gather and argmax need no whole logits."
)


def change_layers(run: "Run", module: nn.Module, defers: bool | str | None, is_only_model: bool) -> None:
    """Every rank calls it. `defers` is the option `defer_logits`, as the user or the planner has set it.

    Unless it `is_only_model`, a module that has no head or no blocks is left alone, as Fabric may set up others.
    """
    splits = run.context.dims.tokens.size > 1
    if run.numerics is None or not (defers or splits):
        return
    torch_compat.require(torch_compat.Feature.LAYERS)
    if defers:
        with run.unserved.putting_off("defer_logits", not is_only_model):
            defer_logits(find_heads(module, defers), partial(_note_whole_logits, run), run.patches)
            run.unserved.note("defer_logits", None)
    if splits:
        with run.unserved.putting_off("context_parallel_size", not is_only_model):
            _splitter(run, module).split(module, run.patches)
            run.unserved.note("context_parallel_size", None)


def _note_whole_logits(run: "Run", use: str) -> None:
    site = call_site()
    run.context.warn_once(f"whole logits at {site}", _WHOLE_LOGITS.format(use=use, site=site))


def _splitter(run: "Run", module: nn.Module) -> TokenSplitter:
    context = run.context
    numerics = run.numerics
    assert numerics is not None
    ranks = ConnectedRanks(context, is_sharded=bool(sharded_models(module)))

    def before_stack(hidden: Tensor) -> None:
        ranks.announce("comparing the batches of the ranks that divide them")
        numerics.compare_batches(hidden)

    draws = run.draws
    stream = TorchStream(context.device, 0) if draws is None else draws.streams.torch[context.device.type]

    def own_draws(place: int) -> contextlib.AbstractContextManager[None]:
        """Without `draws` nothing would keep a single draw the same on all ranks, so all get the same numbers."""
        return stream.apart(0 if draws is None else place)

    return TokenSplitter(ranks, before_stack, own_draws, partial(run.unserved.note, "splitting a block"))


class Unserved:
    """The options that have found nothing to work on so far, in any of a run's modules."""

    def __init__(self) -> None:
        self._served: set[str] = set()
        self._refusals: dict[str, ValueError] = {}

    def note(self, option: str, refusal: ValueError | None) -> None:
        """Note that an option serves a module, or why it does not."""
        if refusal is None:
            self._served.add(option)
        else:
            self._refusals.setdefault(option, refusal.with_traceback(None))

    @contextlib.contextmanager
    def putting_off(self, option: str, may_wait: bool) -> Iterator[None]:
        """Surround the search of one module for what an option needs. That raises a ValueError if it finds nothing."""
        try:
            yield
        except ValueError as refusal:
            if not may_wait:
                raise
            self.note(option, refusal)

    def refuse(self) -> None:
        """Call it before an update, when all modules have been set up and have run."""
        for option, refusal in self._refusals.items():
            if option not in self._served:
                raise refusal
