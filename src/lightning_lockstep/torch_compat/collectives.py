"""The private names of torch's process groups, and of its flight recorder, which lists the latest collectives."""

import pickle
import threading
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d as c10d


def abort_process_groups() -> None:
    """All at once, as nccl's communicators can deadlock when they are aborted one by one. No default group is left."""
    c10d._abort_process_group()


def collectives_begun(process_group: dist.ProcessGroup, device: torch.device) -> int:
    """0 if the backend does not count them."""
    try:
        backend: Any = process_group._get_backend(device)
        return int(backend._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def collectives_begun_by_group() -> dict[str, int]:
    """For the process groups that this rank is in, by name."""
    return {
        str(name): max((collectives_begun(group, device) for device in group._device_types), default=0)
        for group, name in list(c10d._world.pg_names.items())
    }


def backends_of(names: Collection[str]) -> list[Any]:
    groups = [group for group, name in list(c10d._world.pg_names.items()) if name in names]
    return [group._get_backend(device) for group in groups for device in group._device_types]


def unfinished_collectives() -> list[tuple[str, int, str]]:
    """The group, number and operation of each that training has begun. Other threads may have their own."""
    dumps = [getattr(native, name) for name in ("_dump_fr_trace", "_dump_nccl_trace") if hasattr(native, name)]
    entries = [entry for dump in dumps for entry in pickle.loads(dump(True, False, True)).get("entries", ())]
    training = str(threading.main_thread().ident)
    return [
        (entry["process_group"][0], entry["collective_seq_id"], entry["profiling_name"].partition(":")[2])
        for entry in entries
        if not (entry["retired"] or entry["is_p2p"] or entry["state"] == "completed")
        and (entry["thread_id"] == training or entry["thread_name"].startswith("pt_autograd"))
    ]
