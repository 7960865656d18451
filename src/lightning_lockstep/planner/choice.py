"""Chooses the fastest plan that fits, or says what would."""

import bisect
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_lockstep.planner.limits import in_words
from lightning_lockstep.planner.predictor import Predictor
from lightning_lockstep.planner.rehearsal import Untraceable
from lightning_lockstep.planner.speeds import Speeds
from lightning_lockstep.sharding.setup.options import ShardingOptions

_RECOMPUTE = "activation_checkpointing_policy"
_MOST_RANKS = 2**14


@dataclass(frozen=True)
class Choice:
    """`arguments` are those that the user left open."""

    arguments: dict[str, Any]
    peak: int
    seconds: float

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.arguments.items()).replace("'", '"')


class Planner:
    """It keeps the predictor's options, and chooses the mode if `chooses_mode`, and any option that is None.

    For a model that `is_sharded` already, it chooses only how many blocks recompute.
    """

    def __init__(
        self, predictor: Predictor, limit: int, speeds: Speeds, chooses_mode: bool = True, is_sharded: bool = False
    ) -> None:
        self.predictor, self.limit, self._speeds, self._chooses_mode = predictor, limit, speeds, chooses_mode
        self._is_sharded = is_sharded
        self._room, self._given = predictor.room_in(limit), predictor.options
        # Why some numbers of recomputed blocks could not be considered.
        self.obstacle: Untraceable | None = None

    def choose(self, earlier: Mapping[str, Any] | None = None) -> Choice:
        """An `earlier` plan wins if it is still open to us, and fits."""
        if earlier is not None and self._is_open(earlier):
            with contextlib.suppress(ValueError):
                if (choice := self._priced(dict(earlier))).peak <= self._room:
                    return choice
        choices = self.best_of_each()
        if fitting := [choice for choice in choices if self.fits(choice)]:
            return min(fitting, key=lambda choice: ("cpu_offload" in choice.arguments, choice.seconds))
        raise ValueError(self.shortfall(min(choices, key=lambda choice: choice.peak)))

    def fits(self, choice: Choice) -> bool:
        return choice.peak <= self._room

    def best_of_each(self) -> list[Choice]:
        """For each way of sharding, the fastest plan that fits, or else the smallest."""
        if self._is_sharded:
            return [self._with_least_recomputation({"sharding_strategy": self._given.mode.name})]
        choices = []
        for arguments in self._ways():
            variants = [self._with_least_recomputation(arguments)]
            if (
                self.predictor.layout(self.options(arguments)).holds_gradients
                and self._given.keep_gradients_sharded is None
            ):
                variants.append(self._with_least_recomputation(arguments | {"keep_gradients_sharded": True}))
            choices.append(min(variants, key=lambda c: (not self.fits(c), c.seconds if self.fits(c) else c.peak)))
        return choices

    def options(self, arguments: Mapping[str, Any]) -> ShardingOptions:
        return replace(self._given, **arguments)

    def reason(self, choice: Choice) -> str:
        needs = f"It needs about {in_words(choice.peak)} a rank, and the limit is {in_words(self.limit)}."
        if count := choice.arguments.get(_RECOMPUTE):
            needs += f" To fit, {count} of the {len(self.predictor.blocks)} blocks recompute their activations."
        others = []
        for other in self.best_of_each():
            if other.arguments != choice.arguments and "cpu_offload" not in other.arguments:
                slower = f"about {other.seconds / max(choice.seconds, 1e-12):.2f} times as long a step"
                others.append(f"\n  {other}: {in_words(other.peak)}, {slower if self.fits(other) else 'too much'}")
        return needs + (" The others:" + "".join(others) if others else "")

    def shortfall(self, smallest: Choice) -> str:
        predictor, options = self.predictor, self.options(smallest.arguments)
        size, fixes = predictor.step.batch_size, []
        if (ranks := self._ranks_that_fit(options)) is not None:
            fixes.append(f"on {ranks} ranks")
        if rows := predictor.largest_batch(options, self.limit):
            fixes.append(f"with a batch of {rows} a rank in place of {size}")
        advice = "Neither more ranks nor a smaller batch would do." if rows == 0 else "More ranks would not do."
        if fixes:
            advice = f"It would fit {', or '.join(fixes)}."
        return (
            f"No plan fits memory_limit={in_words(self.limit).replace(' ', '')}. The smallest, {smallest}, needs "
            f"{in_words(smallest.peak / predictor.room_in(1))} a rank with its margin. {advice}"
            + (f" Recomputing was not considered. {self.obstacle}" if self.obstacle else "")
        )

    def _ranks_that_fit(self, options: ShardingOptions) -> int | None:
        """Whole nodes, where there are several. The batch of a rank stays."""
        cluster = self.predictor.cluster
        per_node = cluster.ranks_per_node if cluster.nodes > 1 else 1
        sizes = range(cluster.world_size + per_node, _MOST_RANKS, per_node)

        def fits(size: int) -> bool:
            larger = replace(cluster, world_size=size, ranks_per_node=per_node if cluster.nodes > 1 else size)
            mode = "FULL_SHARD" if self._chooses_mode else options.mode
            return self.predictor.peak(replace(options, sharding_strategy=mode), larger) <= self._room

        # Padding makes far too many ranks as bad as too few, so the search begins at the near end.
        with contextlib.suppress(ValueError):  # the user's mesh may fix the number of ranks
            for end in (2**power for power in range(len(sizes).bit_length())):
                if fits(sizes[end - 1]):
                    return sizes[bisect.bisect_left(sizes, True, end // 2, end - 1, key=fits)]
        return None

    def _ways(self) -> Iterator[dict[str, Any]]:
        cluster, given = self.predictor.cluster, self._given
        has_nodes = cluster.nodes > 1 and cluster.ranks_per_node > 1
        modes = [
            "NO_SHARD",
            "SHARD_GRAD_OP",
            *["HYBRID_SHARD"] * (has_nodes or given.device_mesh is not None),
            "FULL_SHARD",
        ]
        *others, last = [{"sharding_strategy": mode} for mode in (modes if self._chooses_mode else [given.mode.name])]
        ways: list[dict[str, Any]] = [*others, last]
        if has_nodes and given.reshard_after_forward is None and last["sharding_strategy"] == "FULL_SHARD":
            ways.insert(-1, last | {"reshard_after_forward": "node"})
        if cluster.is_accelerated and given.cpu_offload is None:
            ways.append(last | {"cpu_offload": True})
        refusals = []
        for arguments in ways:
            try:
                self.predictor.layout(self.options(arguments))
            except ValueError as error:
                refusals.append(error)
            else:
                yield arguments
        if len(refusals) == len(ways):
            raise refusals[-1]

    def _is_open(self, arguments: Mapping[str, Any]) -> bool:
        chosen = [name for name in arguments if name != "sharding_strategy"]
        has_mode = self._chooses_mode or arguments.get("sharding_strategy") == self._given.mode.name
        return has_mode and all(getattr(self._given, name, False) is None for name in chosen)

    def _with_least_recomputation(self, arguments: dict[str, Any]) -> Choice:
        predictor = self.predictor
        is_open = predictor.has_example and self._given.activation_checkpointing_policy is None
        is_open &= not (self._is_sharded and self._given.compile_units is not False)
        count = len(predictor.blocks) * is_open

        def priced(count: int) -> Choice:
            return self._priced(arguments | {_RECOMPUTE: count} if count else arguments)

        try:
            plain = priced(0)
        except Untraceable:  # a real run may fit only if it recomputes
            return priced(count)
        if self.fits(plain) or not count:
            return plain
        try:
            # The last block's recomputation follows its forward pass at once, and saves little or nothing.
            smallest = min(priced(count - 1), priced(count), key=lambda choice: choice.peak)
            fewest = bisect.bisect_left(range(count), True, key=lambda count: self.fits(priced(count)))
        except Untraceable as error:
            self.obstacle = error
            return plain
        return priced(fewest) if self.fits(smallest) else smallest

    def _priced(self, arguments: dict[str, Any]) -> Choice:
        predictor, options = self.predictor, self.options(arguments)
        layout, trace = predictor.layout(options), predictor.trace(options)
        seconds = self._speeds.step_seconds(layout, trace, predictor.update, predictor.accumulation)
        return Choice(arguments, layout.peak(trace, predictor.update), seconds)
