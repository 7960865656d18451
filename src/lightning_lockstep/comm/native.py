"""torch's own collectives: for tensors on a GPU, and for any backend but gloo."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm.health import LinkError
from lightning_lockstep.comm.transport import Reduction, Transport

_OPS = {"sum": dist.ReduceOp.SUM, "mean": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# Bound now, because the names in `dist` may be patched. torch 2.13 renamed the last two.
_all_reduce = dist.all_reduce
_broadcast = dist.broadcast
_all_to_all = dist.all_to_all_single
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Native(Transport):
    """Hands each collective to torch. `calls` counts them, which tells them from those that others have made."""

    def __init__(self, process_group: dist.ProcessGroup, device: torch.device, backend: str | None) -> None:
        self.process_group = process_group
        self.device = device
        self.calls = 0
        self._averages = backend == "nccl"

    def all_reduce(self, tensor: Tensor, op: Reduction) -> None:
        self._call(_all_reduce, tensor, self._prepare(tensor, op))

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        self._call(_all_gather, output, input)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: Reduction) -> None:
        self._call(_reduce_scatter, output, input, self._prepare(input, op))

    def broadcast(self, tensor: Tensor, source: int) -> None:
        self._call(_broadcast, tensor, group_src=source)

    def all_to_all(self, output: Tensor, input: Tensor, receives: list[int], sends: list[int]) -> None:
        self._call(_all_to_all, output, input, receives, sends)

    def _call(self, collective: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        self.calls += 1
        try:
            collective(*args, group=self.process_group, **kwargs)
        except RuntimeError as error:
            is_from_gloo = "gloo" in str(error) or "pair clos" in str(error)  # it raises no DistError
            if not (isinstance(error, dist.DistError) or is_from_gloo):
                raise
            raise LinkError(f"A collective failed: {error}", timed_out="timed out" in str(error).lower()) from error

    def _prepare(self, tensor: Tensor, op: Reduction) -> dist.ReduceOp.RedOpType:
        """Return torch's operation for `op`. For a mean, divide first, as nccl does, so that it cannot overflow."""
        if op == "mean" and self._averages:
            return dist.ReduceOp.AVG
        if op == "mean":
            tensor.div_(self.process_group.size())
        return _OPS[op]


class Trial(NamedTuple):
    """The outcome of a first collective."""

    problem: str | None
    # torch's flight recorder saw it. The watchdog finds deadlocks by that.
    was_recorded: bool


def try_collective(device: torch.device, seconds: float) -> Trial:
    """Make one tiny all-reduce, and wait `seconds` for it at most. nccl makes its connections then, and may hang."""
    group = dist.group.WORLD
    assert group is not None
    before = torch_compat.latest_recorded().get(group.group_name)
    problem: str | None = f"no answer in {seconds:.0f} s"

    def attempt() -> None:
        nonlocal problem
        try:
            if device.type != "cpu":
                torch.accelerator.set_device_index(device)
            count = torch.ones(1, device=device)
            dist.all_reduce(count)
            problem = None if count.item() == dist.get_world_size() else "a wrong sum"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"

    thread = threading.Thread(target=attempt, name="lockstep-trial", daemon=True)
    thread.start()
    thread.join(seconds)
    if problem is not None:
        return Trial(problem, was_recorded=False)
    return Trial(None, was_recorded=torch_compat.latest_recorded().get(group.group_name) != before)
