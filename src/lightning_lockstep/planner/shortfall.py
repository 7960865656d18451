"""What would make a plan fit, when none does."""

import bisect
import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_lockstep.planner.cluster import Cluster
from lightning_lockstep.planner.options import RECOMPUTE, PlanOptions
from lightning_lockstep.planner.predictor import Predictor

_MOST_RANKS = 2**14


def spelt_out(arguments: Mapping[str, object]) -> str:
    """The arguments as the user would type them."""
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items()).replace("'", '"')


@dataclass
class Shortfall:
    """`options` are those of the smallest plan. `savings` are arguments that the user's own have kept out of it."""

    predictor: Predictor
    options: PlanOptions
    limit: int
    savings: dict[str, Any]
    chooses_mode: bool

    def advice(self) -> str:
        """Name each change that would make the plan fit."""
        arguments = self._arguments_that_fit()
        fixes = [f"with {spelt_out(each)}" for each in arguments]
        ranks = self._ranks_that_fit()
        if ranks is not None:
            fixes.append(f"on {ranks} ranks")
        rows = self.predictor.largest_batch(self.options, self.limit)
        if rows:
            fixes.append(f"with a batch of {rows} a rank in place of {self.predictor.step.batch_size}")
        if not fixes:
            return "Neither more ranks nor a smaller batch would do." if rows == 0 else "More ranks would not do."
        advice = f"It would fit {', or '.join(fixes)}."
        if any("context_parallel_size" in each for each in arguments):
            advice += " Ranks that divide their tokens share a batch, so a step then has fewer samples."
        return advice

    def _arguments_that_fit(self) -> list[dict[str, Any]]:
        """Each option that is enough by itself. If none is, a combination that has no option to spare."""
        found = [{name: value} for name, value in self.savings.items() if self._fits({name: value})]
        found += self._with_divided_tokens({})
        if found or not self.savings:
            return found
        combinations = [self.savings] if self._fits(self.savings) else self._with_divided_tokens(self.savings)
        return [self._without_needless(each) for each in combinations]

    def _without_needless(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for needless in (RECOMPUTE, "defer_logits"):
            others = {name: value for name, value in arguments.items() if name != needless}
            if self._fits(others):
                arguments = others
        return arguments

    def _with_divided_tokens(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        """The arguments with the smallest `context_parallel_size` that fits, or nothing."""
        sizes = [size for size in self.predictor.context_parallel_sizes() if size > self.options.context_parallel_size]
        candidates = [arguments | {"context_parallel_size": size} for size in sizes]
        first = bisect.bisect_left(candidates, True, key=self._fits)
        return candidates[first : first + 1]

    def _fits(self, arguments: Mapping[str, Any]) -> bool:
        try:
            return self.predictor.peak(replace(self.options, **arguments)) <= self.predictor.room_in(self.limit)
        except ValueError:  # the model refuses them
            return False

    def _ranks_that_fit(self) -> int | None:
        """The fewest ranks that would fit, each with the same batch. It adds whole nodes and whole groups."""
        predictor = self.predictor
        cluster = predictor.cluster
        per_node = cluster.ranks_per_node if cluster.nodes > 1 else 1
        stride = math.lcm(per_node, self.options.ranks_per_batch)
        options = replace(self.options, sharding_strategy="FULL_SHARD") if self.chooses_mode else self.options

        def larger(size: int) -> Cluster:
            return replace(cluster, world_size=size, ranks_per_node=per_node if cluster.nodes > 1 else size)

        def fits(size: int) -> bool:
            return predictor.peak(options, larger(size)) <= predictor.room_in(self.limit)

        # Padding makes far too many ranks as bad as too few, so the search begins at the near end.
        with contextlib.suppress(ValueError):  # the user's mesh may fix the number of ranks
            all_sizes = range(cluster.world_size + stride, _MOST_RANKS, stride)
            sizes = [size for size in all_sizes if predictor.divides_experts(options, larger(size))]
            for end in (min(2**power, len(sizes)) for power in range((2 * len(sizes)).bit_length())):
                if fits(sizes[end - 1]):
                    return sizes[bisect.bisect_left(sizes, True, end // 2, end - 1, key=fits)]
        return None
