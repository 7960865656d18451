"""Methods of torch and of other libraries that would go wrong on shards."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.full_params import apply_to_whole
from lightning_lockstep.sharding.plain import add_method
from lightning_lockstep.sharding.tensors.gathering import source_of, whole_on_cpu


def keep_working(module: nn.Module) -> None:
    """For a module with sharded parameters in it."""
    add_method(module, "apply", apply_to_whole)
    if hasattr(type(module), "save_pretrained"):
        add_method(module, "save_pretrained", _save_whole, module.save_pretrained)
    if type(module).forward is nn.TransformerEncoder.forward:
        add_method(module, "forward", _encode_as_with_whole_weights, module.forward)


@torch.no_grad()  # PEFT runs its prompt encoder
def _save_whole(module: nn.Module, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Each weight is asked for as one rank alone may, so it does not matter which ranks call this."""
    wholes: dict[object, Tensor] = {}  # a tied weight must stay one tensor
    unsaved = _frozen_base_of_adapters(module)

    def make_whole(_: nn.Module, state: dict[str, Any], *rest: Any) -> None:
        for name, value in state.items():
            if isinstance(value, DTensor) and not ((source := source_of(value)) and id(source.parameter) in unsaved):
                key = source or id(value)
                state[name] = wholes[key] = wholes[key] if key in wholes else whole_on_cpu(value).detach()

    if (given := kwargs.get("state_dict")) is not None:
        make_whole(module, state := dict(given))
        kwargs["state_dict"] = state
    with module.register_state_dict_post_hook(make_whole):
        return save(*args, **kwargs)


def _frozen_base_of_adapters(module: Any) -> set[int]:
    """PEFT takes the whole state dict, and saves only adapters, biases and perhaps the embeddings."""
    if not any(cls.__name__ == "PeftModel" for cls in type(module).__mro__):
        return set()
    ends = (getattr(module, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    embeddings = {id(parameter) for layer in ends if layer is not None for parameter in layer.parameters()}
    return {
        id(parameter)
        for name, parameter in module.named_parameters()
        if parameter.ndim > 1 and not parameter.requires_grad and module.peft_config.keys().isdisjoint(name.split("."))
    } - embeddings


def _encode_as_with_whole_weights(encoder: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In evaluation torch leaves zeros at padded places, unless the first layer's weights are of a tensor subclass."""
    if encoder.layers[0].training or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with contextlib.ExitStack() as choosing:
        choosing.enter_context(torch_compat.without_subclass_hooks())
        with encoder.layers[0].register_forward_pre_hook(lambda *_: choosing.close(), prepend=True):
            return forward(*args, **kwargs)
