"""Values for a model that was built on the meta device, without any rank holding all of it.

Note [Unwritten tensors]
What `__init__` computed on the meta device is lost. New storage starts as NaN (or, for integers, with its write count
noted), so that whatever neither a file nor an initialiser has filled is an error and not garbage.
"""

import inspect
import logging
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.replication.state import broadcast_tensors
from lightning_lockstep.sharding.full_params import whole_own_parameters
from lightning_lockstep.sharding.setup.pretrained import find_stored, read_stored
from lightning_lockstep.sharding.setup.replacements import named_tensors, note_replacement
from lightning_lockstep.torch_compat import local_tensor

log = logging.getLogger(__name__)


def allocate(
    root: nn.Module, names: set[str], device_for: Callable[[Tensor], torch.device], marked: bool = True
) -> None:
    """Give the named meta tensors storage. See Note [Unwritten tensors]."""
    made: dict[Tensor, Tensor] = {}
    for name, old in named_tensors(root).items():
        if name not in names or not old.is_meta:
            continue
        if old not in made:
            new = torch.empty_like(old.detach(), device=device_for(old))
            if marked:
                local_tensor(new).fill_(torch.nan if new.is_floating_point() else 0)
            made[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            note_replacement(old, made[old])
        owner, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(owner), attribute, made[old])


def initialise(
    root: nn.Module, context: ParallelContext, names: set[str], param_init_fn: Callable[[nn.Module], None] | None
) -> None:
    """Fill the freshly allocated tensors in `names` from files or by the model's initialisers. All others survive."""
    stored = context.control.together("finding pretrained weights", lambda: find_stored(root))
    tensors = named_tensors(root)
    from_file = {id(tensors[name]) for name in stored}
    missing = {name: tensors[name] for name in tensors if name in names and id(tensors[name]) not in from_file}
    if missing:
        real = {name: local_tensor(tensor).detach().clone() for name, tensor in tensors.items() if name not in names}
        counts = {name: torch_compat.write_count(tensor) for name, tensor in missing.items()}
        _run_initialisers(root, {id(tensor) for tensor in missing.values()}, param_init_fn)
        tensors = named_tensors(root)
        for name, values in real.items():
            local_tensor(tensors[name]).data.copy_(values)
        unwritten = [name for name, old in missing.items() if _is_unwritten(tensors[name], old, counts[name])]
        _refuse_unwritten(list(dict.fromkeys(chain(*context.control.sync("initialising a model", unwritten)))))
        for name in missing:
            if not isinstance(tensors[name], DTensor):
                broadcast_tensors([tensors[name]], context.group(context.dims.model, tensors[name].device))
    context.control.together("reading pretrained weights", lambda: read_stored(root, stored))


def _run_initialisers(root: nn.Module, missing: set[int], param_init_fn: Callable[[nn.Module], None] | None) -> None:
    """Layers reset themselves first, then `_init_weights` has its say: the order in which building a model does it."""
    wanting = {m for m in root.modules() if any(id(tensor) in missing for tensor in named_tensors(m).values())}
    owning = {m for m in wanting if any(id(t) in missing for t in (*m.parameters(False), *m.buffers(False)))}

    def visit(module: nn.Module, action: Callable[[nn.Module, list[nn.Module]], None], path: list[nn.Module]) -> None:
        if module in wanting:
            with whole_own_parameters(module), torch.no_grad():
                for child in module.children():
                    visit(child, action, [*path, module])
                action(module, [*path, module])

    if param_init_fn is not None:
        visit(root, lambda module, _: param_init_fn(module) if module in owning else None, [])
        return
    visit(root, _reset, [])
    if any(hasattr(type(module), "_init_weights") for module in wanting):
        visit(root, _init_weights, [])
    elif ParallelContext.current().speaks_for_all and not hasattr(type(root), "reset_parameters"):
        log.warning(
            "Weights on the meta device get their layers' default values. Initialisation that is written in __init__ "
            "does not reach them: put it into reset_parameters() or _init_weights(module)."
        )
    if any(hasattr(type(module), "reset_lora_parameters") for module in wanting):
        visit(root, _reset_adapters, [])


def _reset(module: nn.Module, path: list[nn.Module]) -> None:
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(type(module), name):
            getattr(module, name)()
            return


def _init_weights(module: nn.Module, path: list[nn.Module]) -> None:
    """The convention of Hugging Face and many others: a model's `_init_weights` is applied to each of its modules."""
    owner = next((outer for outer in reversed(path) if hasattr(type(outer), "_init_weights")), None)
    method = getattr(owner, "_init_weights", None)
    if method is not None and inspect.signature(method).parameters:
        method(module)
    elif method is not None and owner is module:
        method()


def _reset_adapters(module: Any, path: list[Any]) -> None:
    """PEFT's LoRA must start as no change at all, which its layers' own defaults would not be."""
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
        raise RuntimeError(
            f"Nothing gives values to {', '.join(lost[:5])}{' and others' * (len(lost) > 5)}, built on the meta "
            "device. Set them in their module's reset_parameters(), pass param_init_fn, call "
            "lockstep.load_pretrained, or create them on CPU."
        )
