"""What layers that tensor parallelism has split hold in place of their parameters.

Note [Slices]
A sliced parameter has the whole shape at rest, on a mesh of (layer, shard). FSDP2 gathers it over the shard axis alone,
so its copy is one rank's slice. Code that took that for the weight would go wrong in silence. So even while their unit
runs, the layers hold the sharded parameters, unless `SplitWeights` has been told otherwise.

A *partial* parameter is not sliced, but each rank's copy gets only a term of its gradient. It is hidden likewise, and
its unit sums the terms before it reduces them.
"""

import enum
import functools
from collections.abc import Iterable
from typing import cast

import torch
from torch import nn

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call, weak_replay
from lightning_lockstep.layout import TensorLayout, laid_out_like
from lightning_lockstep.replication.state import average_tensors
from lightning_lockstep.sharding.running.calls import UNITS_ADVICE
from lightning_lockstep.sharding.running.unit import UnitState
from lightning_lockstep.sharding.tensors.gathering import ParameterService, service_of
from lightning_lockstep.sharding.tensors.whole import gather_whole
from lightning_lockstep.torch_compat import local_tensor


class Form(enum.Enum):
    SHARDS = enum.auto()  # which gather themselves for each operation
    SLICES = enum.auto()
    WHOLE = enum.auto()  # plain copies, for a pass without gradients


def equalise_gradients(parameters: Iterable[nn.Parameter], context: ParallelContext) -> None:
    """Give the ranks that split layers the same bits in the gradients that each has computed in full.

    A GPU's kernels may add in any order, so the copies of those weights would drift apart. A CPU's do not.
    """
    if context.dims.layer.size == 1 or context.device.type == "cpu":
        return
    with torch_compat.without_subclass_hooks():
        gradients = [parameter.grad for parameter in parameters if not TensorLayout.of(parameter).differs_by_layer]
        dense = [local_tensor(gradient) for gradient in gradients if gradient is not None and not gradient.is_sparse]
    average_tensors(dense, context.group(context.dims.layer), context.device)


class SplitWeights:
    """The split parameters of some `layers` inside `module`. It is the service that gathers them whole."""

    def __init__(self, name: str, module: nn.Module, layers: Iterable[nn.Module]) -> None:
        self.number = -1  # `Control` gives it one
        self.form = Form.SHARDS
        self._name = name
        self._places: list[tuple[nn.Module, str, ParameterService]] = []
        for layer in layers:
            for key, parameter in layer.named_parameters(recurse=False):
                service = service_of(parameter)
                if service is not None and service in service.unit.weights.split:
                    self._places.append((layer, key, service))
                    service.unit.weights.stand_ins[layer, key] = functools.partial(self._shown, service)
        services = dict.fromkeys(service for _, _, service in self._places)
        self._sliced = [service for service in services if TensorLayout.of(service.parameter).is_sliced]
        self._units = list(dict.fromkeys(service.unit for service in services))
        inner = set(module.modules()) - {module}
        self._outer_units = [unit for unit in self._units if unit.modules[0] not in inner]
        self._model = self._units[0].model
        self.is_root = module is self._model.root
        # A checkpoint inside a block repeats a part of it without the block's own call.
        self._may_be_repeated = bool(inner)
        self._has_trained_on_slices = False
        self._wholes: dict[ParameterService, torch.Tensor] = {}
        self._call: Call | None = None

    @property
    def are_at_hand(self) -> bool:
        """Whether FSDP2 will have gathered the slices when the layers run."""
        is_gathered = all(unit.state is UnitState.COMPUTING for unit in self._outer_units)
        return is_gathered and not any(unit.is_summoned for unit in self._units)

    def hold(self, form: Form) -> None:
        """Have the layers hold their parameters in this form, until `release`."""
        if form is Form.WHOLE:
            self._announce()
            self._wholes = {service: self._gather(service) for service in self._sliced}
        else:
            self._has_trained_on_slices = form is Form.SLICES
        self.form = form
        self._show()

    def release(self) -> None:
        wholes, self._wholes = self._wholes, {}
        self.form = Form.SHARDS
        self._show()
        for service, whole in wholes.items():
            if torch_compat.write_count(whole) > 0:
                raise RuntimeError(
                    f"{service.name} was edited in a pass without gradients, where tensor parallelism has only a copy "
                    "of it. Edit it outside its block's forward method."
                )

    def serve(self) -> None:
        for service in self._sliced:
            self._gather(service)

    def _replay(self) -> bool:
        self.serve()
        return True

    def _announce(self) -> None:
        if self._call is None:
            name = f"gathering the slices of {self._name} without gradients"
            self._call = Call(name, self.number, alone=True, replay=weak_replay(self._replay))
        self._model.context.announce(self._call, UNITS_ADVICE)

    def _gather(self, service: ParameterService) -> nn.Parameter:
        """Gather a parameter in the dtype in which its unit computes."""
        parameter = service.parameter
        with torch_compat.without_subclass_hooks(), torch.inference_mode(False), torch.no_grad():
            shard = local_tensor(parameter)
            whole = gather_whole(laid_out_like(parameter, shard.to(service.unit.fsdp.policy.param_dtype)))
            return nn.Parameter(whole.data, parameter.requires_grad)

    def _show(self) -> None:
        for layer, key, service in self._places:
            if service.unit.state is UnitState.COMPUTING:
                torch_compat.set_parameter(layer, key, self._shown(service))

    def _shown(self, service: ParameterService) -> nn.Parameter:
        is_repeated = self._may_be_repeated and self._has_trained_on_slices and torch_compat.in_backward()
        is_hidden = self.form is Form.SHARDS and not is_repeated
        return cast(nn.Parameter, service.parameter if is_hidden else self._wholes.get(service, service.copy))
