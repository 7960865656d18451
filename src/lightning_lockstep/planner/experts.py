"""Stands in for the dispatch of tokens to experts, whose sizes a trace cannot know. See Note [Dispatch].

Note [Uneven routing]
A rank's activations follow the picks that fall to its experts, and the routers change those from step to step. So
memory and work are traced for a rank that gets `ROUTING_MARGIN` times an even share in every block, or all that it can
get if that is less. The bytes that are sent are those of an even routing.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_lockstep.experts.finding import count_experts
from lightning_lockstep.patches import Patches
from lightning_lockstep.planner.meter import Meter
from lightning_lockstep.sharding.plain import add_method_until

ROUTING_MARGIN = 2
_BYTES_OF_A_PICK = 4


class Routing(NamedTuple):
    """Experts that are divided between some `ranks`. They compute in `dtype`, on a copy if they are offloaded."""

    experts: tuple[nn.Module, ...]
    ranks: int
    dtype: torch.dtype | None
    is_offloaded: bool

    def own_parts(self) -> dict[Tensor, Tensor]:
        """The first rank's rows of each of the experts' parameters."""
        parameters = [parameter for module in self.experts for parameter in module.parameters()]
        return {parameter: parameter.detach().chunk(self.ranks)[0] for parameter in parameters}

    def imitate(self, meter: Meter, patches: Patches) -> None:
        """Call it while the experts hold their `own_parts`, inside `with_tensors_replaced`."""
        for module in self.experts:
            vars(module)["num_experts"] = count_experts(module) // self.ranks
            add_method_until(patches, module, "forward", _forward, module.forward, self, meter)


def _forward(
    experts: nn.Module, stock: Callable[..., Tensor], routing: Routing, meter: Meter, /, *args: Tensor, **kwargs: Tensor
) -> Tensor:
    """Run as many rows and picks as the busiest rank gets. Their values mean nothing."""
    tokens, picks, weights = inspect.signature(stock).bind(*args, **kwargs).args
    count, picks_a_token = picks.shape
    ranks = routing.ranks
    own = count_experts(experts)
    own_picks = count * min(ROUTING_MARGIN * picks_a_token, ranks * min(picks_a_token, own))
    # The chance that a token picks none of one rank's experts.
    missed = math.comb(own * (ranks - 1), picks_a_token) / math.comb(own * ranks, picks_a_token)
    rows_a_rank = count * (1 - missed)
    rows_sent = rows_a_rank * (ranks - 1)
    rows_here = min(math.ceil(ROUTING_MARGIN * rows_a_rank), count) * ranks

    token_bytes = rows_sent * tokens.shape[1] * tokens.itemsize
    weight_bytes = rows_sent * picks_a_token * weights.itemsize
    pick_bytes = rows_sent * picks_a_token * _BYTES_OF_A_PICK
    outgoing = _Send.apply(tokens, math.ceil(rows_a_rank) * ranks, meter, 0)
    their_tokens = _Send.apply(outgoing, rows_here, meter, token_bytes)
    their_weights = _Send.apply(weights, rows_here, meter, weight_bytes)
    meter.note_sent(dispatched=pick_bytes)

    with Patches() as patches:
        for name, parameter in experts.named_parameters():
            patches.callback(vars(experts).pop, name)
            vars(experts)[name] = parameter.to(dtype=routing.dtype, copy=routing.is_offloaded)
        results = stock(
            _Send.apply(their_tokens, own_picks, meter, 0),
            torch.arange(own_picks, dtype=picks.dtype, device=picks.device).view(-1, 1) % own,
            _Send.apply(their_weights.view(-1, 1), own_picks, meter, 0),
        )
    sums = _Send.apply(results, rows_here, meter, 0)
    output: Tensor = _Send.apply(sums, count, meter, token_bytes)
    return output


class _Send(torch.autograd.Function):
    """Turn some rows into `length` others, and note that each pass has sent `nbytes`. It keeps no tensor."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, length: int, meter: Meter, nbytes: float) -> Tensor:
        ctx.way_back = (len(rows), meter, nbytes)
        meter.note_sent(dispatched=nbytes)
        return rows.new_zeros(length, rows.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Send.apply(gradient, *ctx.way_back), None, None, None
