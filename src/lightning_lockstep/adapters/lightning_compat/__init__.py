"""Every private name of Lightning that we touch. `contract.py` lists them, and each strategy checks them."""

from lightning_lockstep.adapters.lightning_compat.contract import NAMESPACES, Namespace, check_contract
from lightning_lockstep.adapters.lightning_compat.loops import guard_loops
from lightning_lockstep.adapters.lightning_compat.metrics import guard_metrics
from lightning_lockstep.adapters.lightning_compat.patches import Patches
from lightning_lockstep.adapters.lightning_compat.setup import (
    allow_fsdp_names_on_cpu,
    call_as_forward,
    layer_sync,
    model_already_set_up,
    model_stays_in_place,
    set_device,
    set_device_mesh,
    strategy_registry,
)

__all__ = [
    "NAMESPACES",
    "Namespace",
    "Patches",
    "allow_fsdp_names_on_cpu",
    "call_as_forward",
    "check_contract",
    "guard_loops",
    "guard_metrics",
    "layer_sync",
    "model_already_set_up",
    "model_stays_in_place",
    "set_device",
    "set_device_mesh",
    "strategy_registry",
]
