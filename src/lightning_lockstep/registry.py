"""Which strategies Lightning's names stand for."""

from typing import Any

from lightning_lockstep import fabric, lightning_fabric, pytorch, pytorch_lightning
from lightning_lockstep.adapters.lightning_compat.patches import Patches
from lightning_lockstep.adapters.lightning_compat.setup import allow_fsdp_names_on_cpu, strategy_registry

_BINDINGS: tuple[Any, ...] = (pytorch, fabric, pytorch_lightning, lightning_fabric)

_takeover: Patches | None = None


def add_own_names() -> None:
    for binding in _BINDINGS:
        registry = strategy_registry(binding.DDPStrategy.namespace)
        registry.register("lockstep_ddp", binding.DDPStrategy, "lightning-lockstep's DDP", override=True)
        registry.register("lockstep_fsdp", binding.FSDPStrategy, "lightning-lockstep's FSDP", override=True)


def register() -> None:
    """Make "ddp", "fsdp" and their relatives mean our strategies. So does "auto", on several devices."""
    global _takeover
    if _takeover is not None:
        return
    _takeover = Patches()
    for binding in _BINDINGS:
        namespace = binding.DDPStrategy.namespace
        registry = strategy_registry(namespace)
        _takeover.callback(_restore, registry, _take_names(registry, binding))
        allow_fsdp_names_on_cpu(namespace, _takeover)


def unregister() -> None:
    """Give the names back to Lightning."""
    global _takeover
    if _takeover is not None:
        _takeover.close()
    _takeover = None


def _take_names(registry: Any, binding: Any) -> dict[str, Any]:
    """Returns the entries that were there before, or None for a name that was not."""
    ours: dict[str, tuple[type, dict[str, Any]]] = {
        name: (binding.DDPStrategy, entry["init_params"])
        for name, entry in registry.items()
        if name.startswith("ddp") and entry["strategy"] in binding.DDPStrategy.__bases__
    }
    ours["fsdp"] = (binding.FSDPStrategy, {})
    ours["fsdp_cpu_offload"] = (binding.FSDPStrategy, {"cpu_offload": True})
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
