"""Values for a model that was built on the meta device, without any rank holding all of it.

Note [Unwritten tensors]
What `__init__` computed on the meta device is lost. New storage starts as NaN (or, for integers, with its write count
noted), so that whatever neither a file nor an initialiser has filled is an error and not garbage.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.replication.state import broadcast_tensors
from lightning_lockstep.sharding.full_params import whole_own_parameters
from lightning_lockstep.sharding.setup.replacements import named_tensors
from lightning_lockstep.sharding.setup.streaming import NotedWeights
from lightning_lockstep.torch_compat import local_tensor

log = logging.getLogger(__name__)


# It gets the modules that lead from the root down to the one to initialise, which is the last.
_Initialiser = Callable[[list[nn.Module]], None]


def initialise(
    root: nn.Module, context: ParallelContext, names: Collection[str], param_init_fn: Callable[[nn.Module], None] | None
) -> None:
    """Fill the freshly allocated tensors in `names`, from files or by the model's initialisers. Every rank calls it.

    All other tensors keep their values.
    """
    pretrained = NotedWeights(root, context)
    tensors = named_tensors(root)
    from_file = {id(tensors[name]) for name in pretrained.names}
    missing = {name: tensor for name, tensor in tensors.items() if name in names and id(tensor) not in from_file}
    if missing:
        kept = {name: local_tensor(tensor).detach().clone() for name, tensor in tensors.items() if name not in names}
        counts = {name: torch_compat.write_count(tensor) for name, tensor in missing.items()}
        _run_initialisers(root, context, {id(tensor) for tensor in missing.values()}, param_init_fn)
        tensors = named_tensors(root)  # an initialiser may have assigned new ones
        for name, values in kept.items():
            local_tensor(tensors[name]).data.copy_(values)
        unwritten = [name for name, old in missing.items() if _is_unwritten(tensors[name], old, counts[name])]
        everyones = context.control.sync("initialising a model", unwritten)
        _refuse_unwritten(list(dict.fromkeys(chain(*everyones))))
        for name in missing:
            if not is_sharded(tensors[name]):
                broadcast_tensors([tensors[name]], context.group(context.dims.model, tensors[name].device))
    pretrained.read()


def _run_initialisers(
    root: nn.Module, context: ParallelContext, missing: set[int], param_init_fn: Callable[[nn.Module], None] | None
) -> None:
    """Initialise the modules that contain a tensor whose id is in `missing`, with one unit whole at a time.

    Layers reset themselves first, and then `_init_weights` runs: the order in which building a model does it.
    """

    def is_any_missing(tensors: Iterable[Tensor]) -> bool:
        return any(id(tensor) in missing for tensor in tensors)

    incomplete = {module for module in root.modules() if is_any_missing(named_tensors(module).values())}
    owners = {module for module in incomplete if is_any_missing([*module.parameters(False), *module.buffers(False)])}

    def visit(initialiser: _Initialiser, path: list[nn.Module]) -> None:
        module = path[-1]
        if module in incomplete:
            with whole_own_parameters(module), torch.no_grad():
                for child in module.children():
                    visit(initialiser, [*path, child])
                initialiser(path)

    if param_init_fn is not None:
        visit(lambda path: param_init_fn(path[-1]) if path[-1] in owners else None, [root])
        return
    visit(_reset, [root])
    if any(hasattr(type(module), "_init_weights") for module in incomplete):
        visit(_init_weights, [root])
    elif context.speaks_for_all and not hasattr(type(root), "reset_parameters"):
        log.warning(
            "Weights on the meta device get their layers' default values. Initialisation that is written in __init__ "
            "does not reach them: put it into reset_parameters() or _init_weights(module)."
        )
    if any(hasattr(type(module), "reset_lora_parameters") for module in incomplete):
        visit(_reset_adapters, [root])


def _reset(path: list[nn.Module]) -> None:
    module = path[-1]
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(module), name):
            getattr(module, name)()
            return


def _init_weights(path: list[nn.Module]) -> None:
    """Apply the nearest `_init_weights` around a module to it, as Hugging Face and many others do."""
    module = path[-1]
    owner = next((outer for outer in reversed(path) if hasattr(type(outer), "_init_weights")), None)
    method = getattr(owner, "_init_weights", None)
    if method is None:
        return
    if inspect.signature(method).parameters:
        method(module)
    elif owner is module:
        method()


def _reset_adapters(path: list[nn.Module]) -> None:
    """Make a LoRA layer of PEFT's start as no change at all, which its own layers' defaults would not be."""
    module: Any = path[-1]
    if not hasattr(type(module), "reset_lora_parameters"):
        return
    configs: Any = next((outer.peft_config for outer in path if hasattr(outer, "peft_config")), {})
    for adapter in (*module.lora_A, *module.lora_embedding_A):
        method = getattr(configs.get(adapter), "init_lora_weights", True)
        if method not in (True, False, "gaussian"):
            raise ValueError(f"init_lora_weights={method!r} needs the real weights. Build this model on CPU.")
        module.reset_lora_parameters(adapter, method)


def _is_unwritten(tensor: Tensor, allocated: Tensor, write_count: int) -> bool:
    if tensor.is_floating_point():
        return bool(local_tensor(tensor).isnan().any())
    return tensor is allocated and torch_compat.write_count(tensor) == write_count and tensor.numel() > 0


def _refuse_unwritten(lost: list[str]) -> None:
    if lost:
        others = " and others" if len(lost) > 5 else ""
        raise RuntimeError(
            f"Nothing gives values to {', '.join(lost[:5])}{others}, built on the meta "
            "device. Set them in their module's reset_parameters(), pass param_init_fn, call "
            "lockstep.load_pretrained, or create them on CPU."
        )
