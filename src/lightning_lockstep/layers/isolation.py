"""Runs a block for a check: on copies of its weights, and without leaving a mark."""

import contextlib
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import TensorLayout, is_sharded
from lightning_lockstep.sharding.recomputation import saving_plainly
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.sharding.substitutes import with_tensors_replaced
from lightning_lockstep.sharding.tensors.gathering import on_demand, service_of
from lightning_lockstep.trees import Keys

# The tokens of a short batch.
SHORT = 23
# Rounding can send a token to another expert. A real fault shows with any values.
TRIES = 3
# What rounding may do to a sum over the tokens, in units of the dtype's precision.
ROUNDING_OF_A_SUM = 6
_LEAST_TOLERANCE = 1e-3
# A gradient this much smaller than the largest may be all rounding.
_NEGLIGIBLE = 1e-3


class Differs(Exception):
    """The parts do not give the whole's result."""


@contextlib.contextmanager
def isolated(block: nn.Module, device: torch.device, is_exact: bool) -> Iterator[None]:
    """Inside, the block is plain and whole, and has gradients of its own.

    With `is_exact` it computes in 32 bits, so that rounding hides no fault.
    """
    kind = device.type
    is_autocast = torch.is_autocast_enabled(kind) and not is_exact
    with contextlib.ExitStack() as stack:
        stack.enter_context(_keeping_random_states(device))
        stack.enter_context(with_tensors_replaced(block, partial(_substitute, is_exact=is_exact)))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(saving_plainly())
        stack.enter_context(torch.autocast(kind, torch.get_autocast_dtype(kind), is_autocast, cache_enabled=False))
        yield


def _substitute(tensor: Tensor, is_exact: bool) -> Tensor:
    if hasattr(tensor, "quant_state"):
        return tensor
    if TensorLayout.of(parameter_of(tensor)).is_sliced:
        tensor = parameter_of(tensor)
    values = tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
    if is_sharded(tensor):  # a split layer's, or of a unit inside the block
        service = service_of(tensor)
        with torch.no_grad():
            values = on_demand(tensor)
        dtype = None if service is None else service.unit.fsdp.policy.param_dtype
        values = values.to(dtype) if dtype is not None and values.is_floating_point() else values
    if is_exact:
        values = widened(values)
    if tensor.requires_grad and not values.any():  # it would hide the layers before it, until it has been trained
        values = torch.randn(values.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(values) / 8
    return values


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 2 else tensor


def stop_drawing(block: nn.Module) -> None:
    """Switch the block to evaluation, except for BatchNorm, which draws no random numbers."""
    for layer in block.modules():
        layer.training &= isinstance(layer, torch_compat.BatchNorm)


def gradients_of(
    outputs: Mapping[Keys, Tensor], probes: Mapping[Keys, Tensor], inputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The gradients of the `inputs`, given those of some outputs."""
    torch.autograd.backward([outputs[keys] for keys in probes], list(probes.values()))
    found = {name: each.grad for name, each in inputs.items() if each.grad is not None}
    for each in inputs.values():
        each.grad = None
    return found


def worst_error(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> tuple[str, float]:
    """The name of the tensor with the largest relative error, and that error."""
    sizes = {name: _root_mean_square(tensor) for name, tensor in expected.items()}
    floor = max(_NEGLIGIBLE * max(sizes.values(), default=0), torch.finfo().tiny)
    errors = {}
    for name in sorted(expected.keys() | found.keys()):
        one, other = (each[name] * 1.0 if name in each else torch.zeros(()) for each in (found, expected))
        errors[name] = _root_mean_square(one - other) / max(sizes.get(name, 0), floor)
    return max(errors.items(), key=lambda item: item[1], default=("", 0.0))


def tolerance(tensors: Iterable[Tensor], device: torch.device, roundings: int) -> float:
    """The relative error that so many roundings explain, in a computation with these tensors."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if device.type != "cpu":  # TF32 has as many digits
        dtypes.add(torch.float16)
    return max([_LEAST_TOLERANCE, *(roundings * torch.finfo(dtype).eps for dtype in dtypes)])


def norm(tensor: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    found: Tensor = torch.linalg.vector_norm(tensor, dim=axes, dtype=wide)
    return found


def _root_mean_square(tensor: Tensor) -> float:
    return float(norm(tensor)) / math.sqrt(max(tensor.numel(), 1))


def torchs_random_states(device: torch.device) -> list[Tensor]:
    of_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *of_device]


def has_drawn_since(states: list[Tensor], device: torch.device) -> bool:
    return not all(map(torch.equal, states, torchs_random_states(device)))


@contextlib.contextmanager
def _keeping_random_states(device: torch.device) -> Iterator[None]:
    of_python = random.getstate()
    of_host, *of_device = torchs_random_states(device)
    try:
        yield
    finally:
        random.setstate(of_python)
        torch.set_rng_state(of_host)
        for state in of_device:
            torch.get_device_module(device).set_rng_state(state, device)
