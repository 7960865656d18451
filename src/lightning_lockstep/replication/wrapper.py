"""torch's DistributedDataParallel, made to give one process's gradients whatever the model does.

Note [Unused parameters]
DDP's reducer waits for a gradient of every parameter. Searching the graph for unused ones ahead of time costs a pass
over it and cannot see into reentrant checkpoints. Instead, when the backward pass ends, we feed the reducer zeros for
the gradients that did not come, and afterwards undo that for the parameters that no rank used.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_lockstep import torch_compat
from lightning_lockstep.agreement import Safeguards, meet, sync_buffers, used_anywhere
from lightning_lockstep.comm import Group, LockstepError, current_world, name_ranks
from lightning_lockstep.replication.batchnorm import enable_cpu_sync_batchnorm
from lightning_lockstep.replication.bucket_gate import BucketGate
from lightning_lockstep.replication.buckets import Buckets
from lightning_lockstep.replication.gradients import Averager, UsageTracker, trainable
from lightning_lockstep.replication.outputs import graph_tensors
from lightning_lockstep.replication.torch_hooks import TorchHook

_ATTACHED = ("_usage", "_bucketed", "_sparse", "_buckets", "_gate")


class ReplicatedModule(torch_compat.DistributedDataParallel):
    """`find_unused_parameters` is None for Note [Unused parameters], True for torch's search and False for an error."""

    def __init__(
        self,
        module: nn.Module,
        *,
        averager: Averager,
        torch_hook: TorchHook,
        safeguards: Safeguards,
        find_unused_parameters: bool | None = None,
        **options: Any,
    ) -> None:
        enable_cpu_sync_batchnorm(module)
        self._gate = BucketGate()  # before torch's mixed precision registers its hook
        with trainable(_one_if_all_frozen(module)):
            super().__init__(module, find_unused_parameters=bool(find_unused_parameters), **options)
            self.averager, self._safeguards, self._torch_hook = averager, safeguards, torch_hook
            self._refuses_unused = find_unused_parameters is False and not self.static_graph
            self._torch_finds_unused = self.find_unused_parameters or self.static_graph
            self._attach()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts afresh, as torch's does."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _ATTACHED}
        return state | {"averager": self.averager.template, "_comm_hooks": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with trainable(_one_if_all_frozen(state["_modules"]["module"])):
            super().__setstate__(state | {"averager": Averager(state["averager"]), "_gate": BucketGate()})
            self._attach()

    def _attach(self) -> None:
        module, averager, safeguards, torch_hook = self.module, self.averager, self._safeguards, self._torch_hook
        named = {name: p for name, p in module.named_parameters() if name not in self.parameters_to_ignore}
        # A backward pass that bypasses the wrapper, through a submodule say, begins with its first gradient.
        on_backward = weakref.WeakMethod(self._on_backward)
        self._usage = UsageTracker(module, named, lambda: (method := on_backward()) and method())
        in_reducer = {id(parameter) for parameter in self.reduced_parameters()}
        self._bucketed = {name: p for name, p in named.items() if id(p) in in_reducer}
        self._sparse = {id(layer.weight) for layer in module.modules() if getattr(layer, "sparse", None) is True}
        self._armed = self._end_is_queued = self._pass_is_announced = self._buffers_may_differ = False
        self._synced_passes = 0
        self._buckets = None
        self._norms = [layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)]
        if torch_hook.hook is not None:
            torch_hook.register(self)
        elif self.mixed_precision is None and (self._group().transport_is_ours or averager.compressor is not None):
            self._buckets = Buckets(named, self.process_group, averager, safeguards)
            self.register_comm_hook(self._buckets, Buckets.average)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        super().register_comm_hook(state, self._gate.around(hook))

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._before_forward()
        output = super().forward(*inputs, **kwargs)
        self._after_forward(output)
        return output

    def will_sync_module_buffers(self) -> bool:
        """We send them ourselves, after a meeting."""
        return False

    def sync_buffers(self) -> None:
        self._buffers_may_differ = False
        if self.broadcast_buffers:
            sync_buffers(self.module, self.parameters_to_ignore, self.process_group)

    def before_backward(self, loss: Tensor) -> None:
        """Take part in the coming backward pass, even if `loss` depends on none of this rank's parameters."""
        if loss.requires_grad:
            self._pass_is_announced = True
            # Lightning has armed the reducer, also under manual optimization.
            self._armed |= self.require_backward_grad_sync and self._torch_finds_unused
            loss.register_hook(self._on_backward)

    def unsynced_parameters(self) -> list[nn.Parameter]:
        return list(self._usage.unsynced().values()) if self._usage.since_sync else []

    def refuse_newcomers(self, parameters: Iterable[Tensor]) -> None:
        self._usage.refuse_newcomers(parameters)

    def sync_gradients(self) -> None:
        """Average what no backward pass has: the last batch of an accumulation was skipped, or bypassed the wrapper."""
        used = self._used_anywhere("averaging left-over gradients")
        self.averager.average(used, self._group())
        self.averager.end()
        self._usage.clear()

    def close(self) -> None:
        self._usage.close()

    def _group(self) -> Group:
        return current_world().group(self.device, self.process_group)

    @torch_compat.never_compiled
    def _before_forward(self) -> None:
        if self._end_is_queued and self._armed and not torch_compat.in_backward():
            raise RuntimeError(
                "The last backward pass raised an exception, and DDP cannot take back the gradients that it had begun "
                "to send. To go on after such errors, run backward under no_sync: the optimizer step averages then."
            )
        self._end_is_queued = False
        if self._buffers_may_differ:
            self.sync_buffers()
        if torch.is_grad_enabled():
            self._before_rebuilding_buckets()

    @torch_compat.never_compiled
    def _after_forward(self, output: Any) -> None:
        if torch.is_grad_enabled():
            self._armed |= self.require_backward_grad_sync
            current_world().backward_traffic.update(self._norms[:1])  # before another wrapper's pass can begin
            for tensor in graph_tensors(output):
                tensor.register_hook(self._on_backward)

    def _before_rebuilding_buckets(self) -> None:
        """After the first pass the reducer agrees on a new bucket order, by a collective of its own."""
        if self._synced_passes == 1:
            self._synced_passes += 1
            if self._safeguards.match_calls:
                meet("the second training step")

    def _on_backward(self, gradient: Tensor | None = None) -> None:
        if self._end_is_queued:
            return
        self._end_is_queued = True
        torch_compat.after_backward(self._after_backward)
        if not self._armed:
            self._usage.this_pass.clear()
            if self.require_backward_grad_sync and not self._torch_finds_unused:
                self._before_rebuilding_buckets()
                self.arm_reducer()
                self._armed = True
        if self._armed:
            self._queue_behind_other_traffic()

    def _queue_behind_other_traffic(self) -> None:
        """See Note [Late buckets]. A wrapper that joins this backward pass later queues behind this one."""
        traffic = current_world().backward_traffic
        traffic.update(self._norms[:1])
        if not (self._refuses_unused or self.static_graph):  # or all ranks use the same parameters
            self._gate.close_for(traffic)
            if self._gate.is_closed and not self.has_comm_hook:
                self.register_comm_hook(self.process_group, allreduce_hook)
        traffic.add(self._gate)

    def _after_backward(self) -> None:
        try:
            self._gate.open()
            self._finish_pass()
        finally:
            current_world().backward_traffic.discard(self._gate)
            self._end_is_queued = False

    def _finish_pass(self) -> None:
        announced, self._pass_is_announced = self._pass_is_announced, False
        if not self._armed or not (announced or self._usage.this_pass):  # torch.autograd.grad accumulates nothing
            self._usage.this_pass.clear()
            return
        self._armed, self._buffers_may_differ = False, True
        self._synced_passes += 1
        used_here = self._usage.unsynced()
        missing = {name: p for name, p in self._bucketed.items() if name not in self._usage.this_pass}
        earlier = {} if self._torch_finds_unused else self._feed_zeros(missing, used_here)
        if self._buckets is not None:
            self._buckets.finish()
        elif not self._group().transport_is_ours:
            self._count_torchs_traffic()
        if self._refuses_unused:
            self._refuse([name for name, parameter in missing.items() if parameter.requires_grad])
        used = self._used_anywhere("the end of the backward pass", used_here)
        for name in earlier.keys() - used.keys():
            self._bucketed[name].grad = earlier[name]
        self.averager.average({name: p for name, p in used.items() if name not in self._bucketed}, self._group())
        dropped = self._bucketed.keys() - used.keys()
        if self._torch_finds_unused and self.gradient_as_bucket_view:  # a view gets the result, used or not
            dropped = {name for name in dropped if self._bucketed[name].grad is None}
        self.averager.end(dropped)
        self._usage.clear()

    def _feed_zeros(
        self, missing: Mapping[str, nn.Parameter], used_here: Mapping[str, nn.Parameter]
    ) -> dict[str, Tensor | None]:
        """Returns the gradients to put back where no rank used the parameter. See Note [Unused parameters]."""
        earlier = {
            name: None if p.grad is None else p.grad.clone() for name, p in missing.items() if name not in used_here
        }
        if missing:
            parameters = list(missing.values())
            zeros = [
                torch.zeros_like(p).to_sparse(1) if id(p) in self._sparse else torch.zeros_like(p) for p in parameters
            ]
            with trainable(parameters):
                torch.autograd.backward(parameters, zeros)
        return earlier

    def _used_anywhere(self, call: str, used_here: Mapping[str, Any] | None = None) -> dict[str, nn.Parameter]:
        used_here = self._usage.unsynced() if used_here is None else used_here
        candidates = {name: p for name, p in self._usage.parameters.items() if p.requires_grad or name in used_here}
        flags = used_anywhere(f"{call}, with {len(candidates)} trainable tensors", [n in used_here for n in candidates])
        return {name: parameter for (name, parameter), used in zip(candidates.items(), flags, strict=True) if used}

    def _refuse(self, unused: list[str]) -> None:
        if not any(meet("looking for unused parameters", len(unused))):
            return
        reports = current_world().control.gather_objects(unused)
        raise LockstepError(
            f"These parameters got no gradient on {name_ranks(rank for rank, names in enumerate(reports) if names)}: "
            f"{', '.join(dict.fromkeys(name for names in reports for name in names))}. "
            "Use them in the loss, freeze them, or leave out find_unused_parameters=False."
        )

    def _count_torchs_traffic(self) -> None:
        group = self._group()
        group.stats.all_reduce.calls += 1
        group.stats.all_reduce.bytes += group.all_reduce_bytes(sum(p.nbytes for p in self._bucketed.values()))


def _one_if_all_frozen(module: nn.Module) -> list[nn.Parameter]:
    """torch refuses a frozen module, such as a teacher. So it is shown one trainable parameter."""
    floats = [parameter for parameter in module.parameters() if parameter.is_floating_point()]
    if not floats or any(parameter.requires_grad for parameter in module.parameters()):
        return []
    return [min(floats, key=Tensor.numel)]
