"""The private names of torch's process groups, and of its flight recorder, which lists the latest collectives."""

import pickle
import threading
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d as c10d


def process_groups() -> list[dist.ProcessGroup]:
    """All that this rank is in."""
    return list(c10d._world.pg_names)


def all_collectives_begun() -> int:
    """How many this rank has begun in all groups. It is 0 if the backends do not count them."""
    return sum(collectives_begun(group, device) for group in process_groups() for device in group._device_types)


def collectives_begun(process_group: dist.ProcessGroup, device: torch.device) -> int:
    """0 if the backend does not count them."""
    try:
        backend: Any = process_group._get_backend(device)
        return int(backend._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def is_split_for_subgroups(process_group: dist.ProcessGroup) -> bool:
    """Whether torch makes subgroups by splitting this group's communicator, as it does for nccl on a known device."""
    device = process_group.bound_device_id
    if device is None:
        return False
    if device.type != "cuda" and torch.__version__ < "2.13":  # its `split_group` looks for CUDA's backend
        return False
    backend = process_group._get_backend(device)
    return backend.supports_splitting and not isinstance(backend, dist.ProcessGroupGloo)  # gloo connects anew


def backends_of(names: Collection[str]) -> list[Any]:
    groups = [group for group, name in list(c10d._world.pg_names.items()) if name in names]
    return [group._get_backend(device) for group in groups for device in group._device_types]


class RecordedCollective(NamedTuple):
    number: int
    operation: str


def latest_recorded() -> dict[str, RecordedCollective]:
    """Each process group's last collective, as the flight recorder counts. It may have forgotten some."""
    entries = sorted(_recorded(only_active=False), key=lambda entry: entry["collective_seq_id"])
    return {
        entry["process_group"][0]: RecordedCollective(entry["collective_seq_id"], entry["profiling_name"])
        for entry in entries
    }


def collectives_begun_by_group() -> dict[str, int]:
    """For the process groups that this rank is in, by name, and numbered as in `unfinished_collectives`.

    Where a hook does the recording, it keeps a count of its own, which need not be the backend's.
    """
    counted = {
        str(name): max((collectives_begun(group, device) for device in group._device_types), default=0)
        for group, name in list(c10d._world.pg_names.items())
    }
    recorded = latest_recorded()
    return {name: recorded[name].number if name in recorded else count for name, count in counted.items()}


def unfinished_collectives() -> list[tuple[str, int, str]]:
    """The group, number and operation of each that training has begun. Other threads may have their own."""
    training = str(threading.main_thread().ident)
    return [
        (entry["process_group"][0], entry["collective_seq_id"], entry["profiling_name"].partition(":")[2])
        for entry in _recorded(only_active=True)
        if not (entry["retired"] or entry["state"] == "completed")
        and (entry["thread_id"] == training or entry["thread_name"].startswith("pt_autograd"))
    ]


def _recorded(only_active: bool) -> list[dict[str, Any]]:
    """The collectives in all flight recorders.

    In torch 2.13, gloo and nccl each record their own. In 2.16 a hook records them, in one recorder for each backend.
    That goes by the backend's own name, which is "nccl2" where the user has asked for "nccl".
    """
    arguments = (True, False, only_active)  # with collectives, without stack traces
    dump = cast(Any, native)._dump_fr_trace
    try:
        names = {backend.name() for backend in backends_of(set(c10d._world.pg_names.values()))}
        dumps = [dump(*arguments, backend=name) for name in names]
    except TypeError:
        dumps = [dump(*arguments)]
    if hasattr(native, "_dump_nccl_trace"):
        dumps.append(native._dump_nccl_trace(*arguments))
    return [entry for each in dumps for entry in pickle.loads(each).get("entries", ()) if not entry["is_p2p"]]
