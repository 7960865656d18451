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
        with run.unserved.unless_any_has("defer_logits", is_only_model):
            defer_logits(find_heads(module, defers), partial(_note_whole_logits, run), run.patches)
    if splits:
        with run.unserved.unless_any_has("context_parallel_size", is_only_model):
            _splitter(run, module).split(module, run.patches)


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
        numerics.compare_batches(hidden.shape)

    if run.draws is None:  # nothing would keep a single draw the same on all ranks, so all get the same numbers
        own_draws = partial(TorchStream(context.device, 0).apart, 0)
    else:
        own_draws = partial(run.draws.streams.torch[context.device.type].apart, ranks.rank)
    return TokenSplitter(ranks, before_stack, own_draws)


class Unserved:
    """The options that have found nothing to work on in any of a run's modules."""

    def __init__(self) -> None:
        self._served: set[str] = set()
        self._refusals: dict[str, ValueError] = {}

    @contextlib.contextmanager
    def unless_any_has(self, option: str, is_only_model: bool) -> Iterator[None]:
        """Surround the use of an option on one module. A ValueError means that the module has nothing for it."""
        try:
            yield
        except ValueError as refusal:
            if is_only_model:
                raise
            self._refusals.setdefault(option, refusal.with_traceback(None))
        else:
            self._served.add(option)

    def refuse(self) -> None:
        """Call it before an update, when all modules have been set up."""
        for option, refusal in self._refusals.items():
            if option not in self._served:
                raise refusal
