"""What each way of training would need in memory and traffic."""

from dataclasses import dataclass, replace

from lightning_lockstep.planner.options import PlanOptions
from lightning_lockstep.planner.passes import activation_peak
from lightning_lockstep.planner.predictor import Predictor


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
    """The needs of "DDP" and of each sharding strategy. It prints as a table."""

    heading = "MiB a rank"

    def __str__(self) -> str:
        columns = {"state": "state", "activations": "activations", "peak": "peak", "sent": "sent a step"}
        columns |= {"between_nodes": "between nodes", "largest_batch": "largest batch"}
        cells = [[self.heading, *self]]  # column by column
        for field, title in columns.items():
            values = [getattr(needs, field) for needs in self.values()]
            if field == "largest_batch" and any(value is not None for value in values):
                cells.append([title, *("?" if value is None else f"{value:,}" for value in values)])
            elif any(values) or field == "sent":
                cells.append([title, *(f"{value / 2**20:,.1f}" for value in values)])
        return table(list(zip(*cells, strict=True)))


def table(rows: list[tuple[str, ...]]) -> str:
    """Align the cells: the first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        name.ljust(first) + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for name, *cells in rows
    )


def estimate_modes(predictor: Predictor, with_hybrid: bool, limit: int | None) -> Estimate:
    """Estimate DDP and each sharding strategy. One that cannot serve the options is not listed."""
    result = Estimate()
    result.heading = f"MiB a {'GPU' if predictor.cluster.is_accelerated else 'CPU'} rank"
    compressor = predictor.options.compression
    refused = None
    for mode, options in _options_by_mode(predictor.options, with_hybrid).items():
        is_hybrid_on_one_node = mode == "HYBRID_SHARD" and predictor.cluster.nodes == 1
        scatters_only = mode in ("FULL_SHARD", "SHARD_GRAD_OP") or is_hybrid_on_one_node
        if scatters_only and compressor is not None and not compressor.scatters:
            continue
        if options is not None and not predictor.divides_experts(options):
            refused = options
            continue
        footprint = predictor.footprint(options)
        trace = predictor.trace(options)
        traffic = footprint.traffic(trace)
        result[mode] = Needs(
            state=footprint.state(predictor.update.states),
            peak=footprint.peak(trace, predictor.update),
            sent=round(traffic.sent),
            activations=round(activation_peak(trace or ())),
            between_nodes=round(traffic.between_nodes),
            largest_batch=None if limit is None else predictor.largest_batch(options, limit),
        )
    if refused is not None and not result:
        predictor.footprint(refused)  # it raises as a run would
    return result


def _options_by_mode(given: PlanOptions, with_hybrid: bool) -> dict[str, PlanOptions | None]:
    """The given options for each mode, without those that do not apply to it."""
    modes: dict[str, PlanOptions | None] = {} if given.for_weights else {"DDP": None}
    modes["FULL_SHARD"] = given
    modes["SHARD_GRAD_OP"] = replace(given, sharding_strategy="SHARD_GRAD_OP", reshard_after_forward=None)
    if with_hybrid:
        modes["HYBRID_SHARD"] = replace(given, sharding_strategy="HYBRID_SHARD")
    if not given.expert_parallel:
        modes["NO_SHARD"] = replace(
            given, sharding_strategy="NO_SHARD", reshard_after_forward=None, weight_compression=None
        )
    return modes
