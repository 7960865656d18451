"""What Transformers' models pass around their blocks: a cache of keys and values, and the routers' logits."""

from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.tokens.arguments import Arguments
from lightning_lockstep.sharding.caches import caches_in, without
from lightning_lockstep.sharding.setup.transformers_models import all_transformers_models

_FILLED = (
    "{} is given a cache that holds earlier tokens, in a pass with gradients. context_parallel_size cannot split such "
    "a pass. Put those tokens into the input, or leave the option out."
)
_LEFT_EMPTY = (
    "{} is given the cache of an earlier pass with gradients, which context_parallel_size has left empty. Fill the "
    "cache in a pass under torch.no_grad(), or leave the option out."
)


class Caches:
    """A model makes a cache even in training. It would hold only this rank's tokens, so split blocks get none."""

    def __init__(self) -> None:
        # The blocks that each has been kept from.
        self._withheld = WeakIdKeyDictionary()

    def check(self, name: str, arguments: Arguments) -> None:
        """Raise if a block is about to use a cache that lacks its tokens."""
        if not self._withheld or torch_compat.in_backward():
            return
        if any(name in self._withheld.get(cache, ()) for cache in caches_in(arguments)):
            raise ValueError(_LEFT_EMPTY.format(name))

    def withhold(self, name: str, arguments: Arguments) -> Arguments:
        caches = caches_in(arguments)
        for cache in caches:
            if cache.get_seq_length():
                raise ValueError(_FILLED.format(name))
            self._withheld.setdefault(cache, set()).add(name)
        return without(arguments, caches) if caches else arguments


def collectors_of_router_logits(root: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The innermost of Transformers' models around the blocks, if they can return `router_logits`."""
    models: list[Any] = list(all_transformers_models(root))
    inside = [set(model.modules()) for model in models]
    innermost = {next((m for m, its in zip(models[::-1], inside[::-1], strict=True) if b in its), None) for b in blocks}
    return [model for model in models if model in innermost and "router_logits" in model.can_record_outputs]
