"""Counters for the traffic of one rank."""

from dataclasses import dataclass, field


@dataclass
class Counter:
    """`bytes` is the payload that this rank sent; `seconds` is how long training stood still for it."""

    calls: int = 0
    bytes: int = 0
    seconds: float = 0.0


@dataclass
class CommStats:
    """Calls, bytes and waiting time of this rank, by kind of collective.

    `agreement` is the small messages between the ranks' hosts. They come before data moves, so the wait for a slower
    rank shows there. Its bytes include a loss's counts, which may travel between the devices instead.
    On a GPU the other kinds only enqueue work, and their `seconds` say nothing about the device.
    """

    all_reduce: Counter = field(default_factory=Counter)
    all_gather: Counter = field(default_factory=Counter)
    reduce_scatter: Counter = field(default_factory=Counter)
    broadcast: Counter = field(default_factory=Counter)
    agreement: Counter = field(default_factory=Counter)
    dense_gradient_bytes: int = 0
    compressed_gradient_bytes: int = 0
    all_to_all: Counter = field(default_factory=Counter)

    @property
    def by_kind(self) -> dict[str, Counter]:
        return {kind: value for kind, value in vars(self).items() if isinstance(value, Counter)}

    @property
    def bytes(self) -> int:
        return sum(counter.bytes for counter in self.by_kind.values())

    @property
    def compression_ratio(self) -> float:
        """What the compressed gradients would have taken uncompressed, over what they took."""
        return self.dense_gradient_bytes / self.compressed_gradient_bytes if self.compressed_gradient_bytes else 1.0

    def reset(self) -> None:
        vars(self).update(vars(CommStats()))
