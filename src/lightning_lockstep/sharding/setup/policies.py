"""Which modules a wrap policy picks, and which we pick when there is none."""

import inspect
import pkgutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

from torch import nn
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy

from lightning_lockstep import torch_compat

Policy: TypeAlias = Collection[type[nn.Module] | str] | Callable[..., bool] | ModuleWrapPolicy | CustomPolicy | int

# A smaller layer is not worth collectives of its own.
_LARGE_LAYER = 2**18


def checked_policy(option: str, policy: Any) -> Any:
    """A dotted name, as a configuration file gives it, stands for the policy that it imports."""
    if option == "activation_checkpointing_policy" and str(policy).strip().isdecimal():
        return int(policy)
    if isinstance(policy, str) and "." in policy:
        policy = pkgutil.resolve_name(policy)
    if isinstance(policy, set | frozenset | list | tuple):
        valid = all(isinstance(entry, str) or _is_module_class(entry) for entry in policy)
    else:
        valid = (
            policy is None or isinstance(policy, CustomPolicy) or (callable(policy) and not isinstance(policy, type))
        )
    if not valid:
        raise TypeError(
            f"{option}={policy!r} must be a set of module classes or their names, such as {{Block}}, "
            "a callable, or one of torch's policies."
        )
    return policy


def apply_policy(option: str, policy: Policy, root: nn.Module) -> list[nn.Module]:
    """The picked modules, in the model's order. An empty set picks none; any other policy must pick some."""
    if isinstance(policy, int):
        if policy > len(blocks := repeated_blocks(root)):
            raise ValueError(f"{option}={policy} counts repeated blocks, and the model has only {len(blocks)}.")
        return blocks[:policy]
    if isinstance(policy, Collection):
        picked = {module for module in root.modules() if any(_is_a(module, entry) for entry in policy)}
    elif (overrides := torch_compat.run_wrap_policy(policy, root)) is not None:
        if any(overrides.values()):
            raise ValueError(
                f"{option} returns settings for single modules, which is not supported. Return True or False, and "
                "call lockstep.shard on the modules that need settings of their own before the model is set up."
            )
        picked = set(overrides)
    else:
        assert callable(policy)
        picked = set()
        _ask_callable(_with_torchs_signature(policy), root, picked)
    modules = [module for module in root.modules() if module in picked and (module is root or has_forward(module))]
    if not modules and (policy or not isinstance(policy, Collection)):
        classes = Counter(type(module).__name__ for module in root.modules() if numel(module) and has_forward(module))
        raise ValueError(
            f"{option}={policy!r} matches no module that has a forward method. Leave it out, or name some of the "
            f"model's classes: {', '.join(f'{name} ({count})' for name, count in classes.most_common(8))}."
        )
    return modules


def repeated_blocks(root: nn.Module) -> list[nn.Module]:
    """The outermost modules whose class recurs in the model's lists and sequences."""
    listed = Counter(type(child) for module in root.modules() if _is_sequence(module) for child in module.children())

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            inner = list(search(child))
            worthwhile = numel(child) >= (1 if list(child.children()) else _LARGE_LAYER)
            repeats = _is_sequence(parent) and listed[type(child)] > 1 and has_forward(child) and worthwhile
            # A stage that only strings blocks together is no block itself.
            yield from [child] if repeats and not (inner and _is_sequence(child)) else inner

    return list(dict.fromkeys(search(root)))


def outermost_callables(root: nn.Module) -> Iterator[nn.Module]:
    for child in root.children():
        yield from [child] if has_forward(child) else outermost_callables(child)


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def numel(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_sequence(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _is_module_class(entry: object) -> bool:
    return isinstance(entry, type) and issubclass(entry, nn.Module)


def _is_a(module: nn.Module, entry: type[nn.Module] | str) -> bool:
    classes = list(type(module).__mro__)
    if isinstance(module, nn.SyncBatchNorm):  # sync_batchnorm has replaced the class that the user knows
        classes += [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d]
    return entry.rpartition(".")[2] in [cls.__name__ for cls in classes] if isinstance(entry, str) else entry in classes


def _with_torchs_signature(policy: Callable[..., bool]) -> Callable[..., bool]:
    try:
        inspect.signature(policy).bind_partial(recurse=True)
    except TypeError:
        return lambda module, recurse, nonwrapped_numel: recurse or policy(module)
    return policy


def _ask_callable(policy: Callable[..., bool], module: nn.Module, picked: set[nn.Module]) -> int:
    """Children first, each told how many parameters are not in a unit yet. Returns how many are in one now."""
    total = numel(module)
    if not policy(module=module, recurse=True, nonwrapped_numel=total):
        return 0
    taken = sum(_ask_callable(policy, child, picked) for child in module.children())
    if policy(module=module, recurse=False, nonwrapped_numel=total - taken) and has_forward(module):
        picked.add(module)
        return total
    return taken
