"""What each way of training would need in memory and traffic."""

from dataclasses import dataclass, replace

from lightning_lockstep.planner.passes import activation_peak
from lightning_lockstep.planner.predictor import Predictor
from lightning_lockstep.sharding.setup.options import ShardingOptions


@dataclass(frozen=True)
class Needs:
    """Bytes for one rank, and its largest batch. docs/memory.md describes each field."""

    state: int
    peak: int
    sent: int
    activations: int = 0
    between_nodes: int = 0
    largest_batch: int | None = None


class Estimate(dict[str, Needs]):
    """By "DDP" or sharding strategy. It prints as a table."""

    heading = "MiB a rank"

    def __str__(self) -> str:
        columns = {"state": "state", "activations": "activations", "peak": "peak", "sent": "sent a step"}
        columns |= {"between_nodes": "between nodes", "largest_batch": "largest batch"}
        rows = [[self.heading, *self]]
        for field, title in columns.items():
            values = [getattr(needs, field) for needs in self.values()]
            if field == "largest_batch" and any(value is not None for value in values):
                rows.append([title, *("?" if value is None else f"{value:,}" for value in values)])
            elif any(values) or field == "sent":
                rows.append([title, *(f"{value / 2**20:,.1f}" for value in values)])
        return table(list(zip(*rows, strict=True)))


def table(rows: list[tuple[str, ...]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        name.ljust(first) + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for name, *cells in rows
    )


def estimate_modes(predictor: Predictor, with_hybrid: bool, limit: int | None) -> Estimate:
    """A mode leaves out the options that do not apply to it. One that refuses the compressor is not listed."""
    result, given = Estimate(), predictor.options
    result.heading = f"MiB a {'GPU' if predictor.cluster.is_accelerated else 'CPU'} rank"
    modes: dict[str, ShardingOptions | None] = {
        "DDP": None,
        "FULL_SHARD": given,
        "SHARD_GRAD_OP": replace(given, sharding_strategy="SHARD_GRAD_OP", reshard_after_forward=None),
        **({"HYBRID_SHARD": replace(given, sharding_strategy="HYBRID_SHARD")} if with_hybrid else {}),
        "NO_SHARD": replace(given, sharding_strategy="NO_SHARD", reshard_after_forward=None, weight_compression=None),
    }
    for mode, options in modes.items():
        scatters_only = mode in ("FULL_SHARD", "SHARD_GRAD_OP") or (mode, predictor.cluster.nodes) == (
            "HYBRID_SHARD",
            1,
        )
        if scatters_only and given.compression is not None and not given.compression.scatters:
            continue
        layout, trace = predictor.layout(options), predictor.trace(options)
        result[mode] = Needs(
            state=layout.state(predictor.update.states),
            peak=layout.peak(trace, predictor.update),
            sent=round(layout.traffic.sent),
            activations=round(activation_peak(trace or ())),
            between_nodes=round(layout.traffic.between_nodes),
            largest_batch=None if limit is None else predictor.largest_batch(options, limit),
        )
    return result
