"""Which parameters are sharded together, and which stay whole. Planning touches no tensor and no other rank."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torchmetrics import Metric

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.setup.options import ShardingOptions
from lightning_lockstep.sharding.setup.policies import apply_policy, outermost_callables, repeated_blocks
from lightning_lockstep.sharding.setup.precision import Precision
from lightning_lockstep.sharding.setup.quantised import can_be_gathered


@dataclass(frozen=True)
class Plan:
    """`units` are the modules still to shard, inner ones first, each with the parameters that it will shard."""

    units: dict[nn.Module, list[nn.Parameter]]
    whole: set[nn.Parameter]
    merged: list[nn.Module]

    def describe(self, root: nn.Module) -> str:
        sizes: defaultdict[str, list[int]] = defaultdict(list)
        for module, parameters in self.units.items():
            sizes["root" if module is root else type(module).__name__].append(sum(p.numel() for p in parameters))
        parts = [f"{len(units)} x {name} ({sum(units):,} parameters)" for name, units in sizes.items()]
        if self.whole:
            parts.append(f"{sum(p.numel() for p in self.whole):,} parameters kept whole")
        if self.merged:
            parts.append(f"{len(self.merged)} modules left in their parent's unit because they share weights")
        return ", ".join(parts)


def plan_units(root: nn.Module, options: ShardingOptions, precision: Precision, split_root: bool = False) -> Plan:
    """`split_root` also makes units of the root's parts, for callers that never run the root itself."""
    existing = set(filter(torch_compat.is_fully_sharded, root.modules()))
    if options.auto_wrap_policy is None:
        picked = repeated_blocks(root)
    else:
        picked = apply_policy("auto_wrap_policy", options.auto_wrap_policy, root)
    if split_root:
        picked += outermost_callables(root)
    finished = {inner for module in existing for inner in module.modules()}
    units = {root, *existing, *(module for module in picked if module not in finished)}
    merged = _merge_tied(root, units, keep={root, *existing})

    owned: defaultdict[nn.Module, dict[nn.Parameter, nn.Module]] = defaultdict(dict)
    for unit, layer, parameter in _parameters_by_unit(root, root, units):
        owned[unit][parameter] = layer
    in_existing = {p for module in existing for p in torch_compat.FsdpUnit(module).parameters}
    ignored = options.ignored_parameters(root) | _of_metrics_alone(root)
    sharded: dict[nn.Module, list[nn.Parameter]] = {}
    for unit in dict.fromkeys(_children_first(root)):
        if unit in units and unit not in existing:
            # FSDP2 gathers all of a unit in one precision.
            parameters = [
                parameter
                for parameter, layer in owned[unit].items()
                if _can_shard(layer, parameter)
                and can_be_gathered(parameter, precision.inner.param_dtype)
                and parameter not in ignored
                and (layer is unit or not precision.spares(layer))
            ]
            if parameters or unit is root:
                sharded[unit] = _of_one_trainable_dtype(parameters)
    whole = set(root.parameters()) - in_existing - {p for parameters in sharded.values() for p in parameters}
    return Plan(sharded, whole, merged)


def _can_shard(layer: nn.Module, parameter: nn.Parameter) -> bool:
    """Not a scalar, nor a table with sparse gradients or with rows that each rank renormalises for itself."""
    is_special = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.sparse or layer.max_norm is not None)
    is_integer = not (parameter.is_floating_point() or parameter.is_complex())
    return parameter.ndim > 0 and not is_special and (torch_compat.SHARDS_INTEGERS or not is_integer)


def _of_metrics_alone(root: nn.Module) -> set[nn.Parameter]:
    """Such as a perceptual metric's network. Lightning moves a logged metric to the CPU, where shards cannot go."""

    def outside_metrics(module: nn.Module) -> Iterator[nn.Parameter]:
        if not isinstance(module, Metric):
            yield from module.parameters(recurse=False)
            for child in module.children():
                yield from outside_metrics(child)

    return set(root.parameters()) - set(outside_metrics(root))


def _merge_tied(root: nn.Module, units: set[nn.Module], keep: set[nn.Module]) -> list[nn.Module]:
    """Take units out of `units` until no parameter is in two."""
    merged: list[nn.Module] = []
    while True:
        homes: defaultdict[nn.Parameter, set[nn.Module]] = defaultdict(set)
        for unit, _, parameter in _parameters_by_unit(root, root, units):
            homes[parameter].add(unit)
        torn = set()
        for sharers in (sharers for sharers in homes.values() if len(sharers) > 1):
            torn |= {unit for unit in sharers if not sharers <= set(unit.modules())}
        if not torn - keep:
            return merged
        merged += torn - keep
        units -= torn - keep


def _parameters_by_unit(
    module: nn.Module, unit: nn.Module, units: set[nn.Module]
) -> Iterator[tuple[nn.Module, nn.Module, nn.Parameter]]:
    unit = module if module in units else unit
    for parameter in module.parameters(recurse=False):
        yield unit, module, parameter
    for child in module.children():
        yield from _parameters_by_unit(child, unit, units)


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _of_one_trainable_dtype(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """A unit reduces its gradients in one buffer. The dtype with the most trainable values gets it."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    return [p for p in parameters if not p.requires_grad or p.dtype == sizes.most_common(1)[0][0]]
