"""Which strategies Lightning's names stand for."""

import importlib
from dataclasses import fields
from typing import Any

from lightning_lockstep import fabric, pytorch
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.setup.options import ShardingOptions, check_switches, refuse_unknown
from lightning_lockstep.strategies.contract import NAMESPACES
from lightning_lockstep.strategies.ddp import WRAPPER_OPTIONS, ReplicatedStrategy
from lightning_lockstep.strategies.fsdp import ShardedStrategy
from lightning_lockstep.strategies.lightning_classes import LightningClasses
from lightning_lockstep.strategies.lightning_compat import allow_fsdp_names_on_cpu, strategy_registry
from lightning_lockstep.strategies.older_packages import refuse_use, why_unusable
from lightning_lockstep.strategies.options import argument_names

_OLDER = (NAMESPACES["pytorch_lightning"], NAMESPACES["lightning_fabric"])
_UNUSABLE = [namespace for namespace in _OLDER if why_unusable(namespace)]
_BINDINGS: list[Any] = [pytorch, fabric]
_BINDINGS += [importlib.import_module(namespace.ours) for namespace in _OLDER if namespace not in _UNUSABLE]

_OWN_NAMES = ("lockstep_ddp", "lockstep_fsdp")
_SHARDING_OPTIONS = {*argument_names(ShardedStrategy.__init__), *(field.name for field in fields(ShardingOptions))}
# torch's DDP wrapper has a `mixed_precision` and a `device_mesh` too, of other kinds than people mean.
_DDP_OPTIONS = {*argument_names(ReplicatedStrategy.__init__), *(WRAPPER_OPTIONS - _SHARDING_OPTIONS)}

_takeover: Patches | None = None


def add_own_names() -> None:
    for binding in _BINDINGS:
        registry = strategy_registry(binding.DDPStrategy.namespace)
        for name, strategy in zip(_OWN_NAMES, (binding.DDPStrategy, binding.FSDPStrategy), strict=True):
            registry.register(name, strategy, f"lightning-lockstep's {name}", override=True)
    for namespace in _UNUSABLE:
        refuse_use(namespace, _OWN_NAMES, lambda: _takeover is not None)


def register(*, replace_classes: bool = False, **options: Any) -> None:
    """Make "ddp", "fsdp" and their relatives mean our strategies. So does "auto", on several devices.

    `options` become those names' defaults, each for the strategies that have it, in place of any earlier call's.
    With `replace_classes`, code that builds Lightning's own strategy class gets ours too. Without, it gets a warning.
    """
    global _takeover
    check_switches({"replace_classes": replace_classes})
    if _takeover is not None and not options and not replace_classes:
        return
    refuse_unknown(options, _DDP_OPTIONS | _SHARDING_OPTIONS)
    for_ddp = {name: value for name, value in options.items() if name in _DDP_OPTIONS}
    for_fsdp = {name: value for name, value in options.items() if name in _SHARDING_OPTIONS}
    # A mistake shows here, and not inside a framework. PowerSGD is none, as long as "fsdp" is not used.
    if options:
        pytorch.DDPStrategy(**for_ddp)
        pytorch.FSDPStrategy(**{name: value for name, value in for_fsdp.items() if name != "compression"})
    unregister()
    _takeover = Patches()
    for binding in _BINDINGS:
        namespace = binding.DDPStrategy.namespace
        registry = strategy_registry(namespace)
        _takeover.callback(_restore, registry, _take_names(registry, binding, for_ddp, for_fsdp))
        allow_fsdp_names_on_cpu(namespace, _takeover)
        defaults = {"DDPStrategy": for_ddp, "FSDPStrategy": for_fsdp}
        LightningClasses(binding, defaults, replace_classes).install(_takeover)


def unregister() -> None:
    """Give the names and the classes back to Lightning."""
    global _takeover
    if _takeover is not None:
        _takeover.close()
    _takeover = None


def _take_names(registry: Any, binding: Any, for_ddp: dict[str, Any], for_fsdp: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries that were there before, or None for a name that was not."""
    ours: dict[str, tuple[type, dict[str, Any]]] = {}
    for name, entry in registry.items():
        if name == "lockstep_ddp" or (name.startswith("ddp") and entry["strategy"] in binding.DDPStrategy.__bases__):
            in_name = {key: value for key, value in entry["init_params"].items() if value != "popen"}
            ours[name] = (binding.DDPStrategy, for_ddp | in_name)
    ours["fsdp"] = ours["lockstep_fsdp"] = (binding.FSDPStrategy, for_fsdp)
    ours["fsdp_cpu_offload"] = (binding.FSDPStrategy, for_fsdp | {"cpu_offload": True})
    before = {name: dict.get(registry, name) for name in ours}
    for name, (strategy, arguments) in ours.items():
        registry.register(name, strategy, f"lightning-lockstep's {name}", override=True, **arguments)
    return before


def _restore(registry: Any, entries: dict[str, Any]) -> None:
    for name, entry in entries.items():
        if entry is None:
            registry.pop(name, None)
        else:
            registry[name] = entry
