"""Which torch.distributed backend serves a device."""

import torch
import torch.distributed as dist


def choose_backend(requested: str | None, device: torch.device) -> str:
    """The user's backend as given, else the device's usual one."""
    return requested or dist.Backend.default_device_backend_map.get(device.type, "gloo")


def check_backend(backend: str, device: torch.device) -> None:
    """Raise unless this torch has `backend` and it can carry tensors of `device`."""
    name = backend_for(backend, device)
    usable = [
        known
        for known, device_types in dist.Backend.backend_capability.items()
        if device.type in device_types and known != "fake" and dist.is_backend_available(known)
    ]
    if name in usable:
        return
    if name is not None and not dist.is_backend_available(name):
        problem = "is not available in this build of torch"
    else:
        problem = f"cannot carry {device.type} tensors"
    raise ValueError(
        f"process_group_backend={backend!r} {problem}. Backends that work on {device.type}: "
        f"{', '.join(usable) or 'none'}. Pass one of them, or leave the argument out."
    )


def carries(backend: str, device: torch.device) -> bool:
    """Whether tensors of `device` can be handed to a process group on `backend`."""
    name = backend_for(backend, device)
    return name is not None and device.type in dist.Backend.backend_capability.get(name, [device.type])


def backend_for(backend: str, device: torch.device) -> str | None:
    """The part of a name such as "cpu:gloo,cuda:nccl" that serves `device`."""
    backend = backend.lower()
    if backend == dist.Backend.UNDEFINED:
        return choose_backend(None, device)
    if ":" not in backend:
        return backend
    pairs = (part.strip().partition(":") for part in backend.split(","))
    return next((name for device_type, _, name in pairs if device_type == device.type), None)
