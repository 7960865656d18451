"""Methods of torch and of other libraries that would go wrong on shards."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import has_sharded_parameters, is_sharded
from lightning_lockstep.sharding.full_params import apply_to_whole
from lightning_lockstep.sharding.plain import add_method
from lightning_lockstep.sharding.running.references import as_seen_by_user, attributes_leading_to, showing_parameters
from lightning_lockstep.sharding.running.unit import outside_inner_units
from lightning_lockstep.sharding.tensors.gathering import source_of, whole_on_cpu


def adapt_methods(module: nn.Module) -> None:
    """Replace those methods of a module with sharded parameters that need whole ones."""
    add_method(module, "apply", apply_to_whole)
    if has_sharded_parameters(module, recurse=False):
        add_method(module, torch_compat.SAVE_OWN_STATE, _save_own_state)
        add_method(module, torch_compat.LOAD_OWN_STATE, _load_own_state)
    if hasattr(type(module), "save_pretrained"):
        add_method(module, "save_pretrained", _save_whole, module.save_pretrained)
    if type(module).forward is nn.TransformerEncoder.forward:
        add_method(module, "forward", _encode_as_with_whole_weights, module.forward)


def list_real_parameters(root: nn.Module) -> None:
    """Make `parameters()` yield the parameters themselves inside a step too, where the root's layers hold copies."""
    for layer in filter(has_sharded_parameters, outside_inner_units(root)):
        add_method(layer, "named_parameters", _named_parameters)


def _named_parameters(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    for name, held in type(layer).named_parameters(layer, *args, **kwargs):
        parameter = as_seen_by_user(held)
        if parameter is held:
            yield name, held
            continue
        with attributes_leading_to(parameter):
            yield name, parameter


def _save_own_state(layer: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    with showing_parameters(layer):
        getattr(type(layer), torch_compat.SAVE_OWN_STATE)(layer, *args, **kwargs)


def _load_own_state(layer: nn.Module, state: object, prefix: str, metadata: dict[str, Any], /, *args: Any) -> None:
    """Load into the shards, also with `assign=True`, which would replace them."""
    with showing_parameters(layer):
        if has_sharded_parameters(layer, recurse=False):
            metadata = torch_compat.without_assigning(metadata)
        getattr(type(layer), torch_compat.LOAD_OWN_STATE)(layer, state, prefix, metadata, *args)


@torch.no_grad()  # PEFT runs its prompt encoder
def _save_whole(module: nn.Module, save: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Run `save_pretrained` with whole weights. It gathers as one rank alone may, so any ranks may call it."""
    wholes: dict[object, Tensor] = {}  # a tied weight must stay one tensor
    unsaved = _frozen_base_of_adapters(module)

    def make_whole(_: nn.Module, state: dict[str, object], *rest: object) -> None:
        for name, value in state.items():
            if not is_sharded(value):
                continue
            source = source_of(value)
            if source is not None and id(source.parameter) in unsaved:
                continue
            key = source or id(value)
            if key not in wholes:
                wholes[key] = whole_on_cpu(value).detach()
            state[name] = wholes[key]

    if kwargs.get("state_dict") is not None:
        kwargs["state_dict"] = dict(kwargs["state_dict"])
        make_whole(module, kwargs["state_dict"])
    with module.register_state_dict_post_hook(make_whole):
        return save(*args, **kwargs)


def _frozen_base_of_adapters(module: Any) -> set[int]:
    """The ids of the parameters that a model of PEFT's will not save, and that need not be gathered.

    PEFT takes the whole state dict, and saves only adapters, biases and perhaps the embeddings.
    """
    if not any(cls.__name__ == "PeftModel" for cls in type(module).__mro__):
        return set()
    ends = (getattr(module, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    embeddings = {id(parameter) for layer in ends if layer is not None for parameter in layer.parameters()}
    frozen = set()
    for name, parameter in module.named_parameters():
        is_of_adapter = not module.peft_config.keys().isdisjoint(name.split("."))
        if parameter.ndim > 1 and not parameter.requires_grad and not is_of_adapter:
            frozen.add(id(parameter))
    return frozen - embeddings


def _encode_as_with_whole_weights(
    encoder: nn.TransformerEncoder, forward: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    """Run torch's encoder, and hide from it that the weights are shards while it chooses its fast path.

    In evaluation torch leaves zeros at padded places, unless the first layer's weights are of a tensor subclass.
    """
    if encoder.layers[0].training or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with contextlib.ExitStack() as choosing:
        choosing.enter_context(torch_compat.without_subclass_hooks())
        with encoder.layers[0].register_forward_pre_hook(lambda *_: choosing.close(), prepend=True):
            return forward(*args, **kwargs)
