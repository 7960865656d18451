"""FSDP2's public calls, and the few private names that we need beside them. `contract.py` gives the reason for each."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.distributed import _composable_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

# torch 2.11 makes every shard trainable for a moment, which integers cannot be.
SHARDS_INTEGERS = torch.__version__ >= "2.13"
# The attributes that `fully_shard` puts on a module, and whether each is a mere flag.
_marks: dict[str, bool] = {}

# FSDP2 has the backend take the mean of these. It sums any others, and divides before and after against overflow.
AVERAGED_DTYPES = (torch.float32, torch.bfloat16)


def first_divisor(ranks: int) -> int:
    """What FSDP2 divides gradients by before it sums them over `ranks`: a power of two, near their square root."""
    divisor = 1
    while ranks % divisor == 0 and ranks > divisor**2:
        divisor *= 2
    return divisor


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to it. Its class does not tell, as we may have given it its own back."""
    return module in _composable_state._module_state_mapping


def forget_fully_sharded(module: nn.Module) -> None:
    _composable_state._module_state_mapping.pop(module, None)


class _Controls(FSDPModule):
    """The methods that `fully_shard` gives a module, whatever its class is now. They cannot recurse."""

    state: Any

    def _get_fsdp_state(self) -> Any:
        return self.state


class Switch:
    """One of FSDP2's settings. It is off for as long as anyone holds it off, and then is what it was before."""

    def __init__(self, read: Callable[[], bool], write: Callable[..., None]) -> None:
        self._read = read
        self._write = functools.partial(write, recurse=False)
        self._holders = 0
        self._was_on = False

    @property
    def is_on(self) -> bool:
        return self._read()

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        if self._holders == 0:
            self._was_on = self._read()
        if self._was_on:
            self._write(False)
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if self._holders == 0 and self._was_on:
                self._write(True)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Inside, it is as if nothing held it off."""
        holders, self._holders = self._holders, 0
        is_held_off = holders > 0 and self._was_on
        if is_held_off:
            self._write(True)
        try:
            yield
        finally:
            self._holders = holders
            if is_held_off:
                self._write(False)


class FsdpUnit:
    """What FSDP2 keeps for a module that `fully_shard` was applied to. Modules that were sharded as a list share it."""

    def __init__(self, module: nn.Module) -> None:
        state: Any = FSDPModule._get_fsdp_state(cast(FSDPModule, module))
        group = state._fsdp_param_group  # None for a unit without parameters
        controls: Any = object.__new__(_Controls)
        controls.state = state
        self.controls = controls
        self.key = id(state)
        self._state = state
        self._group = group
        self._params: list[Any] = group.fsdp_params if group else []
        self._our_prefetch: object = None

        self.reduces = Switch(lambda: bool(group and group.reduce_grads), controls.set_requires_gradient_sync)
        self.reshards_after_forward = Switch(
            lambda: bool(group and group._reshard_after_forward), controls.set_reshard_after_forward
        )
        self.reshards_after_backward = Switch(
            lambda: bool(group and group.reshard_after_backward), controls.set_reshard_after_backward
        )

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The sharded parameters, in the order in which the collectives lay them out."""
        return [param.sharded_param for param in self._params]

    @property
    def policy(self) -> MixedPrecisionPolicy:
        return cast(MixedPrecisionPolicy, self._state._mp_policy)

    def parameter_policies(self) -> list[MixedPrecisionPolicy]:
        return [param.mp_policy for param in self._params]

    @property
    def is_gathered(self) -> bool:
        return bool(self._group and self._group.is_unsharded)

    def is_reducing_node(self, node: Any) -> bool:
        """Whether this is an autograd node that FSDP2 has put on the unit's inputs, to reduce its gradients there."""
        return self._group is not None and any(value is self._group for value in getattr(node, "__dict__", {}).values())

    def start_as_root(self) -> None:
        self._state._lazy_init()

    def reshard(self) -> None:
        """Free the gathered weights, even in the middle of a forward pass that is to keep them."""
        self.controls.reshard()
        if self.is_gathered:
            self.controls.set_reshard_after_forward(True, recurse=False)
            self.controls.reshard()
            self.controls.set_reshard_after_forward(False, recurse=False)

    def prefetch_in_forward(self, units: Sequence["FsdpUnit"]) -> None:
        self.controls.set_modules_to_forward_prefetch([unit.controls for unit in units])

    def prefetch_in_backward(self, units: Sequence["FsdpUnit"]) -> None:
        """Choose what the unit's backward pass fetches ahead, unless someone else has."""
        chosen = self._state._states_to_backward_prefetch
        if chosen and chosen is not self._our_prefetch:
            return
        # An empty list would mean FSDP2's own order. The unit itself is gathered by then.
        self.controls.set_modules_to_backward_prefetch([unit.controls for unit in units or [self]])
        self._our_prefetch = self._state._states_to_backward_prefetch

    def begin_backward(self) -> None:
        """Do what FSDP2 does when a backward pass reaches the unit's output."""
        self._state._pre_backward(None)

    def reset_as_root(self) -> None:
        """Make all units leave a pass that was cut short. It may drop their gradients."""
        if hasattr(self.controls, "reset_iter_state"):
            self.controls.reset_iter_state()
        else:  # torch 2.11. The caller has switched the reductions off.
            self._state._root_post_backward_final_callback()


def learn_marks(mesh: DeviceMesh) -> None:
    """Find out which attributes `fully_shard` adds to a module, by applying it to an empty one."""
    if not _marks:
        probe = nn.Module()
        before = set(vars(probe))
        fully_shard(probe, mesh=mesh)
        _marks.update({name: value is True for name, value in vars(probe).items() if name not in before})


def is_mark(name: str) -> bool:
    return name in _marks


def remove_fsdp_flags(module: nn.Module) -> None:
    """Take FSDP2's flags off all layers, so that a library that looks for them does what it does on one device.

    Transformers would run the layers that LayerDrop skips, and make collectives of its own in `generate`. The compiler
    would not notice when an attribute of a layer changes.
    """
    flags = [name for name, is_flag in _marks.items() if is_flag]
    for inner in module.modules():
        for name in flags:
            vars(inner).pop(name, None)


def original_class(module: nn.Module) -> type[nn.Module]:
    return next(cls for cls in type(module).__mro__ if issubclass(cls, nn.Module) and not issubclass(cls, FSDPModule))


@contextlib.contextmanager
def in_original_class(module: nn.Module) -> Iterator[None]:
    kind = type(module)
    module.__class__ = original_class(module)
    try:
        yield
    finally:
        module.__class__ = kind


def keep_class_alike(module: nn.Module) -> None:
    """Give the subclass that `fully_shard` has made the name and the `forward` of the module's own class.

    Libraries save by that name. Transformers wraps `forward` anew for each subclass, and recomputes a layer only in the
    newest wrapper, so a `forward` that was compiled or wrapped before sharding would stop doing so.
    """
    subclass = type(module)
    for name in ("__name__", "__qualname__", "__module__"):
        setattr(subclass, name, getattr(original_class(module), name))
    if "forward" in vars(subclass):
        del subclass.forward
