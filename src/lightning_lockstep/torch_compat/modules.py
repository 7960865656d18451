"""The private tables in which a module keeps its parameters and hooks."""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_lockstep.torch_compat.fsdp import is_mark

Hook = Callable[..., Any]

# The methods by which one layer writes its own tensors to a state dict, and reads them from one.
SAVE_OWN_STATE = "_save_to_state_dict"
LOAD_OWN_STATE = "_load_from_state_dict"

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_HOOK_OPTIONS = {
    "_forward_pre_hooks_with_kwargs": "_forward_pre_hooks",
    "_forward_hooks_with_kwargs": "_forward_hooks",
    "_forward_hooks_always_called": "_forward_hooks",
}


class ForwardHooks(NamedTuple):
    before: Hook
    after: Hook


def own_parameters(layer: nn.Module) -> dict[str, nn.Parameter | None]:
    return layer._parameters


def held_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """`named_parameters`, whatever the module has put in that method's place."""
    return nn.Module.named_parameters(module)


def forward_pre_hooks(module: nn.Module) -> Iterable[Hook]:
    return module._forward_pre_hooks.values()


def set_parameter(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """`setattr`, without its checks where the class has not overridden it."""
    if type(layer).__setattr__ is nn.Module.__setattr__:
        layer._parameters[name] = parameter
    else:
        setattr(layer, name, parameter)


def take_place_of_fsdps_hooks(module: nn.Module, before: Hook, after: Hook) -> ForwardHooks:
    """Put two hooks where FSDP2's forward hooks were, and return those. `after` also runs when the pass raises."""
    (before_key,) = _keys_of_fsdps(module._forward_pre_hooks)
    (after_key,) = _keys_of_fsdps(module._forward_hooks)
    fsdps = ForwardHooks(module._forward_pre_hooks[before_key], module._forward_hooks[after_key])
    module._forward_pre_hooks[before_key] = before
    module._forward_hooks[after_key] = after
    module._forward_hooks_always_called[after_key] = True
    return fsdps


def let_fsdp_adopt_parameters(layers: Iterable[nn.Module]) -> None:
    """Make FSDP2 take over the DTensors that are on the modules now, as it does after `load_state_dict`."""
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)  # with it, FSDP2 refuses another object
    try:
        for layer in layers:
            hooks = layer._load_state_dict_post_hooks
            for key in _keys_of_fsdps(hooks):
                hooks[key](layer, None)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)


def remove_fsdps_state_hooks(layers: Iterable[nn.Module]) -> None:
    """Keep FSDP2 from freeing gathered weights when a state dict is taken or loaded, which one rank may do alone."""
    for layer in layers:
        for hooks in (layer._state_dict_pre_hooks, layer._load_state_dict_pre_hooks, layer._load_state_dict_post_hooks):
            for key in _keys_of_fsdps(hooks):
                del hooks[key]


def without_assigning(metadata: dict[str, Any]) -> dict[str, Any]:
    """A layer's metadata for `load_state_dict`, as it is without `assign=True`."""
    return {key: value for key, value in metadata.items() if key != "assign_to_params_buffers"}


@contextlib.contextmanager
def loading_unseen_by_fsdp(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, FSDP2 does not take over what `load_state_dict` finds on these layers."""
    tables = [layer._load_state_dict_post_hooks for layer in layers]
    taken = [(hooks, key, hooks.pop(key)) for hooks in tables for key in _keys_of_fsdps(hooks)]
    try:
        yield
    finally:
        for hooks, key, hook in taken:
            hooks[key] = hook


def attributes_without_fsdp(module: nn.Module, is_ours: Callable[[Any], bool]) -> dict[str, Any]:
    """The module's `__dict__` without FSDP2's state and hooks, and without the values and hooks that are ours."""

    def is_foreign(value: Any) -> bool:
        return _is_fsdps(value) or is_ours(value)

    attributes = {name: value for name, value in vars(module).items() if not (is_mark(name) or is_foreign(value))}
    for name in _HOOKS:
        attributes[name] = OrderedDict((key, hook) for key, hook in attributes[name].items() if not is_foreign(hook))
    for name, hooks in _HOOK_OPTIONS.items():
        attributes[name] = OrderedDict(item for item in attributes[name].items() if item[0] in attributes[hooks])
    return attributes


def _keys_of_fsdps(hooks: dict[int, Hook]) -> list[int]:
    return [key for key, hook in hooks.items() if _is_fsdps(hook)]


def _is_fsdps(value: Any) -> bool:
    function = value.hook if isinstance(value, nn.modules.module._WrappedHook) else value
    return inspect.isroutine(function) and str(function.__module__).startswith("torch.distributed.fsdp")
