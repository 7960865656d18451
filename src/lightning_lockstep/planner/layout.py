"""What one way of training a model holds and sends, on each rank."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_lockstep.compression import Compressor, PowerSGD
from lightning_lockstep.compression.casts import Cast
from lightning_lockstep.compression.int8 import Int8
from lightning_lockstep.compression.wire import Part, Slot
from lightning_lockstep.layout import padded_rows
from lightning_lockstep.planner.passes import Habits, UnitSizes, activation_peak, peak_in_passes
from lightning_lockstep.planner.rehearsal import Event, Segment, Trace, Update
from lightning_lockstep.sharding.setup.mesh import shape_of_mesh, size_after_forward
from lightning_lockstep.sharding.setup.options import ShardingOptions, check_can_scatter
from lightning_lockstep.sharding.setup.plan import Plan
from lightning_lockstep.sharding.setup.precision import Precision


@dataclass(frozen=True)
class Cluster:
    """`is_native` says that torch's collectives carry the tensors, as they do on GPUs."""

    world_size: int
    ranks_per_node: int
    is_accelerated: bool
    is_native: bool
    shares_memory: bool = True

    @property
    def nodes(self) -> int:
        return -(-self.world_size // self.ranks_per_node)


@dataclass
class Traffic:
    """The bytes that a rank sends, that its node sends to other nodes, and that the rank copies on the way."""

    sent: float = 0
    between_nodes: float = 0
    copied: float = 0


class Layout:
    """Without a `plan` of units it is DDP's. Bad options raise as they would in a run."""

    def __init__(
        self,
        root: nn.Module,
        plan: Plan | None,
        options: ShardingOptions,
        precision: Precision,
        cluster: Cluster,
        accumulation: int = 1,
    ) -> None:
        self._options, self._cluster, self._accumulation = options, cluster, accumulation
        self.is_replicated, self._compressor = plan is None, options.compression
        ranks, per_node = cluster.world_size, cluster.ranks_per_node
        self._replicas, self.shards = (ranks, 1) if plan is None else shape_of_mesh(options, ranks, per_node)[:2]
        if self._replicas == 1 and ranks > 1:
            check_can_scatter(self._compressor, options.mode.name)
        rows = torch.arange(ranks, device="cpu").view(-1, self.shards)
        self._secondary = 1 if plan is None else size_after_forward(options, rows, per_node)
        self._reshards = options.reshards_after_forward and (self._secondary > 1 or self.shards == 1)
        on_ours = not cluster.is_native and self.shards > 1
        self._shares_memory = on_ours and cluster.shares_memory and self.shards <= per_node
        self._is_networked = on_ours and not self._shares_memory
        self._is_mixed = precision.inner.param_dtype is not None
        self._is_offloaded = plan is not None and options.offloads and cluster.is_accelerated

        self.forward, self.backward, self.reduction = Traffic(), Traffic(), Traffic()
        self._units = {"": UnitSizes(0, 0, 0)}
        self._homes: dict[str, tuple[str, int]] = {}  # each gradient's unit, and its bytes as it arrives
        self._own: dict[str, tuple[int, bool]] = {}  # each parameter's bytes on this rank, and whether it trains
        self._residuals = 0.0
        self._buffers = sum(buffer.nbytes for buffer in root.buffers())
        self._names = {id(parameter): name for name, parameter in root.named_parameters()}
        paths = {module: path for path, module in root.named_modules()}
        for module, parameters in plan.units.items() if plan else ():
            self._add_unit(paths[module], parameters, precision)
        for parameter in plan.whole if plan else root.parameters():
            self._own[self._names[id(parameter)]] = (parameter.nbytes, parameter.requires_grad)
            self._add_average(parameter, parameter.numel(), parameter.dtype, ranks, 1)

    @property
    def overlaps(self) -> bool:
        """Whether traffic runs beside the computing."""
        cluster = self._cluster
        return cluster.is_accelerated or (not cluster.is_native and (cluster.nodes > 1 or not cluster.shares_memory))

    @property
    def holds_gradients(self) -> bool:
        return self._accumulation > 1 and not self.is_replicated and not self._options.keep_gradients_sharded

    @property
    def traffic(self) -> Traffic:
        """Of a step with one batch."""
        parts = (vars(part).values() for part in (self.forward, self.backward, self.reduction))
        return Traffic(*map(sum, zip(*parts, strict=True)))

    def state(self, states: Mapping[str, float]) -> int:
        """On the device: weights, gradients, the optimizer's `states` and the compressor's residuals."""
        sizes = ((name, size, trains) for name, (size, trains) in self._own.items())
        own = sum(size * (1 + trains * (1 + states.get(name, 0))) for name, size, trains in sizes)
        return round(self._residuals + (0 if self._is_offloaded else own))

    def peak(self, trace: Trace | None, update: Update) -> int:
        """The most that a rank's tensors take. Without a trace there are no activations."""
        trace = self._bare_trace() if trace is None else trace
        gradients = sum(size for size, trains in self._own.values() if trains)
        left = sum(segment.reading.change for segment in trace)
        in_update = left + (0 if self._is_offloaded else update.temporaries / self.shards)
        if self.is_replicated:  # it builds its buckets anew in the second step
            in_passes = max(activation_peak(trace), gradients) if activation_peak(trace) else 0
        else:
            in_passes = peak_in_passes(trace, self._units, self._homes, self._habits())
        return round(self.state(update.states) + self._buffers + max(in_passes, in_update))

    def _add_unit(self, path: str, parameters: list[nn.Parameter], precision: Precision) -> None:
        shards, policy, gathered, reduced, message = self.shards, precision.inner, 0, 0, 0
        for parameter in parameters:
            name, values = self._names[id(parameter)], padded_rows(len(parameter), shards) * parameter.shape[1:].numel()
            dtype = policy.param_dtype if policy.param_dtype and parameter.is_floating_point() else parameter.dtype
            self._own[name] = (values * parameter.itemsize, parameter.requires_grad)
            gathered += shards * values * dtype.itemsize
            message += _as_sent(Int8() if self._options.weight_compression else None, parameter, values, dtype)
            if parameter.requires_grad:
                self._homes[name], dtype = (path, parameter.numel() * dtype.itemsize), policy.reduce_dtype or dtype
                reduced += shards * values * dtype.itemsize
                self._add_scatter(parameter, values, dtype)
                self._add_average(parameter, values, dtype, self._replicas, shards)
        own = sum(self._own[self._names[id(p)]][0] for p in parameters if p.requires_grad)
        self._units[path] = UnitSizes(gathered, reduced, own)
        copies = 2 if self._shares_memory else 3
        self._add(self.forward, message, shards, copied=copies * gathered)
        self.reduction.copied += copies * reduced
        if path and self._reshards:
            size = message if self._secondary == shards else gathered / self._secondary
            self._add(self.backward, size, self._secondary, copied=copies * gathered)

    def _add_scatter(self, parameter: Tensor, values: int, dtype: torch.dtype) -> None:
        compressor, cluster = self._compressor, self._cluster
        if isinstance(compressor, Int8) and self._replicas == 1 and self.shards > 1:
            portions = cluster.ranks_per_node if cluster.nodes > 1 else 1
            self._residuals += 2 * parameter.numel() / portions * Part.of(parameter.shape, values, dtype).is_quantised
        elif not isinstance(compressor, Cast):
            compressor = None
        self._add(self.reduction, _as_sent(compressor, parameter, values, dtype), self.shards)

    def _add_average(self, parameter: Tensor, values: int, dtype: torch.dtype, ranks: int, stride: int) -> None:
        """An all-reduce between `ranks` that are `stride` apart."""
        if ranks == 1 or not parameter.requires_grad:
            return
        size = _as_sent(self._compressor, parameter, values, dtype)
        if size < values * dtype.itemsize:
            self._residuals += values * {Int8: 2, PowerSGD: 8}.get(type(self._compressor), 0)  # type: ignore[arg-type]
        self._add(self.reduction, 2 * size / ranks, ranks, stride)

    def _add(self, traffic: Traffic, piece: float, ranks: int, stride: int = 1, copied: float = 0) -> None:
        """A collective in which each of `ranks` has a piece for every other. A node sends each byte once."""
        per_node = self._cluster.ranks_per_node
        nodes = min(ranks, -(-ranks * stride // per_node))
        traffic.sent += piece * (ranks - 1)
        traffic.between_nodes += piece * ranks * (nodes - 1) / nodes * min(stride, per_node)
        traffic.copied += copied

    def _bare_trace(self) -> Trace:
        paths = [path for path in self._units if path]
        arrivals: dict[str, list[Segment]] = {path: [] for path in self._units}
        for name, (path, _) in self._homes.items():
            arrivals[path].append(Segment(Event.GRADIENT, name))
        forward = [Segment(event, path) for path in paths for event in (Event.FORWARD, Event.LEAVE)]
        backward = [
            each for path in ("", *paths[::-1]) for each in (Segment(Event.BACKWARD, path), *arrivals.get(path, ()))
        ]
        return [Segment(Event.FORWARD, ""), *forward, *backward]

    def _largest_inner(self) -> int:
        return max((unit.gathered for path, unit in self._units.items() if path), default=0)

    def _habits(self) -> Habits:
        options, cluster = self._options, self._cluster
        message = self._largest_inner() if self.shards > 1 else 0
        gloo_copies = cluster.is_native and not cluster.is_accelerated  # it copies what it is given
        prefetches = self._is_networked if options.forward_prefetch is None else options.forward_prefetch

        in_flight = 1.0  # FSDP2's packed buffer
        in_forward = in_backward = 1
        if gloo_copies:
            in_flight += 1
            in_forward += 1
            in_backward += 1
        if self._is_networked:  # several units wait for the link
            in_flight += 2
            in_backward += 1
        if options.compression is not None:
            in_flight += 0.5
        if prefetches:
            in_forward += 2

        keeps_buffers = self._shares_memory or self._is_networked
        starts_without_gradients = self._accumulation == 1 or self.holds_gradients
        return Habits(
            reshards=self._reshards,
            kept_share=1 / self._secondary if self._reshards and self._secondary < self.shards else 0,
            keeps_memory=keeps_buffers,
            is_mixed=self._is_mixed,
            holds_gradients=self.holds_gradients,
            frees_shards=starts_without_gradients and not (keeps_buffers or self._is_offloaded),
            in_flight=in_flight,
            ahead_in_forward=message * in_forward,
            ahead_in_backward=message * in_backward if self._reshards else 0,
        )


def _as_sent(compressor: Compressor | None, parameter: Tensor, values: int, dtype: torch.dtype) -> int:
    """The bytes for so many values of a parameter. A compressor of the user's own counts as none."""
    if isinstance(compressor, Int8):
        return Slot(Part.of(parameter.shape, values, dtype), 0).end
    if isinstance(compressor, Cast):
        return values * min(dtype.itemsize, 2)
    if isinstance(compressor, PowerSGD) and parameter.ndim > 1 and (columns := math.prod(parameter.shape[1:])):
        factors = compressor.rank * (values // columns + columns)
        if factors * compressor.min_compression <= values:
            return factors * (2 if compressor.factor_dtype else 4)
    return values * dtype.itemsize
