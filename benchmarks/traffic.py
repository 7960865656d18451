"""Counts collectives where they enter torch, so that ours and the peers' are counted alike."""

from collections import Counter

import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_lockstep.trees import leaves_of_type

_KINDS = ("allreduce", "allgather", "reducescatter", "alltoall", "broadcast", "scatter")
_WITHOUT_PAYLOAD = ("barrier", "waittensor", "wraptensorautograd")


class TrafficMeter(TorchDispatchMode):
    """Counts this rank's `calls` by kind, and the fewest `bytes` that it must send for them, whatever the backend does.

    It raises for a collective that it does not know, so that none goes uncounted.
    """

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # the collectives that it makes in turn come here
        if "c10d" in func.namespace:
            names = [argument.name for argument in func._schema.arguments]
            self._count(func.__name__.replace("_", ""), dict(zip(names, args, strict=False)) | (kwargs or {}))
        return func(*args, **kwargs or {})

    def _count(self, operator, arguments):
        if operator.startswith(_WITHOUT_PAYLOAD):
            return
        kind = next((kind for kind in _KINDS if kind in operator), None)
        if kind is None:
            raise NotImplementedError(f"The benchmark cannot count the bytes of {operator}.")
        group = _group_of(arguments)
        if group.size() == 1:
            return
        source = next(value for name, value in arguments.items() if name.startswith(("input", "tensors")))
        nbytes = sum(tensor.nbytes for tensor in leaves_of_type(source, Tensor))
        self.calls[kind] += 1
        self.bytes += round(nbytes * _share_sent(kind, group, arguments.get("input_split_sizes")))


def _group_of(arguments):
    if "process_group" in arguments:
        return dist.ProcessGroup.unbox(arguments["process_group"])
    group = arguments["group_name"]
    return _resolve_process_group(group) if isinstance(group, str) else group


def _share_sent(kind, group, sends):
    """The bytes that a rank sends for each byte of its input. A broadcast's are the mean over the ranks."""
    others = group.size() - 1
    if kind == "allgather":
        return others
    if kind == "allreduce":
        return 2 * others / group.size()
    if sends and sum(sends):
        return 1 - sends[group.rank()] / sum(sends)
    return others / group.size()
