"""Whole parameters, for as long as some code needs them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import TensorLayout, has_sharded_parameters, own_part
from lightning_lockstep.replication.state import broadcast_tensors
from lightning_lockstep.sharding.running.unit import Unit, outside_inner_units, unit_of
from lightning_lockstep.sharding.tensors.gathering import service_of
from lightning_lockstep.sharding.tensors.identity import users_attributes, whole_class
from lightning_lockstep.sharding.tensors.whole import gather_whole
from lightning_lockstep.torch_compat import local_tensor


@dataclass
class _Summoned:
    """A parameter, and the layers that hold it with its name in each."""

    original: nn.Parameter
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    def put(self, parameter: nn.Parameter) -> None:
        for module, name in self.places:
            setattr(module, name, parameter)

    def current(self) -> Tensor:
        tensor: Tensor = getattr(*self.places[0])
        return tensor

    def describe(self) -> str:
        layer, name = self.places[0]
        return f"{type(layer).__name__}.{name}"


@contextlib.contextmanager
def summon_full_params(
    module: nn.Module, *, writeback: bool = True, rank0_only: bool = False, offload_to_cpu: bool = False
) -> Iterator[None]:
    """Give a sharded module plain, whole parameters in full precision. Every rank must enter.

    Args:
        writeback: Keep edits. Each rank keeps those to its own rows, and replicas follow the first.
        rank0_only: Only rank 0 gets whole parameters; the others keep their shards.
        offload_to_cpu: Put the whole parameters on CPU.
    """
    if rank0_only and writeback:
        raise ValueError("rank0_only=True with writeback=True is not supported. Pass writeback=False.")
    if not has_sharded_parameters(module) and not any(map(unit_of, module.modules())):
        yield
        return
    keeps = not rank0_only or ParallelContext.current().dims.model.rank == 0
    write = _write_own_rows if writeback else None
    device = torch.device("cpu") if offload_to_cpu else None
    with _summon(module, list(module.modules()), write, keeps, device):
        yield


def apply_to_whole(module: nn.Module, fn: Callable[[nn.Module], None]) -> nn.Module:
    """Do `module.apply`, with one unit whole at a time. Rank 0's results count, as seeds may differ."""
    # An initialiser may test `type(layer) is Block`.
    with whole_own_parameters(module), torch_compat.in_original_class(module):
        return type(module).apply(module, fn)


def whole_own_parameters(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Summon the parameters that `module` holds outside its inner units."""
    layers = list(outside_inner_units(module))
    if not any(has_sharded_parameters(layer, recurse=False) for layer in layers):
        return contextlib.nullcontext()
    return _summon(module, layers, _write_first_ranks_values)


@contextlib.contextmanager
def _summon(
    module: nn.Module,
    layers: list[nn.Module],
    write: Callable[[ParallelContext, Tensor, Tensor], None] | None,
    keeps: bool = True,
    device: torch.device | None = None,
) -> Iterator[None]:
    """Put whole parameters on `layers`, and afterwards put the originals back.

    `write` carries edits over to an original. A rank for which `keeps` is false only helps the others to gather.
    """
    context = ParallelContext.current()
    context.control.sync(f"summoning the parameters of {type(module).__name__}")
    with contextlib.ExitStack() as stack:
        for unit in _units_of(layers):
            stack.enter_context(unit.summoned(changes_shards=write is not None))
        summoned = _parameters_of(layers)
        for each in summoned:
            stack.callback(each.put, each.original)
            with torch.inference_mode(False):
                original = each.original
                whole = gather_whole(original)
                if keeps:
                    parameter = _stand_in(original, whole.to(device))
                    each.put(parameter)
                    service = service_of(original)
                    if service is not None:
                        service.summoned = parameter
                        stack.callback(setattr, service, "summoned", None)
        yield
        if keeps and any(each.current().grad is not None for each in summoned):
            raise RuntimeError("Gradients of summoned parameters would be lost. Call backward outside the context.")
        if write is not None:
            context.control.sync(f"writing back the parameters of {type(module).__name__}")
            for each in summoned:
                edited = each.current()
                if edited.shape != each.original.shape:
                    name = each.describe()
                    raise RuntimeError(f"{name} cannot change its shape once it is sharded. Resize it before set-up.")
                write(context, each.original, edited.detach().to(each.original.device))
                each.original.requires_grad_(edited.requires_grad)


def _stand_in(original: Tensor, whole: Tensor) -> nn.Parameter:
    """Make a whole parameter with the attributes and the class that the user gave `original`."""
    parameter = nn.Parameter(whole, original.requires_grad)
    vars(parameter).update(users_attributes(original) | vars(parameter))
    if type(parameter) is nn.Parameter:
        parameter.__class__ = whole_class(original)
    return parameter


def _units_of(layers: list[nn.Module]) -> list[Unit]:
    """The units among `layers`, and those around them."""
    services = (service_of(p) for layer in layers for p in layer.parameters(recurse=False))
    units = [*map(unit_of, layers), *(service.unit for service in services if service is not None)]
    return [unit for unit in dict.fromkeys(units) if unit is not None]


def _parameters_of(layers: Iterable[nn.Module]) -> list[_Summoned]:
    found: dict[int, _Summoned] = {}
    for layer in layers:
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            found.setdefault(id(parameter), _Summoned(parameter)).places.append((layer, name))
    return list(found.values())


def _write_first_ranks_values(context: ParallelContext, original: Tensor, whole: Tensor) -> None:
    broadcast_tensors([whole], context.group(context.dims.model, whole.device))
    local_tensor(original).data.copy_(own_part(original, whole))


def _write_own_rows(context: ParallelContext, original: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of `whole` into `original`. Of ranks that hold the same part, the first one's counts."""
    layout = TensorLayout.of(original)
    local_tensor(original).data.copy_(layout.own_part(whole))
    if layout.parts < context.dims.model.size:  # the first rank's gather has the first holder's values of each part
        _write_first_ranks_values(context, original, gather_whole(original))
